//! The RDMA protocol: the BTL copies between the two buffers, in steps. The target does nothing.
//!
//! On shared memory that is a single copy by the kernel. If the BTL declines, messages carry the rest.

use super::{
    context::{Class, Context, MAX_STEPS, PeerKind, Protocol, Task},
    message,
};
use crate::{
    btl::{BtlError, Posted, RemoteSlice},
    error::Result,
    operation::{Action, Checked, Operation},
};

pub(super) static RDMA: Protocol = Protocol { name: "rdma", probe, advance, is_ordered: false };

fn probe(peer: &PeerKind, class: Class) -> Option<usize> {
    let threshold = peer.rdma_threshold.filter(|_| !peer.is_dynamic)?;
    match class {
        Class::Contiguous => Some(threshold),
        Class::ContiguousWhileAway if peer.is_neighbour && !peer.is_mapped => Some(0),
        _ => None,
    }
}

/// Whether a contiguous put or get is better done past its target's CPU, which would first have to be woken.
///
/// A burst of short ones is not: they share a message and one wake-up, and here each is a system call.
#[inline]
pub(super) fn should_bypass(context: &mut Context<'_>, len: usize) -> bool {
    const SHORT: usize = 16 << 10;
    const CALLS_PER_WAKE_UP: u8 = 8;
    let peer = context.endpoint.state.peer;
    let should = context.peer.is_idle()
        && (len >= SHORT || context.peer.while_away < CALLS_PER_WAKE_UP)
        && context.endpoint.interface().btl.is_away(peer);
    if should {
        context.peer.while_away = context.peer.while_away.saturating_add(1);
    }
    should
}

/// The state of a task that has gone over to messages.
struct Declined;

fn advance(context: &mut Context<'_>, checked: &Checked<'_>, task: &mut Task) -> Result<bool> {
    if task.state.is_none() {
        let (table, rank) = (&context.window.table, context.peer.rank);
        let region = table.region(rank);
        let remote = region.slice(checked.place.offset, checked.operation.len);
        match copy(context, checked, remote, &mut task.done) {
            Some(is_posted) => return Ok(is_posted),
            None => task.state = Some(Box::new(Declined)),
        }
    }
    message::advance(context, checked, task)
}

/// Posts steps of a contiguous put or get from byte `done` on. Returns whether all are posted, or `None`
/// if RDMA cannot do the rest.
pub(super) fn copy(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    remote: Option<RemoteSlice>,
    done: &mut usize,
) -> Option<bool> {
    let Operation { action, origin, result, len: total, .. } = checked.operation;
    let interface = context.endpoint.state.interface;
    let step = context.endpoint.interfaces[interface].capabilities.rdma_step;
    // It would all be under way at once anyway, and TCP serves one read faster than several.
    let step = if total <= MAX_STEPS * step { total } else { step };
    while *done < total {
        let (len, is_put) = (step.min(total - *done), action == Action::Put);
        let local = (if is_put { origin } else { result }).skip(*done).run(len)?;
        let remote = remote?.slice(*done, len)?;
        // SAFETY: a checked buffer stays valid until the operation is locally complete.
        let posted = context.transfer(interface, len, |btl, token| unsafe {
            if is_put { btl.write(local, remote, token) } else { btl.read(remote, local, token) }
        });
        match posted {
            None => break,
            Some(Ok(Posted::Pending)) => *done += len,
            // This thread did the copying, so it serves its own peers before the next step.
            Some(Ok(Posted::Done)) => {
                *done += len;
                break;
            }
            Some(Err(BtlError::Unsupported(_))) => return None,
            Some(Err(BtlError::Failed(cause) | BtlError::Unregistered(cause))) => {
                tracing::debug!(rank = context.peer.rank, len, "messages replace RDMA: {cause}");
                return None;
            }
        }
    }
    Some(*done == total)
}
