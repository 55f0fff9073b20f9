//! The keys that RDMA needs. Those of a dynamic window come from their owner: a neighbour has
//! [`listed_keys`], and any other is asked once for each region.
//!
//! An origin keeps such a key until the owner revokes it. It has a flag for each, in registered memory,
//! and names the flag when it asks. An owner that detaches a region sets the flags of all who hold its key
//! by RDMA, and waits for that. So a key costs one round trip in its life, a detach needs no origin's CPU,
//! and no key outlives its region, even if other pages are then attached at the same address.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{
        AtomicU8,
        Ordering::{Acquire, Release},
    },
    task::Poll,
};

use rustc_hash::FxHashMap;

use super::{
    context::{Context, Effect},
    listed_keys,
    outstanding::{Counters, Holds},
};
use crate::{
    btl::{Btl, BtlError, Registration, RemoteRegion, RemoteSlice},
    error::Result,
    memory::device::MemoryKind,
    span::Span,
    wire::{Command, Reader, Reply, Writer},
    worker::interface::InterfaceId,
};

/// The most keys that an origin keeps for one window. Beyond that, the oldest has to be asked for again.
const MAX_KEYS: usize = 4096;

/// A region's start, its end and its registration.
const ANSWER_LEN: usize = 16 + Registration::PUBLISHED_LEN;

/// One dynamic window's keys, in both roles.
pub(super) struct RegionKeys {
    pub(super) interface: InterfaceId,

    /// By owner and start.
    known: BTreeMap<(usize, u64), Known>,
    /// At most one to each owner.
    requests: FxHashMap<usize, Box<Request>>,
    /// Not zero once the key is revoked. A former user's owner may set one too, which costs only a request.
    flags: Box<[AtomicU8; MAX_KEYS]>,
    /// Nothing before the first request, and then the outcome of registering the flags.
    registration: Option<Option<Registration>>,
    /// The owner and the start of the key that has each flag, or the address that it was asked for by. And the
    /// next flag to take.
    users: Vec<Option<(usize, u64)>>,
    next_flag: usize,

    /// This rank's regions that origins have asked for, by start.
    exported: FxHashMap<u64, Exported>,
}

struct Known {
    end: u64,
    /// It yields no operand if the region cannot be registered.
    region: RemoteRegion,
    flag: usize,
}

struct Request {
    address: u64,
    /// `None` once another request has taken it, and the answer could no longer be revoked.
    flag: Option<usize>,
    answered_at: Counters,
    answer: [u8; ANSWER_LEN],
}

struct Exported {
    registration: Option<Registration>,
    /// The flag of each origin that has the key, by the key of its state.
    holders: FxHashMap<u32, RemoteSlice>,
}

impl RegionKeys {
    fn new(interface: InterfaceId) -> Box<Self> {
        let (known, requests, registration, users, next_flag, exported) = Default::default();
        let flags = Box::new([const { AtomicU8::new(0) }; MAX_KEYS]);
        Box::new(Self {
            interface,
            known,
            requests,
            flags,
            registration,
            users,
            next_flag,
            exported,
        })
    }

    /// The region around an address, with its start, if its key still holds.
    fn around(&self, rank: usize, address: u64) -> Option<(u64, &Known)> {
        let (&(_, start), known) = self.known.range((rank, 0)..=(rank, address)).next_back()?;
        (address < known.end && self.flags[known.flag].load(Acquire) == 0).then_some((start, known))
    }

    fn set_user(&mut self, flag: usize, user: (usize, u64)) {
        let Some(former) = self.users[flag].replace(user) else { return };
        if self.known.get(&former).is_some_and(|known| known.flag == flag) {
            self.known.remove(&former);
        }
        if let Some(request) = self.requests.get_mut(&former.0) {
            request.flag.take_if(|own| *own == flag);
        }
    }

    fn take_flag(&mut self, user: (usize, u64)) -> usize {
        let flag = self.next_flag;
        self.next_flag = (flag + 1) % MAX_KEYS;
        self.users.resize(self.users.len().max(flag + 1), None);
        self.set_user(flag, user);
        self.flags[flag].store(0, Release);
        flag
    }

    fn insert(&mut self, rank: usize, start: u64, known: Known) {
        // What lay there before has been detached.
        let covered = self.known.range((rank, start)..(rank, known.end));
        for key in covered.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.known.remove(&key);
        }
        self.set_user(known.flag, (rank, start));
        self.known.insert((rank, start), known);
    }

    /// Deregisters a region that has been detached. Returns the flags to set, each with its origin.
    pub(super) fn withdraw(&mut self, btl: &mut dyn Btl, start: u64) -> Vec<(u32, RemoteSlice)> {
        let Some(Exported { registration, holders }) = self.exported.remove(&start) else {
            return Vec::new();
        };
        registration.into_iter().for_each(|registration| btl.deregister(registration));
        holders.into_iter().collect()
    }

    /// Deregisters everything, at the window's end.
    pub(super) fn close(self, btl: &mut dyn Btl) {
        let regions = self.exported.into_values().map(|exported| exported.registration);
        for registration in regions.chain(self.registration).flatten() {
            btl.deregister(registration);
        }
    }
}

/// The operand for a range of the peer's window, or `None` if RDMA cannot reach all of it.
pub(super) fn find(context: &mut Context<'_>, range: Range<u64>) -> Poll<Option<RemoteSlice>> {
    let (rank, len) = (context.peer.rank, range.end.wrapping_sub(range.start) as usize);
    if !context.window.regions.is_dynamic() {
        return Poll::Ready(context.window.table.region(rank).slice(range.start, len));
    }
    if context.window.table.peer(rank).control.is_some() {
        return Poll::Ready(listed_keys::find(context, &range));
    }
    with_keys(context, |context, keys| {
        let unattached = take_answer(context, keys);
        match keys.around(rank, range.start) {
            Some((start, known)) => Poll::Ready(known.region.slice(range.start - start, len)),
            None if keys.requests.contains_key(&rank) => Poll::Pending,
            None if unattached == Some(range.start) => Poll::Ready(None),
            None => ask(context, keys, range.start).map_or(Poll::Ready(None), |()| Poll::Pending),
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
pub(super) unsafe fn register(context: &mut Context<'_>, memory: Span) -> Option<Registration> {
    // SAFETY: the caller's promise.
    let registration = unsafe { context.endpoint.interface().btl.register(memory) };
    if let Err(BtlError::Unregistered(cause)) = &registration {
        context.window.warnings.unregistered(cause);
    }
    registration.ok()
}

/// The owner's side: answers with the region around an address, or with an empty one.
pub(super) fn serve_request(context: &mut Context<'_>, address: u64, flag: &[u8]) {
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
            exported.holders.insert(context.peer.key, flag);
            answer.extend(exported.registration.iter().flat_map(Registration::publish));
        });
    }
    answer.resize(ANSWER_LEN, 0);
    context.emit(Effect::Reply(Reply::Data { len: ANSWER_LEN as u32 }, answer));
}

/// The owner's side: starts to set the flag of a key that the peer holds.
pub(super) fn revoke(context: &mut Context<'_>, flag: RemoteSlice) -> Result<()> {
    static REVOKED: u8 = 1;
    let from = Span::new((&raw const REVOKED).cast_mut(), 1);
    context.mark_busy();
    // SAFETY: the source is static.
    let write = |btl: &mut dyn Btl, token| unsafe { btl.write(from, flag, token) };
    let posted = context.post(context.endpoint.state.interface, 1, Holds::buffer(false), write);
    posted.map(drop).map_err(|cause| context.endpoint.interface().error(cause))
}
