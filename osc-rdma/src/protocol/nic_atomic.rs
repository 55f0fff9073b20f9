//! The NIC atomic protocol: the fabric applies an accumulate. The target does nothing.
//!
//! It serves every peer alike, this rank and its neighbours included, through that peer's own registration.

use smallvec::SmallVec;

use super::{
    context::{Class, Context, PeerKind, Protocol, Task},
    outstanding::{Counters, FlushLevel},
    synchronisation,
};
use crate::{
    btl::{Atomic, AtomicKind},
    control::Signal,
    error::{Error, Result},
    operation::{Action, Checked, Operand, Operation, Place},
    span::Span,
};

pub(super) static NIC_ATOMIC: Protocol =
    Protocol { name: "nic-atomic", probe, advance, is_ordered: true };

/// An accumulate may take this many atomics, or one for every so many elements.
const FEW: usize = 16;

fn probe(peer: &PeerKind, class: Class) -> Option<usize> {
    (class == Class::NicAccumulate && peer.nic_atomics.elements != 0).then_some(0)
}

struct Atomics {
    /// The transfers to wait for: first the earlier ones, since a fabric need not keep atomics in order
    /// and MPI must; then this operation's own, if anything has to follow them.
    awaited: Counters,
    /// Takes the old values if the result is not one run.
    fetched: Vec<u8>,
}

/// The ranges of the window, as offset and length, that one atomic each covers, from byte `done` of `len` on.
fn pieces(
    place: Place<'_>,
    done: usize,
    len: usize,
    most: usize,
) -> impl Iterator<Item = (u64, usize)> {
    let run = place.shape.is_none().then_some((done as isize, len - done));
    let blocks = place
        .shape
        .into_iter()
        .flat_map(move |(layout, count)| layout.blocks(count, done, len - done));
    run.into_iter().chain(blocks).flat_map(move |(start, len)| {
        let start = place.offset.wrapping_add_signed(start as i64);
        (0..len).step_by(most).map(move |skipped| (start + skipped as u64, most.min(len - skipped)))
    })
}

fn advance(context: &mut Context<'_>, checked: &Checked<'_>, task: &mut Task) -> Result<bool> {
    let (Operation { action, result, len: total, .. }, rank) =
        (checked.operation, context.peer.rank);
    let (kind, element) = match (action, action.element()) {
        (Action::Accumulate(reduction), Some(element)) => {
            (AtomicKind::Update(reduction.op()), element)
        }
        (Action::GetAccumulate(reduction), Some(element)) => {
            (AtomicKind::Fetch(reduction.op()), element)
        }
        (Action::CompareSwap(element), _) => (AtomicKind::CompareSwap, element),
        _ => unreachable!("the table gives the NIC only actions on an element"),
    };
    let table = &context.window.table;
    let most = table.nic_atomics.limit as usize * element.size();
    let keys = table.keys.last().expect("a window has a BTL");
    let (interface, region) = (keys.interface, table.fabric_region(rank));
    if task.state.is_none() {
        let (elements, count) =
            (total / element.size(), pieces(checked.place, 0, total, most).count());
        if count > FEW.max(elements / FEW) {
            return Err(Error::NotIntrinsic { target: rank, elements, pieces: count });
        }
    }
    let done = task.done;
    let Atomics { awaited, fetched } = task.state(|| Atomics {
        awaited: context.peer.outstanding.counters(FlushLevel::Ordered),
        fetched: vec![0; if action.fetches() && result.run(total).is_none() { total } else { 0 }],
    });
    if !context.peer.outstanding.has_reached(*awaited) {
        return Ok(false);
    }
    let is_scattered = !fetched.is_empty();
    let landing = if is_scattered { Operand::Run(fetched.as_mut_ptr()) } else { result };
    if done < total {
        for (offset, len) in pieces(checked.place, done, total, most) {
            let piece = Operation { result: landing, ..checked.operation }.slice(task.done, len);
            let mut operands = SmallVec::<[u8; 64]>::from_elem(0, action.operand_len(len));
            // SAFETY: `operands` has the action's operand length, and checked buffers are readable.
            unsafe { piece.pack(operands.as_mut_ptr()) };
            let (operand, compare) = operands.split_at(operands.len().min(len));
            let result = piece.result.run(len).filter(|_| action.fetches()).unwrap_or(Span::EMPTY);
            let target = region.slice(offset, len).ok_or(Error::Malformed { target: rank })?;
            let atomic = Atomic { kind, element, target, operand, compare, result };
            // SAFETY: the result is a checked buffer, or in the task's state, which outlives the transfer.
            let posted =
                context.transfer(interface, len, |btl, token| unsafe { btl.atomic(atomic, token) });
            match posted {
                None => return Ok(false),
                Some(Ok(_)) => task.done += len,
                Some(Err(cause)) => {
                    // The pieces under way may yet write to it.
                    std::mem::forget(task.state.take_if(|_| is_scattered));
                    return Err(context.endpoint.interfaces[interface].error(cause));
                }
            }
        }
        if is_scattered || checked.notify.is_some() {
            let own = context.peer.outstanding.counters(FlushLevel::Ordered);
            task.state(|| -> Atomics { unreachable!("it was made above") }).awaited = own;
            return advance(context, checked, task);
        }
    }
    if is_scattered {
        // SAFETY: `landing` is as long as the checked result, and all its transfers are over.
        unsafe { result.copy_from(landing, total) };
    }
    if let Some(counter) = checked.notify {
        synchronisation::signal(context, Signal::Notify { counter });
        context.endpoint.push();
    }
    Ok(true)
}
