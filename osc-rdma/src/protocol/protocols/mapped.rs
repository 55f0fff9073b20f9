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
    peers::Peer,
    protocol::{
        dynamic,
        state::{Context, Progress, Resolved, Task},
    },
};

/// For an operation that had to wait its turn behind one on device buffers, or whose pages have been replaced.
pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    _: &mut Task,
) -> Result<Progress> {
    Ok(advance_part(context, checked, 0..checked.operation.len))
}

/// As [`advance`], for some of its bytes.
pub(super) fn advance_part(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    part: Range<usize>,
) -> Progress {
    let Resolved::Mapped(start) = dynamic::resolve(context, checked) else {
        return Progress::Declined;
    };
    let table = &context.window.table;
    // SAFETY: `resolve` has found the target buffer mapped there.
    unsafe { apply_at(start, table.peer(context.peer.rank), table.rank, checked, part) };
    // The thread that flushes may be another, whose fence would do nothing for this core.
    fence(SeqCst);
    Progress::Done
}

/// Carries some bytes of an operation of `origin` out, where `start` is the address of the window's offset zero.
/// The notification follows the last. It takes no lock of this process.
///
/// # Safety
/// The operation's target buffer in the window of `peer` must be mapped there.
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
    let target = checked.target.within(start).skip(part.start);
    let (locks, owner_zero) =
        (peer.range_locks.expect(MAPPED_FIRST), start.wrapping_sub(peer.address));
    // SAFETY: the caller's promise, and the window keeps the locks mapped. This protocol is chosen only
    // for buffers in host memory.
    unsafe { region::apply(operation, target, owner_zero, locks.as_ref()) };
    if let Some(counter) = checked.notify.filter(|_| part.end == checked.operation.len) {
        peer.control.expect(MAPPED_FIRST).signals().raise(Signal::Notify { counter }, origin);
    }
}
