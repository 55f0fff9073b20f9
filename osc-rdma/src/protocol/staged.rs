//! The staged protocol, for buffers in device memory: the operation runs on copies in host memory.
//!
//! The copies take whichever protocol host buffers would, so the target's side is that protocol's.

use super::{
    context::{Class, Context, PeerKind, Protocol, Task},
    outstanding::{Counters, FlushLevel},
};
use crate::{
    error::Result,
    memory::device::{DeviceQueue, Submission},
    operation::{Action, Checked, Operand, Operation},
};

pub(super) static STAGED: Protocol = Protocol { name: "staged", probe, advance, is_ordered: true };

fn probe(peer: &PeerKind, class: Class) -> Option<usize> {
    (class == Class::DeviceBuffer && peer.has_device).then_some(0)
}

struct Staging {
    phase: Phase,
    /// The host copies of the origin's data, the value to compare with and the result. That of a buffer
    /// in host memory stays empty.
    copies: [Vec<u8>; 3],
    inner: Task,
    /// How many errors the peer had had before.
    errors: u64,
}

#[derive(Clone, Copy)]
enum Phase {
    /// Copies the buffer with this index from the device.
    Reads(usize, Option<Submission>),
    Runs,
    AwaitsCompletion(Counters),
    Writes(Submission),
}

const RESULT: usize = 2;

fn device<'a>(context: &'a mut Context<'_>) -> &'a mut DeviceQueue {
    context.window.device.as_mut().expect("the table has this protocol only with a device")
}

fn advance(context: &mut Context<'_>, checked: &Checked<'_>, task: &mut Task) -> Result<bool> {
    let Operation { action, origin, compare, result, len } = checked.operation;
    let (inner, errors) = (Task::new(task.host_protocol), context.peer.outstanding.errors());
    let staging = task.state(|| Staging {
        phase: Phase::Reads(0, None),
        copies: Default::default(),
        inner,
        errors,
    });
    let buffers = [origin, Operand::Run(compare.cast_mut()), result];
    loop {
        staging.phase = match staging.phase {
            Phase::Reads(index, None) => {
                let address = checked.operation.buffers()[index];
                let is_on_device = address.is_some_and(|address| device(context).owns(address));
                match index {
                    RESULT => {
                        staging.copies[RESULT] = vec![0; if is_on_device { len } else { 0 }];
                        Phase::Runs
                    }
                    _ if is_on_device => {
                        // SAFETY: it is a checked buffer of `len` bytes in device memory.
                        let read = unsafe {
                            device(context).submit(Action::Get, Vec::new(), buffers[index], len)
                        };
                        Phase::Reads(index, Some(read))
                    }
                    _ => Phase::Reads(index + 1, None),
                }
            }
            Phase::Reads(index, Some(read)) => {
                let Some(data) = device(context).take(read) else { return Ok(false) };
                staging.copies[index] = data?;
                Phase::Reads(index + 1, None)
            }
            Phase::Runs => {
                let [origin, compare, result] =
                    [0, 1, RESULT].map(|index| match &mut staging.copies[index] {
                        copy if copy.is_empty() => buffers[index],
                        copy => Operand::Run(copy.as_mut_ptr()),
                    });
                let operation =
                    Operation { action, origin, compare: compare.address(), result, len };
                // SAFETY: each copy is as long as its buffer, and stays until the next phase is over.
                let on_host = unsafe { checked.with_operands(operation) };
                let outcome =
                    (staging.inner.protocol.advance)(context, &on_host, &mut staging.inner);
                let Ok(true) = outcome else {
                    task.done = staging.inner.done;
                    // After an error, transfers that are under way may yet use the copies.
                    std::mem::forget(task.state.take_if(|_| outcome.is_err() && task.done > 0));
                    return outcome;
                };
                context.endpoint.push();
                Phase::AwaitsCompletion(context.peer.outstanding.counters(FlushLevel::Local))
            }
            Phase::AwaitsCompletion(counters) => {
                if !context.peer.outstanding.has_reached(counters) {
                    return Ok(false);
                }
                let data = std::mem::take(&mut staging.copies[RESULT]);
                if data.is_empty() {
                    return Ok(true);
                }
                // A refused fetch must write nothing.
                context.peer.outstanding.check_errors_since(staging.errors)?;
                // SAFETY: it is a checked result of `len` bytes in device memory.
                Phase::Writes(unsafe { device(context).submit(Action::Put, data, result, len) })
            }
            Phase::Writes(write) => return Ok(device(context).take(write).transpose()?.is_some()),
        };
    }
}
