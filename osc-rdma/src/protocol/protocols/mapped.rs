//! The mapped protocol: the origin's CPU works on the target's memory in place. The target does nothing.

use std::{
    ops::Range,
    sync::atomic::{Ordering::SeqCst, fence},
};

use crate::{
    control::Signal,
    error::Result,
    memory::region,
    operation::Checked,
    protocol::state::{Context, Peer, Progress, Task},
};

/// For an operation that had to wait its turn behind one on device buffers.
pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    _: &mut Task,
) -> Result<Progress> {
    let table = &context.window.table;
    apply(table.peer(context.peer.rank), table.rank, checked);
    // The thread that flushes may be another, whose fence would do nothing for this core.
    fence(SeqCst);
    Ok(Progress::Done)
}

/// Carries an operation of `origin` out. It takes no lock of this process.
#[inline(always)]
pub(crate) fn apply(peer: &Peer, origin: usize, checked: &Checked<'_>) {
    apply_part(peer, origin, checked, 0..checked.operation.len);
}

/// As [`apply`], for some of its bytes. The notification follows the last.
#[inline(always)]
pub(crate) fn apply_part(peer: &Peer, origin: usize, checked: &Checked<'_>, part: Range<usize>) {
    let start = peer.memory.expect("the table gives this protocol only mapped peers");
    // SAFETY: the checked place lies in the peer's window, all of which is mapped.
    unsafe { apply_at(start.as_ptr(), peer, origin, checked, part) }
}

/// As [`apply_part`], where `start` is the address of the window's offset zero.
///
/// # Safety
/// The operation's place in the window of `peer` must be mapped there.
#[inline(always)]
pub(crate) unsafe fn apply_at(
    start: *mut u8,
    peer: &Peer,
    origin: usize,
    checked: &Checked<'_>,
    part: Range<usize>,
) {
    const MAPPED_FIRST: &str = "memory is mapped only after its locks and its control block";
    let operation = checked.operation.slice(part.start, part.end - part.start);
    let target = checked.place.within(start).skip(part.start);
    let (locks, owner_zero) =
        (peer.range_locks.expect(MAPPED_FIRST), start.wrapping_sub(peer.address));
    // SAFETY: the caller's promise, and the window keeps the locks mapped. This protocol is chosen only
    // for buffers in host memory.
    unsafe { region::apply(operation, target, owner_zero, locks.as_ref()) };
    if let Some(counter) = checked.notify.filter(|_| part.end == checked.operation.len) {
        peer.control.expect(MAPPED_FIRST).signals().raise(Signal::Notify { counter }, origin);
    }
}
