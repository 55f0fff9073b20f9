//! The message protocol: the operation travels in fragments, which the target applies in the order sent.
//!
//! It serves every operation on every peer. The target trusts nothing that arrives.

use std::ptr;

use crate::{
    completion::Access,
    control::Signal,
    error::Result,
    layout::Layout,
    memory::{
        Issuer,
        device::{MemoryKind, OnDevice},
        region,
    },
    operation::{Checked, Operand, Operation},
    protocol::state::{Completion, Context, Progress, Task},
    wire::{Command, Fragment, Partial, Piggyback, Record, Refusal, Reply},
    worker::credit::FRAGMENT_COST,
};

const CACHE_LINE: usize = 64;

/// From this length on, copying a fragment costs more than waiting for the BTL to read it.
const WORTH_LENDING: usize = 128 << 10;

/// Appends fragments as far as credit allows. The origin buffer is free once it is done.
pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    // Like RDMA, lending has the kernel read the program's pages.
    let lends = context.endpoint.interface().gathers
        && checked.operation.len >= WORTH_LENDING
        && matches!(checked.operation.origin, Operand::Run(_))
        && !checked.operation.action.fetches()
        && context.window.table.kind(context.window.table.peer(context.peer.rank)).rdma.is_some();
    match advance_to(context, checked, task, (checked.operation.len, lends))? {
        Progress::Done if lends && context.peer.outstanding.has_transfers() => Ok(Progress::Waits),
        progress => Ok(progress),
    }
}

/// As [`advance`], but no further than byte `end`. Each caller gets a copy, so that `advance` pays nothing.
#[inline(always)]
pub(crate) fn advance_to(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
    (end, lends): (usize, bool),
) -> Result<Progress> {
    let Operation { action, len: total, .. } = checked.operation;
    let room = context.endpoint.state.max_fragment;
    while task.done < end {
        let mut len = end - task.done;
        if len > room {
            // Whole elements, and whole cache lines if possible.
            let step = Some(CACHE_LINE * action.unit()).filter(|&step| step <= room);
            len = room - room % step.unwrap_or(action.unit());
        }
        if !may_send(context, checked, len) {
            return Ok(Progress::Waits);
        }
        let position = task.done as u64;
        let part = match checked.target.shape {
            None if len == total => None,
            None => Some(Partial { layout: None, count: total as u64, position }),
            Some((layout, count)) => {
                let layout = Some(context.endpoint.describe(layout)?);
                Some(Partial { layout, count: count as u64, position })
            }
        };
        send(context, checked, checked.operation.slice(task.done, len), part, lends);
        task.done += len;
    }
    Ok(Progress::Done)
}

/// Appends an operation as one fragment, if it is one run everywhere and nothing stands in its way.
///
/// It does what [`advance`] would, in half the instructions, which the rate of short operations depends on.
#[inline]
pub(crate) fn try_send_whole(context: &mut Context<'_>, checked: &Checked<'_>) -> bool {
    let Operation {
        action,
        origin: Operand::Run(origin),
        compare,
        result: Operand::Run(result),
        len,
    } = checked.operation
    else {
        return false;
    };
    let is_whole = checked.target.shape.is_none()
        && len < WORTH_LENDING
        && len <= context.endpoint.state.max_fragment;
    let is_sent = is_whole && may_send(context, checked, len);
    if is_sent {
        let (origin, result) = (Operand::Run(origin), Operand::Run(result));
        send(context, checked, Operation { action, origin, compare, result, len }, None, false);
    }
    is_sent
}

/// Whether a fragment of `len` bytes may be appended now. If not, what it waits for has been asked for.
#[inline(always)]
fn may_send(context: &mut Context<'_>, checked: &Checked<'_>, len: usize) -> bool {
    context.endpoint.has_credit(len + FRAGMENT_COST) && context.admit_message(Access::of(checked))
}

