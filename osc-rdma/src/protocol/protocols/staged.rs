//! The staged protocol, for buffers in device memory: the operation runs on copies in pinned memory.
//!
//! It goes a chunk at a time, and the device reads one chunk ahead. The copies are applied to a mapped
//! target, given to the NIC's atomics, or else sent as messages, so the target's side is that protocol's.

use smallvec::SmallVec;

use super::{mapped, message, nic_atomic};
use crate::{
    completion::{Arriving, FlushLevel},
    error::Result,
    memory::device::{DeviceQueue, OnDevice, Pinned, Submission},
    operation::{Action, Checked, Operand, Operation, Outgoing, OwnedOperand},
    protocol::{
        select::{Buffers, FALLBACK, Key, Protocol, select},
        state::{Context, Progress, Task},
    },
};

/// So many operations of up to so many bytes may wait in the queue for the device to read their buffers,
/// which it then does for all of them at once.
pub(crate) const MOST_READ_AHEAD: usize = 1024;
pub(crate) const READ_AHEAD_LEN: usize = 16 << 10;

struct Staging {
    /// The chunk that is being sent, and the next.
    chunks: SmallVec<[Chunk; 1]>,
    /// The bytes that have had chunks.
    prepared: usize,
    inner: Task,
}

struct Chunk {
    start: usize,
    len: usize,
    /// The reads of those operands that are on the device.
    origin: Option<Submission>,
    compare: Option<Submission>,
    /// What stands in for a result on the device, with the number of the first reply that may fill it.
    result: Option<(Pinned, u64)>,
}

/// Has the device start to read an operation's buffers, which it may do before the operation's turn.
pub(crate) fn read_ahead(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<()> {
    let (on_device, Operation { action, origin, compare, len: total, .. }) =
        (task.on_device, checked.operation);
    // RDMA may have carried the first bytes.
    let done = task.done;
    let staging = task.state(|| {
        let table = &context.window.table;
        let peer = table.peer(context.peer.rank);
        let key = Key::of(checked, table.nic_atomics.serve(action));
        let inner = select(table.kind(peer), Key { buffers: Buffers::Copies, ..key });
        Staging {
            chunks: SmallVec::new(),
            prepared: done,
            inner: Task { done, ..Task::new(inner) },
        }
    });
    let most = match staging.inner.protocol == Protocol::NicAtomic {
        true => total,
        false => DeviceQueue::BLOCK_LEN / action.unit() * action.unit(),
    };
    while staging.chunks.len() < 2 && staging.prepared < total {
        let (start, len) = (staging.prepared, most.min(total - staging.prepared));
        let get = Operation::packed(Action::Get, std::ptr::null(), std::ptr::null_mut(), len);
        // SAFETY: it is a checked buffer in device memory, which stays while its operation is queued.
        let mut read = |buffer| unsafe { context.device().apply(get, OnDevice::NONE, buffer) };
        let origin = on_device.origin.then(|| read(origin.skip(start))).transpose()?;
        let compare = on_device.compare.then(|| read(Operand::Run(compare.cast_mut())));
        let compare = compare.transpose()?;
        staging.chunks.push(Chunk { start, len, origin, compare, result: None });
        staging.prepared += len;
    }
    Ok(())
}

pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    let is_device_mapped = context.window.table.device_memory(context.peer.rank).is_some();
    if is_device_mapped && context.device_transfers().is_running() {
        return Ok(Progress::Waits);
    }
    let on_device = task.on_device;
    while task.done < checked.operation.len {
        read_ahead(context, checked, task)?;
        let Staging { chunks, inner, .. } = task.state(|| unreachable!("`read_ahead` made it"));
        let chunk = &mut chunks[0];
        for read in [&chunk.origin, &chunk.compare].into_iter().flatten() {
            let Some(outcome) = context.device().outcome(read) else { return Ok(Progress::Waits) };
            outcome?;
        }
        if on_device.result && chunk.result.is_none() {
            if context.device_transfers().is_full() {
                return Ok(Progress::Waits);
            }
            let first_reply = context.peer.outstanding.watch_replies();
            chunk.result = Some((context.device().pinned(chunk.len)?, first_reply));
        }
        match send(context, checked, chunk, inner) {
            Ok(Progress::Done) => {}
            Ok(Progress::Waits) => return Ok(Progress::Waits),
            Ok(Progress::Declined) => {
                *inner = Task { done: chunk.start, ..Task::new(FALLBACK) };
                continue;
            }
            Err(error) => {
                // What is under way may yet write to it.
                std::mem::forget(chunk.result.take_if(|_| inner.done > chunk.start));
                return Err(error);
            }
        }
        let Chunk { start, len, result, .. } = chunks.remove(0);
        if let Some((data, first_reply)) = result {
            let outstanding = &mut context.peer.outstanding;
            let (local, replies) =
                (outstanding.counters(FlushLevel::Local), first_reply..outstanding.watch_replies());
            // The transfers would include the writes of earlier results, which need not be over first.
            let is_transfer = inner.protocol == Protocol::NicAtomic;
            let arrived_at = if is_transfer { local } else { local.only_replies() };
            let result = OwnedOperand::new(checked.operation.result.skip(start));
            context.add_arriving(Arriving { data, result, arrived_at, replies });
        }
        task.done = start + len;
    }
    Ok(Progress::Done)
}

/// Goes on with a chunk whose operands have been read. It is done when they are no longer needed.
fn send(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    chunk: &Chunk,
    inner: &mut Task,
) -> Result<Progress> {
    let mut operation = checked.operation;
    // Where a copy of the whole buffer would start.
    let whole = |copy: &Pinned| copy.span.start().wrapping_sub(chunk.start);
    let read = |read: &Option<Submission>| read.as_ref()?.fetched.as_ref().map(whole);
    operation.origin = read(&chunk.origin).map_or(operation.origin, Operand::Run);
    operation.compare = read(&chunk.compare).map_or(operation.compare, <*mut u8>::cast_const);
    if let Some((copy, _)) = &chunk.result {
        operation.result = Operand::Run(whole(copy));
    }
    // SAFETY: only the chunk's bytes are used, for which the copies are valid until they are dropped.
    let on_host = unsafe { Checked::new(Outgoing { operation, ..**checked }) };
    let end = chunk.start + chunk.len;
    match inner.protocol {
        Protocol::Mapped => Ok(mapped::advance_part(context, &on_host, chunk.start..end)),
        Protocol::Message => message::advance_to(context, &on_host, inner, (end, false)),
        Protocol::NicAtomic => nic_atomic::advance(context, &on_host, inner),
        other => unreachable!("{} is not chosen for copies", other.name()),
    }
}
