//! The RDMA protocol: the BTL copies between the two buffers, in steps. The target does nothing.
//!
//! On shared memory that is a single copy by the kernel. If the BTL declines, messages carry the rest.

use std::task::Poll;

use super::{
    context::{Class, Context, MAX_STEPS, PeerKind, Protocol, Task},
    message,
    order::Access,
    outstanding::Holds,
    region_keys,
};
use crate::{
    btl::{BtlError, Posted, RemoteSlice},
    error::Result,
    operation::{Action, Checked, Operation},
    sizes::Sizes,
    span::Span,
};

pub(super) static RDMA: Protocol = Protocol { name: "rdma", probe, advance };

fn probe(peer: &PeerKind, class: Class) -> Sizes {
    let Some(rdma) = peer.rdma else { return Sizes::NONE };
    let keeps_keys = rdma.is_offloaded || !peer.is_dynamic;
    let may_be_away = peer.is_neighbour && !peer.is_mapped;
    match class {
        Class::Put if keeps_keys => rdma.put,
        Class::Get if keeps_keys => rdma.get,
        Class::WhileAway if may_be_away => Sizes::ALL,
        Class::BurstWhileAway if may_be_away => rdma.bypass,
        _ => Sizes::NONE,
    }
}

/// The class of a contiguous put or get whose target's CPU would first have to be woken.
///
/// A burst of short ones shares a message and one wake-up, where each would be a system call here.
#[inline]
pub(super) fn class_while_away(context: &mut Context<'_>) -> Option<Class> {
    const CALLS_PER_WAKE_UP: u8 = 8;
    let peer = context.endpoint.state.peer;
    if !context.peer.is_idle() || !context.endpoint.interface().btl.is_away(peer) {
        return None;
    }
    context.peer.while_away = context.peer.while_away.saturating_add(1);
    Some(if context.peer.while_away > CALLS_PER_WAKE_UP {
        Class::BurstWhileAway
    } else {
        Class::WhileAway
    })
}

fn advance(context: &mut Context<'_>, checked: &Checked<'_>, task: &mut Task) -> Result<bool> {
    advance_with(context, checked, task, copy)
}

/// The state of a task that has gone over to messages.
struct Declined;

/// Has `copy` go on, given all of the target's bytes from the lowest to the highest. If that gives `None`,
/// or no key can be had, messages carry the rest.
pub(super) fn advance_with(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
    copy: impl FnOnce(&mut Context<'_>, &Checked<'_>, RemoteSlice, &mut usize) -> Option<bool>,
) -> Result<bool> {
    if task.state.is_none() {
        let len = checked.operation.len;
        let short = context.endpoint.interface().offload.map_or(0, |nic| nic.max_buffered);
        // A flag must not overtake its data.
        let follows_messages = checked.may_be_flag() && context.has_writing_messages();
        let remote = match region_keys::find(context, checked.place.bounds(len)) {
            Poll::Ready(remote) => remote.filter(|_| !follows_messages),
            // A run of operations over many small regions would wait for each key in turn.
            Poll::Pending if len <= short => None,
            Poll::Pending => return Ok(false),
        };
        if let Some(remote) = remote {
            if !context.admit_transfer(Access::of(checked)) {
                return Ok(false);
            }
            if let Some(is_posted) = copy(context, checked, remote, &mut task.done) {
                return Ok(is_posted);
            }
        }
        task.state = Some(Box::new(Declined));
    }
    message::advance(context, checked, task)
}

/// Posts steps of a contiguous put or get from byte `done` on. Returns whether all are posted, or `None`
/// if RDMA cannot do the rest.
pub(super) fn copy(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    remote: RemoteSlice,
    done: &mut usize,
) -> Option<bool> {
    let Operation { action, origin, result, len: total, .. } = checked.operation;
    let step = context.endpoint.interface().capabilities.rdma_step;
    // It would all be under way at once anyway, and TCP serves one read faster than several.
    let step = if total <= MAX_STEPS * step { total } else { step };
    while *done < total {
        let (len, is_put) = (step.min(total - *done), action == Action::Put);
        let local = (if is_put { origin } else { result }).skip(*done).run(len)?;
        // SAFETY: a checked buffer stays valid until the operation is locally complete.
        let Some(posted) = (unsafe { post(context, is_put, local, remote.slice(*done, len)?) })
        else {
            break;
        };
        let posted = accepted(context, posted)?;
        *done += len;
        // This thread did the copying, so it serves its own peers before the next step.
        if posted == Posted::Done {
            break;
        }
    }
    Some(*done == total)
}

/// Starts one write or read, unless it has to wait.
///
/// # Safety
/// `local` must stay valid until the peer's operations are locally complete.
pub(super) unsafe fn post(
    context: &mut Context<'_>,
    is_put: bool,
    local: Span,
    remote: RemoteSlice,
) -> Option<Result<Posted, BtlError>> {
    let (interface, len) = (context.endpoint.interface(), local.len());
    let is_copied = is_put && interface.offload.is_some_and(|nic| len <= nic.max_buffered);
    let (interface, holds) = (interface.id, Holds::buffer(!is_copied));
    // SAFETY: the caller's promise.
    context.transfer(interface, len, holds, |btl, token| unsafe {
        if is_put { btl.write(local, remote, token) } else { btl.read(remote, local, token) }
    })
}

/// What became of a transfer, or `None` if the BTL has declined it.
pub(super) fn accepted(context: &Context<'_>, posted: Result<Posted, BtlError>) -> Option<Posted> {
    let note = |error: &BtlError| match error {
        BtlError::Unsupported(_) => {}
        BtlError::Unregistered(cause) => context.window.warnings.unregistered(cause),
        BtlError::Failed(cause) => {
            tracing::debug!(rank = context.peer.rank, "messages replace RDMA: {cause}")
        }
    };
    posted.inspect_err(note).ok()
}
