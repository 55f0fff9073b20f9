//! Asks the owner of a dynamic window's region for its key, once for each region.
//!
//! An origin keeps such a key until the owner revokes it. It has a flag for each, in registered memory,
//! and names the flag when it asks. An owner that detaches a region sets the flags of all who hold its key
//! by RDMA, and waits for that. So a key costs one round trip in its life, a detach needs no origin's CPU,
//! and no key outlives its region, even if other pages are then attached at the same address.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::{
    btl::{Btl, BtlError, Registration, RemoteRegion, RemoteSlice},
    completion::{Counters, Holds},
    error::Result,
    memory::device::MemoryKind,
    peers::region_keys::{ANSWER_LEN, Exported, Known, MAX_KEYS, RegionKeys, Request},
    protocol::state::{Completion, Context, Resolved},
    span::Span,
    wire::{Command, Reader, Reply, Writer},
};

/// The key for `len` bytes at an address of the peer, if one region has them.
pub(super) fn find(context: &mut Context<'_>, address: u64, len: usize) -> Resolved {
    let rank = context.peer.rank;
    with_keys(context, |context, keys| {
        let unattached = take_answer(context, keys);
        match keys.around(rank, address) {
            Some((start, known)) => known.region.slice(address - start, len).into(),
            None if keys.requests.contains_key(&rank) => Resolved::Pending,
            None if unattached == Some(address) => Resolved::Nothing,
            None => ask(context, keys, address).map_or(Resolved::Nothing, |()| Resolved::Pending),
        }
    })
}

fn with_keys<T>(
    context: &mut Context<'_>,
    work: impl FnOnce(&mut Context<'_>, &mut RegionKeys) -> T,
) -> T {
    let interface = context.endpoint.state.interface;
    let mut keys = context.window.region_keys.take().unwrap_or_else(|| RegionKeys::new(interface));
    let outcome = work(context, &mut keys);
    context.window.region_keys = Some(keys);
    outcome
}

/// Takes in the peer's answer if it has come. Returns the address that was asked for, if no region has it.
fn take_answer(context: &Context<'_>, keys: &mut RegionKeys) -> Option<u64> {
    let rank = context.peer.rank;
    if !context.peer.outstanding.has_reached(keys.requests.get(&rank)?.answered_at) {
        return None;
    }
    let Request { address, flag, answer, .. } = *keys.requests.remove(&rank)?;
    let mut reader = Reader(&answer);
    let (start, end, published) = (reader.u64()?, reader.u64()?, reader.array()?);
    let region = RemoteRegion::parse(context.endpoint.state.peer, &published);
    let Some(region) = region.filter(|_| (start..end).contains(&address)) else {
        return Some(address);
    };
    keys.insert(rank, start, Known { end, region, flag: flag? });
    None
}

/// Asks for the key of the region around an address, unless no key could be revoked.
fn ask(context: &mut Context<'_>, keys: &mut RegionKeys, address: u64) -> Option<()> {
    let flags = Span::new(keys.flags.as_ptr().cast_mut().cast(), MAX_KEYS);
    // SAFETY: the flags are atomic and do not move, and `close` deregisters them.
    let registration = keys.registration.get_or_insert_with(|| unsafe { register(context, flags) });
    let &Registration { id, base, key, .. } = registration.as_ref()?;
    let flag = keys.take_flag((context.peer.rank, address));
    let published = Registration { id, base: base + flag as u64, len: 1, key }.publish();
    let (answered_at, answer) = (Counters::default(), [0; ANSWER_LEN]);
    let mut request = Box::new(Request { address, flag: Some(flag), answered_at, answer });
    let command = Command::RegionRequest { address };
    // SAFETY: the request does not move, and stays until its answer has come or the window has gone.
    request.answered_at = unsafe { context.request(command, &published, &mut request.answer) };
    keys.requests.insert(context.peer.rank, request);
    Some(())
}

/// Registers memory with the peer's BTL, if that can be done.
///
/// # Safety
/// As for [`Btl::register`].
unsafe fn register(context: &mut Context<'_>, memory: Span) -> Option<Registration> {
    // SAFETY: the caller's promise.
    let registration = unsafe { context.endpoint.interface().btl.register(memory) };
    if let Err(BtlError::Unregistered(cause)) = &registration {
        context.window.warnings.unregistered(cause);
    }
    registration.ok()
}

/// The owner's side: answers with the region around an address, or with an empty one.
pub(crate) fn serve_request(context: &mut Context<'_>, address: u64, flag: &[u8]) {
    let origin = context.endpoint.state.peer;
    let flag =
        Reader(flag).array().and_then(|flag| RemoteRegion::parse(origin, &flag)?.slice(0, 1));
    let is_offloaded = context.endpoint.interface().offload.is_some();
    let region = context.window.regions.attached_at(address).filter(|_| is_offloaded);
    let mut answer = Vec::with_capacity(ANSWER_LEN);
    if let (Some((memory, kind)), Some(flag)) = (region, flag) {
        let Range { start, end } = memory.addresses();
        answer.u64(start);
        answer.u64(end);
        with_keys(context, |context, keys| {
            let exported = keys.exported.entry(start).or_insert_with(|| {
                // SAFETY: the memory is attached, and `withdraw` deregisters it when it no longer is.
                let registration =
                    (kind == MemoryKind::Host).then(|| unsafe { register(context, memory) });
                Exported { registration: registration.flatten(), holders: FxHashMap::default() }
            });
            exported.holders.insert(context.peer.slot, flag);
            answer.extend(exported.registration.iter().flat_map(Registration::publish));
        });
    }
    answer.resize(ANSWER_LEN, 0);
    context.complete(Completion::Reply(Reply::Data { len: ANSWER_LEN as u32 }, answer));
}

/// The owner's side: starts to set the flag of a key that the peer holds.
pub(crate) fn revoke(context: &mut Context<'_>, flag: RemoteSlice) -> Result<()> {
    static REVOKED: u8 = 1;
    let from = Span::new((&raw const REVOKED).cast_mut(), 1);
    context.mark_busy();
    // SAFETY: the source is static.
    let write = |btl: &mut dyn Btl, token| unsafe { btl.write(from, flag, token) };
    let posted = context.post(context.endpoint.state.interface, 1, Holds::buffer(false), write);
    posted.map(drop).map_err(|cause| context.endpoint.interface().error(cause))
}
