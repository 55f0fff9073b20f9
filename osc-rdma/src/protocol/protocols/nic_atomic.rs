//! The NIC atomic protocol: the fabric applies an accumulate. The target does nothing.
//!
//! It serves every peer alike, this rank and its neighbours included, through that peer's own registration.
//! An operation that the NIC lacks becomes a loop of compare-and-swap, so the NIC stays the only actor.

use smallvec::SmallVec;

use crate::{
    btl::{Atomic, AtomicKind, RemoteRegion},
    completion::{Counters, FlushLevel, Holds},
    control::Signal,
    error::{Error, Result},
    operation::{Action, Checked, Operand, Operation, TargetBuffer},
    protocol::state::{Context, Progress, Task},
    reduce::{Element, Reduction},
    span::Span,
    wire::Command,
    worker::interface::InterfaceId,
};

/// An accumulate may take this many atomics, or one for every so many elements.
const FEW: usize = 16;

struct Atomics {
    /// The transfers to wait for: first the earlier atomics that this one must not overtake, and then its
    /// own, if anything has to follow them.
    awaited: Counters,
    /// Takes the old values if the result is not one run.
    fetched: Vec<u8>,
    /// In a loop of compare-and-swap: the value that the attempt under way expects, and the one that it finds.
    expected: Option<[u8; 8]>,
    found: [u8; 8],
}

/// Where a peer's atomics go.
#[derive(Clone, Copy)]
struct Nic {
    interface: InterfaceId,
    region: RemoteRegion,
}

impl Nic {
    /// Starts an atomic on `len` bytes at `offset`. Returns whether it could.
    ///
    /// # Safety
    /// `result` must stay writable until the transfer is over.
    unsafe fn start(
        self,
        context: &mut Context<'_>,
        (kind, element): (AtomicKind, Element),
        (offset, len): (u64, usize),
        operands: &[u8],
        result: Span,
    ) -> Result<bool> {
        let target = self.region.slice(offset, len);
        let target = target.ok_or(Error::Malformed { target: context.peer.rank })?;
        let (operand, compare) = operands.split_at(operands.len().min(len));
        let atomic = Atomic { kind, element, target, operand, compare, result };
        let holds = Holds { buffer: !result.is_empty(), atomics: offset..offset + len as u64 };
        // SAFETY: the caller's promise.
        let posted = context.transfer(self.interface, len, holds, |btl, token| unsafe {
            btl.atomic(atomic, token)
        });
        let posted = posted.transpose();
        posted
            .map(|posted| posted.is_some())
            .map_err(|cause| context.endpoint.interfaces[self.interface].error(cause))
    }
}

/// The ranges of the window, as offset and length, that one atomic each covers, from byte `done` of `len` on.
fn pieces(
    target: TargetBuffer<'_>,
    done: usize,
    len: usize,
    most: usize,
) -> impl Iterator<Item = (u64, usize)> {
    target.blocks(done, len - done).flat_map(move |(start, len)| {
        (0..len).step_by(most).map(move |skipped| (start + skipped as u64, most.min(len - skipped)))
    })
}

pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    let (Operation { action, result, len: total, .. }, rank) =
        (checked.operation, context.peer.rank);
    let element = action.element().expect("the table gives the NIC only actions on an element");
    let (kind, reduction) = match action {
        Action::Accumulate(reduction) => (AtomicKind::Update(reduction.op()), Some(reduction)),
        Action::GetAccumulate(reduction) => (AtomicKind::Fetch(reduction.op()), Some(reduction)),
        _ => (AtomicKind::CompareSwap, None),
    };
    let table = &context.window.table;
    let most = table.nic_atomics.limit as usize * element.size();
    let interface = table.fabric_interface();
    let nic = Nic { interface, region: table.fabric_region(rank) };
    let btl = &context.endpoint.interfaces[interface].btl;
    let lacking = reduction.filter(|_| btl.atomic_limit(kind, element) == 0);
    if task.state.is_none() {
        let (elements, count) =
            (total / element.size(), pieces(checked.target, 0, total, most).count());
        if count > FEW.max(elements / FEW) {
            return Err(Error::NotIntrinsic { target: rank, elements, pieces: count });
        }
    }
    let mut done = task.done;
    let state = task.state(|| Atomics {
        awaited: match context.window.orders_accumulates && !btl.orders_atomics() {
            true => context.peer.outstanding.after_atomics_on(&checked.target.bounds(total)),
            false => Counters::default(),
        },
        fetched: vec![0; if action.fetches() && result.run(total).is_none() { total } else { 0 }],
        expected: None,
        found: [0; 8],
    });
    let is_scattered = !state.fetched.is_empty();
    let landing = if is_scattered { Operand::Run(state.fetched.as_mut_ptr()) } else { result };
    let operation = Operation { result: landing, ..checked.operation };
    let most = if lacking.is_some() { element.size() } else { most };
    let mut post_all = || {
        for bytes in pieces(checked.target, done, total, most) {
            let piece = operation.slice(done, bytes.1);
            let mut operands = SmallVec::<[u8; 64]>::from_elem(0, action.operand_len(piece.len));
            // SAFETY: `operands` has the action's operand length, and checked buffers are readable.
            unsafe { piece.pack(operands.as_mut_ptr()) };
            let result =
                piece.result.run(piece.len).filter(|_| action.fetches()).unwrap_or(Span::EMPTY);
            // SAFETY: the result is a checked buffer, or in the task's state, which outlives the transfer.
            let is_posted = unsafe {
                match lacking {
                    Some(reduction) => {
                        swap(context, nic, state, (reduction, &operands), bytes, result)?
                    }
                    None => {
                        context.peer.outstanding.has_reached(state.awaited)
                            && nic.start(context, (kind, element), bytes, &operands, result)?
                    }
                }
            };
            if !is_posted {
                break;
            }
            done += piece.len;
            if done == total && (is_scattered || checked.notify.is_some()) {
                state.awaited = context.peer.outstanding.counters(FlushLevel::Ordered);
            }
        }
        Ok(done == total && context.peer.outstanding.has_reached(state.awaited))
    };
    let outcome = post_all();
    task.done = done;
    match outcome {
        Ok(true) => {}
        Ok(false) => return Ok(Progress::Waits),
        Err(error) => {
            // The pieces under way may yet write to it.
            std::mem::forget(task.state.take_if(|_| is_scattered));
            return Err(error);
        }
    }
    if is_scattered {
        // SAFETY: `landing` is as long as the checked result, and all its transfers are over.
        unsafe { result.copy_from(landing, total) };
    }
    if let Some(counter) = checked.notify {
        context.command(Command::Signal(Signal::Notify { counter }), &[]);
        context.endpoint.push();
    }
    Ok(Progress::Done)
}

/// Goes on with a reduction of one element by compare-and-swap. Returns whether it has been applied.
///
/// # Safety
/// `result` must be empty, or writable for the element. `state` must not move while an attempt is under way.
unsafe fn swap(
    context: &mut Context<'_>,
    nic: Nic,
    state: &mut Atomics,
    (reduction, operand): (Reduction, &[u8]),
    (offset, len): (u64, usize),
    result: Span,
) -> Result<bool> {
    // Bits are compared, since a NaN equals nothing and the two zeros equal each other.
    let bits = Element::unsigned_of_size(len).expect("the NIC has no other element");
    while context.peer.outstanding.has_reached(state.awaited) {
        // The first attempt guesses. A failed transfer leaves the guess, and the next flush reports it.
        let old = state.found;
        if state.expected.take() == Some(old) {
            // SAFETY: the caller's promise.
            unsafe {
                Operand::Run(result.start())
                    .copy_from(Operand::Run(state.found.as_mut_ptr()), result.len())
            };
            return Ok(true);
        }
        let mut new = old;
        // SAFETY: both have one element, unless the operation takes no operand.
        unsafe { reduction.kernel()(new.as_mut_ptr(), operand.as_ptr(), len) };
        let (operands, found) =
            ([&new[..len], &old[..len]].concat(), Span::new(state.found.as_mut_ptr(), len));
        // SAFETY: the caller's promise.
        if !unsafe {
            nic.start(context, (AtomicKind::CompareSwap, bits), (offset, len), &operands, found)
        }? {
            break;
        }
        state.expected = Some(old);
        state.awaited = context.peer.outstanding.after_atomics_on(&(offset..offset + len as u64));
    }
    Ok(false)
}
