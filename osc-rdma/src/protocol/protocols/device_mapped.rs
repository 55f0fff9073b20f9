//! The device-mapped protocol: this rank's device works on the target's device memory in place. The target
//! does nothing.
//!
//! The device's own atomics keep the origins apart. An accumulate that it has none for goes to the owner
//! instead, by the staged protocol, and each of the two protocols waits for what the other has under way.

use crate::{
    completion::Running,
    error::Result,
    memory::{Device, Issuer},
    operation::{Checked, Operand, Operation, OwnedOperand},
    peers::PeerTable,
    protocol::state::{Context, Progress, Task},
};

/// The CPU copies so many bytes of a host buffer while the device works on those before.
const STEP: usize = 256 << 10;

fn target<'a>(table: &PeerTable, rank: usize, checked: &Checked<'a>) -> Operand<'a> {
    let memory =
        table.device_memory(rank).expect("the table gives this protocol only mapped peers");
    checked.target.within(memory.start())
}

/// Whether the device can apply this very accumulate atomically.
pub(crate) fn has_atomic(
    device: &dyn Device,
    table: &PeerTable,
    rank: usize,
    checked: &Checked<'_>,
) -> bool {
    let Operation { action, len, .. } = checked.operation;
    device.is_atomic(action, target(table, rank, checked), len)
}

pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    context.confirm();
    if context.peer.outstanding.awaits_reply() {
        return Ok(Progress::Waits);
    }
    let Operation { action, len: total, .. } = checked.operation;
    let target = target(&context.window.table, context.peer.rank, checked);
    let uses_host = task.on_device.leaves_out_any(action);
    while task.done < total && !context.device_transfers().is_full() {
        let len = if uses_host { STEP.min(total - task.done) } else { total };
        let step = checked.operation.slice(task.done, len);
        // SAFETY: the target buffer lies in the peer's window, all of which is mapped, and `has_atomic` has found the
        // operation atomic. Checked buffers stay until the transfer is over.
        let submission = unsafe {
            context.device().apply_to_window(
                step,
                task.on_device,
                target.skip(task.done),
                Issuer::Own,
            )
        }?;
        task.done += len;
        context.add_running(Running {
            result: submission.fetched.is_some().then(|| OwnedOperand::new(step.result).into()),
            notify: checked.notify.filter(|_| task.done == total),
            pinned: if uses_host { len } else { 0 },
            submission,
        });
    }
    Ok(Progress::done_if(task.done == total))
}