/// Appends `slice`, which is all of the checked operation or the `part` of it.
#[inline(always)]
fn send(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    slice: Operation<'_>,
    part: Option<Partial>,
    lends: bool,
) {
    let (Operation { action, result, len, .. }, total) = (slice, checked.operation.len);
    context.select_window();
    let (endpoint, outstanding) = (&context.endpoint, &context.peer.outstanding);
    let is_last = part.is_none_or(|part| part.position as usize + len == total);
    let piggyback = match checked.notify {
        Some(counter) if is_last => Piggyback::Notify { counter },
        // An operation too large for a batch is likely to be flushed next, unless it is one of many.
        None if is_last
            && total >= endpoint.state.batch_len
            && !action.fetches()
            && !outstanding.awaits_reply()
            && (part.is_some() || outstanding.is_idle()) =>
        {
            Piggyback::Flush
        }
        _ => Piggyback::None,
    };
    let fragment =
        Fragment { action, offset: checked.target.offset, len: len as u32, part, piggyback };
    let (record, lent) = (Record::Command(Command::Fragment(fragment)), slice.origin.run(len));
    // SAFETY: checked buffers are readable, and `advance` outlasts the transfer.
    if !lent.is_some_and(|data| lends && unsafe { context.send_in_place(record, data) }) {
        context.endpoint.append_with(
            record,
            #[inline(always)]
            // SAFETY: the payload has the action's operand length.
            move |payload| unsafe { slice.pack(payload.as_mut_ptr()) },
        );
    }
    let (endpoint, outstanding) = (&mut context.endpoint, &mut context.peer.outstanding);
    if action.fetches() {
        // A lone fetch is likely to be awaited next. Where sending is cheap, it need not wait for that.
        if outstanding.is_idle() && endpoint.interface().has_doorbells
            || piggyback != Piggyback::None
        {
            endpoint.push();
        }
        // SAFETY: a checked result stays writable until the operation is locally complete.
        unsafe { outstanding.expect_data(result, len) };
        endpoint.await_reply();
    } else if piggyback == Piggyback::Flush {
        outstanding.expect_flushed();
        endpoint.await_reply();
    } else {
        outstanding.is_unconfirmed = true;
        if piggyback != Piggyback::None {
            endpoint.push();
        }
    }
    endpoint.spend(len + FRAGMENT_COST);
}

/// The target's side: checks a fragment, applies it and replies.
#[inline(always)]
pub(crate) fn serve(
    context: &mut Context<'_>,
    fragment: &Fragment,
    layout: Option<&Layout>,
    payload: &[u8],
) {
    let (action, len) = (fragment.action, fragment.len as usize);
    let located = if action.fetches() && len > context.endpoint.state.max_payload {
        Err(Refusal::Malformed)
    } else {
        context.window.regions.locate(fragment, layout, &mut context.peer.refused)
    };
    let notify = match fragment.piggyback {
        Piggyback::Notify { counter } => Some(counter),
        Piggyback::None | Piggyback::Flush => None,
    };
    match located {
        Ok((target, MemoryKind::Host)) if !context.peer.has_deferred() => {
            let operation = Operation::packed(action, payload.as_ptr(), ptr::null_mut(), len);
            if action.fetches() {
                context.select_window();
                let locks = context.window.range_locks.get();
                context.endpoint.append_with(
                    Record::Reply(Reply::Data { len: fragment.len }),
                    #[inline(always)]
                    move |data| {
                        let operation =
                            Operation { result: Operand::Run(data.as_mut_ptr()), ..operation };
                        // SAFETY: `locate` checked the target and the length, for which payload and reply are sized.
                        unsafe { region::apply(operation, target, ptr::null_mut(), locks) }
                    },
                );
            } else {
                let locks = context.window.range_locks.get();
                // SAFETY: as above, with no result.
                unsafe { region::apply(operation, target, ptr::null_mut(), locks) }
            }
            if let Some(counter) = notify {
                context
                    .window
                    .control
                    .signals()
                    .raise(Signal::Notify { counter }, context.peer.rank);
            }
        }
        Ok((target, kind)) => {
            serve_behind_device(context, *fragment, (target, kind), payload, notify)
        }
        Err(refusal) => context.refuse(action.fetches(), refusal),
    }
    if fragment.piggyback == Piggyback::Flush {
        context.reply_flushed();
    }
}

/// Serves a fragment that is for device memory, or whose reply has to follow those of such fragments.
#[inline(never)]
fn serve_behind_device(
    context: &mut Context<'_>,
    fragment: Fragment,
    (target, kind): (Operand<'_>, MemoryKind),
    payload: &[u8],
    notify: Option<u8>,
) {
    let (action, len, fetches) =
        (fragment.action, fragment.len as usize, fragment.action.fetches());
    if kind == MemoryKind::Device {
        let operation = Operation::packed(action, payload.as_ptr(), ptr::null_mut(), len);
        // SAFETY: `locate` checked the target, and the queue goes before the window's memory does.
        let submission = unsafe {
            context.device().apply_to_window(operation, OnDevice::NONE, target, Issuer::Peer)
        };
        return context.complete(Completion::Applying { submission, fetches, notify });
    }
    let mut data = vec![0; if fetches { len } else { 0 }];
    let operation = Operation::packed(action, payload.as_ptr(), data.as_mut_ptr(), len);
    // SAFETY: `locate` checked the target and the length, for which the payload and `data` are sized.
    unsafe { region::apply(operation, target, ptr::null_mut(), context.window.range_locks.get()) };
    if fetches {
        context.complete(Completion::Reply(Reply::Data { len: fragment.len }, data));
    }
    if let Some(counter) = notify {
        context.complete(Completion::Signal(Signal::Notify { counter }));
    }
}
