//! The ways to carry an operation out, and the queue of those that have to wait.
//!
//! Each has an `advance`, which goes on as far as it can without waiting.

pub(super) mod device_mapped;
pub(super) mod indexed;
pub(super) mod mapped;
pub(super) mod message;
mod nic_atomic;
mod rdma;
mod rdma_vector;
pub(super) mod staged;

use super::{
    select::{FALLBACK, Protocol},
    state::{Context, Progress, Queued, Task},
};
use crate::{
    error::Result,
    memory::OnDevice,
    operation::{Checked, OwnedChecked},
};

/// Returns whether the operation needs no more calls.
fn advance(context: &mut Context<'_>, checked: &Checked<'_>, task: &mut Task) -> Result<bool> {
    loop {
        let advance = match task.protocol {
            Protocol::Mapped => mapped::advance,
            Protocol::DeviceMapped => device_mapped::advance,
            Protocol::Staged => staged::advance,
            Protocol::NicAtomic => nic_atomic::advance,
            Protocol::Rdma => rdma::advance,
            Protocol::RdmaVector => rdma_vector::advance,
            Protocol::Indexed => indexed::advance,
            Protocol::Message => message::advance,
        };
        match advance(context, checked, task)? {
            Progress::Declined => {
                let is_on_host = task.on_device == OnDevice::NONE;
                task.protocol = if is_on_host { FALLBACK } else { Protocol::Staged };
                task.state = None;
            }
            progress => return Ok(progress == Progress::Done),
        }
    }
}

/// What has become of a new operation.
#[derive(Clone, Copy)]
pub(super) struct Started {
    /// The one that has it now.
    pub(super) protocol: Protocol,
    /// If it is left to progress, how many operations will have left the queue once it has.
    pub(super) queued: Option<u64>,
}

#[cold]
pub(super) fn start(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    mut task: Task,
) -> Result<Started> {
    if !context.peer.has_queue() && advance(context, checked, &mut task)? {
        return Ok(Started { protocol: task.protocol, queued: None });
    }
    let (protocol, operation) = (task.protocol, OwnedChecked::new(checked));
    context.peer.queue.waiting.push_back(Queued { operation, task, requests: Vec::new() });
    context.schedule();
    Ok(Started { protocol, queued: Some(context.peer.queue.end()) })
}

/// Goes on with the queue until an operation has to wait. Returns whether any has moved.
pub(super) fn advance_queue(context: &mut Context<'_>) -> bool {
    let before = context.peer.advances;
    while let Some(mut queued) = context.peer.queue.waiting.pop_front() {
        let done = queued.task.done;
        let outcome = advance(context, &queued.operation.get(), &mut queued.task);
        if matches!(outcome, Ok(false)) {
            context.peer.advances =
                context.peer.advances.wrapping_add((queued.task.done > done).into());
            context.peer.queue.waiting.push_front(queued);
            break;
        }
        if !queued.requests.is_empty() && context.has_writing_messages() {
            context.note_local_completion();
        }
        let peer = &mut *context.peer;
        peer.advances = peer.advances.wrapping_add(1);
        peer.queue.dequeued += 1;
        peer.queue.last_protocol = Some(queued.task.protocol);
        if let Err(error) = &outcome {
            peer.outstanding.note_error(error.clone(), |_| false);
        }
        for request in queued.requests {
            peer.outstanding.add_request(request, outcome.clone().map(drop));
        }
        peer.outstanding.finish_requests(&mut context.queues.finished);
    }
    context.peer.advances != before
}
