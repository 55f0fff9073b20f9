//! The RDMA protocol: the BTL copies between the two buffers, in steps. The target does nothing.
//!
//! On shared memory that is a single copy by the kernel. A task for a buffer in device memory has its
//! [`DeviceKey`] as its state.

use crate::{
    btl::{BtlError, DeviceKey, Posted, RemoteSlice},
    completion::{Access, Holds},
    control::Signal,
    error::Result,
    memory::OnDevice,
    operation::{Action, Checked, Operation},
    protocol::{
        dynamic,
        state::{Context, Progress, Resolved, Task},
    },
    span::Span,
    wire::Command,
};

pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    if task.on_device != OnDevice::NONE {
        return advance_on_device(context, checked, task);
    }
    advance_with(context, checked, task, |context, checked, remote, done| {
        copy(context, checked, None, remote, done)
    })
}

#[cold]
fn advance_on_device(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    if task.done < checked.operation.len {
        let key = task.state.as_ref().and_then(|state| state.downcast_ref::<DeviceKey>());
        // An earlier error would hide whether this data has arrived.
        let is_in_doubt = checked.notify.is_some() && context.peer.outstanding.has_error();
        let Some(key) = key.filter(|_| !is_in_doubt).cloned() else {
            return Ok(Progress::Declined);
        };
        match advance_with(context, checked, task, |context, checked, remote, done| {
            copy(context, checked, Some(&key), remote, done)
        })? {
            Progress::Done => task.state = None,
            other => return Ok(other),
        }
    }
    match checked.notify {
        Some(_) if context.peer.outstanding.has_transfers() => return Ok(Progress::Waits),
        Some(counter) if !context.peer.outstanding.has_error() => {
            context.command(Command::Signal(Signal::Notify { counter }), &[]);
            context.endpoint.push();
        }
        _ => {}
    }
    Ok(Progress::Done)
}

/// Has `copy` go on, given all of the target's bytes from the lowest to the highest. It declines if that gives
/// `None`, or if no key can be had.
pub(crate) fn advance_with(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
    copy: impl FnOnce(&mut Context<'_>, &Checked<'_>, RemoteSlice, &mut usize) -> Option<bool>,
) -> Result<Progress> {
    let len = checked.operation.len;
    let short = context.endpoint.interface().offload.map_or(0, |nic| nic.max_buffered);
    // A flag must not overtake its data.
    let follows_messages = checked.may_be_flag() && context.has_writing_messages();
    Ok(match dynamic::resolve(context, checked) {
        // A run of operations over many small regions would wait for each key in turn.
        Resolved::Pending if len > short => Progress::Waits,
        Resolved::Key(remote) if !follows_messages => {
            if !context.admit_transfer(Access::of(checked)) {
                return Ok(Progress::Waits);
            }
            copy(context, checked, remote, &mut task.done)
                .map_or(Progress::Declined, Progress::done_if)
        }
        _ => Progress::Declined,
    })
}

/// Posts steps of a contiguous put or get from byte `done` on. Returns whether all are posted, or `None`
/// if RDMA cannot do the rest.
fn copy(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    key: Option<&DeviceKey>,
    remote: RemoteSlice,
    done: &mut usize,
) -> Option<bool> {
    let Operation { action, origin, result, len: total, .. } = checked.operation;
    let step = context.endpoint.interface().capabilities.rdma_step;
    let step = context.endpoint.state.transfers.piece(step, total);
    while *done < total {
        let (len, is_put) = (step.min(total - *done), action == Action::Put);
        let local = (if is_put { origin } else { result }).skip(*done).run(len)?;
        let remote = remote.slice(*done, len)?;
        // SAFETY: a checked buffer stays valid until the operation is locally complete.
        let Some(posted) = (unsafe { post(context, is_put, (local, key), remote) }) else { break };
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
pub(crate) unsafe fn post(
    context: &mut Context<'_>,
    is_put: bool,
    (local, key): (Span, Option<&DeviceKey>),
    remote: RemoteSlice,
) -> Option<Result<Posted, BtlError>> {
    let (interface, len) = (context.endpoint.interface(), local.len());
    let is_copied =
        is_put && key.is_none() && interface.offload.is_some_and(|nic| len <= nic.max_buffered);
    let (interface, holds) = (interface.id, Holds::buffer(!is_copied));
    // SAFETY: the caller's promise.
    context.transfer(interface, len, holds, |btl, token| unsafe {
        match key {
            Some(key) => btl.device_rdma()?.transfer(is_put, (local, key), remote, token),
            None if is_put => btl.write(local, remote, token),
            None => btl.read(remote, local, token),
        }
    })
}

/// What became of a transfer, or `None` if the BTL has declined it.
pub(crate) fn accepted(context: &Context<'_>, posted: Result<Posted, BtlError>) -> Option<Posted> {
    let note = |error: &BtlError| match error {
        BtlError::Unsupported(_) => {}
        BtlError::Unregistered(cause) => context.window.warnings.unregistered(cause),
        BtlError::Failed(cause) => {
            tracing::debug!(rank = context.peer.rank, "messages replace RDMA: {cause}")
        }
    };
    posted.inspect_err(note).ok()
}
