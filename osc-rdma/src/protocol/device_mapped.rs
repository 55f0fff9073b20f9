//! The device-mapped protocol: this rank's device works on the target's device memory in place. The target
//! does nothing.
//!
//! The device's own atomics keep the origins apart. An accumulate that it has none for goes to the owner
//! instead, by the staged protocol, and each of the two protocols waits for what the other has under way.

use super::{
    context::{Class, Context, PeerKind, Protocol, Task},
    device_transfers::Running,
    peer::PeerTable,
};
use crate::{
    error::Result,
    memory::Device,
    operation::{Action, Checked, Operand, Operation, OwnedOperand},
    sizes::Sizes,
};

pub(super) static DEVICE_MAPPED: Protocol = Protocol { name: "device-mapped", probe, advance };

/// The CPU copies so many bytes of a host buffer while the device works on those before.
const STEP: usize = 256 << 10;

fn probe(peer: &PeerKind, class: Class) -> Sizes {
    Sizes::all_if(peer.is_device_mapped && (class.is_for_the_cpu() || class == Class::DeviceBuffer))
}

fn target<'a>(table: &PeerTable, rank: usize, checked: &Checked<'a>) -> Operand<'a> {
    let memory =
        table.device_memory(rank).expect("the table gives this protocol only mapped peers");
    checked.place.within(memory.start())
}

/// Whether it can serve this very operation.
pub(super) fn accepts(
    device: &dyn Device,
    table: &PeerTable,
    rank: usize,
    checked: &Checked<'_>,
) -> bool {
    let Operation { action, len, .. } = checked.operation;
    matches!(action, Action::Put | Action::Get)
        || device.is_atomic(action, target(table, rank, checked), len)
}

fn advance(context: &mut Context<'_>, checked: &Checked<'_>, task: &mut Task) -> Result<bool> {
    context.confirm();
    if context.peer.outstanding.awaits_reply() {
        return Ok(false);
    }
    let Operation { action, len: total, .. } = checked.operation;
    let target = target(&context.window.table, context.peer.rank, checked);
    let uses_host = task.on_device.leaves_out_any(action);
    while task.done < total && !context.device_transfers().is_full() {
        let len = if uses_host { STEP.min(total - task.done) } else { total };
        let step = checked.operation.slice(task.done, len);
        // SAFETY: the place lies in the peer's window, all of which is mapped, and `accepts` has found the
        // operation atomic. Checked buffers stay until the transfer is over.
        let submission = unsafe {
            context.device().apply_to_window(step, task.on_device, target.skip(task.done))
        }?;
        task.done += len;
        context.add_running(Running {
            result: submission.fetched.is_some().then(|| OwnedOperand::new(step.result)),
            notify: checked.notify.filter(|_| task.done == total),
            pinned: if uses_host { len } else { 0 },
            submission,
        });
    }
    Ok(task.done == total)
}
