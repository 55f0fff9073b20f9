//! The indexed protocol: rows travel in messages with their offsets, and the target applies each message at once.

use std::ptr;

use crate::{
    completion::Access,
    cpu::{Row, Rows},
    error::Result,
    memory::{MemoryKind, region},
    operation::{Checked, Operation},
    protocol::state::{Context, Progress, Task},
    wire::{Command, Record, Refusal, Reply, RowList},
    worker::credit::FRAGMENT_COST,
};

/// Appends lists of rows as far as credit allows. It declines rows that are longer than a fragment.
pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    let (Operation { action, len: total, .. }, access) =
        (checked.operation, || Access::of(checked));
    let rows = checked.target.shape.and_then(|(layout, _)| layout.as_rows());
    let (len, offsets) = rows.expect("this protocol is chosen only for rows");
    let is_wide = checked.target.bounds(total).end > u32::MAX.into();
    let row_cost = len + RowList::offset_len(is_wide);
    while task.done < total {
        let left = &offsets[task.done / len..];
        let count = left.len().min(context.endpoint.state.max_fragment / row_cost);
        let cost = count * row_cost + FRAGMENT_COST;
        if count == 0 {
            return Ok(Progress::Declined);
        } else if !context.endpoint.has_credit(cost) || !context.admit_message(access()) {
            return Ok(Progress::Waits);
        }
        let list = RowList { action, count: count as u32, len: len as u32, is_wide };
        let slice = checked.operation.slice(task.done, count * len);
        context.select_window();
        context.endpoint.append_with(Record::Command(Command::Rows(list)), |payload| {
            let operands = list.write_offsets(&left[..count], payload);
            // SAFETY: what is left has the action's operand length, and checked buffers are readable.
            unsafe { slice.pack(operands.as_mut_ptr()) }
        });
        if action.fetches() {
            // SAFETY: a checked result stays writable until the operation is locally complete.
            unsafe { context.peer.outstanding.expect_data(slice.result, slice.len) };
            context.endpoint.await_reply();
        } else {
            context.peer.outstanding.is_unconfirmed = true;
        }
        context.endpoint.spend(cost);
        task.done += slice.len;
    }
    Ok(Progress::Done)
}

/// The target's side: checks all rows of a list, applies them and replies.
pub(crate) fn serve(context: &mut Context<'_>, list: RowList, payload: &[u8]) {
    let (action, count, len) = (list.action, list.count as usize, list.len as usize);
    let (offset, operands) = list.read_offsets(payload);
    let (regions, last) = (&context.window.regions, (0..count).map(offset).max().unwrap_or(0));
    let fits = !action.fetches() || count * len <= context.endpoint.state.max_payload;
    match regions.check(last as u64, 0, len as isize) {
        Ok(MemoryKind::Host) if fits && !regions.is_dynamic() => {}
        Ok(_) => return context.refuse(action.fetches(), Refusal::Malformed),
        Err(refusal) => return context.refuse(action.fetches(), refusal),
    }
    let row = |number| Row { offset: offset(number), position: number * len };
    let rows = Rows { start: regions.start(), count, len, row };
    if action.fetches() {
        context.select_window();
    }
    let owner = (rows.start.addr(), context.window.range_locks.get());
    // SAFETY: no row ends behind the last, and the payload and the reply have room for all.
    let apply =
        |result| unsafe { region::apply_rows(action, rows, operands.as_ptr(), result, owner) };
    if action.fetches() {
        let reply = Record::Reply(Reply::Data { len: list.count * list.len });
        context.endpoint.append_with(reply, |data| apply(data.as_mut_ptr()));
    } else {
        apply(ptr::null_mut());
    }
}
