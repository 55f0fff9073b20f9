//! Put, get and the accumulate calls: their checks, and the mapped path.

use std::sync::atomic::Ordering::Relaxed;

use super::{Flavor, Window};
use crate::{
    Error, Result,
    control::Signal,
    exchange::Outgoing,
    layout::{Buffer, Layout},
    operation::{self, Action, Operand, Operation, Place},
    peer::{Near, Peer},
    plan::{Demand, Means, Protocol, plan},
    reduce::{Element, Op, Reduction},
};

/// The target buffer of an operation.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The rank that owns it.
    pub rank: usize,
    /// In that rank's displacement units; an address in a dynamic window.
    pub displacement: isize,
    /// The number of instances of `layout`.
    pub count: usize,
    /// Their datatype.
    pub layout: &'a Layout,
}

/// A target buffer that is in an epoch and, as far as the origin can know, in range.
#[derive(Clone, Copy)]
struct Admitted<'a> {
    rank: usize,
    peer: &'a Peer,
    place: Place<'a>,
    len: usize,
}

impl Admitted<'_> {
    /// Data may be shorter than the buffer that takes it, as with a send and a receive.
    #[inline(always)]
    fn check_fit(&self, from: usize, to: usize) -> Result<()> {
        if from <= to { Ok(()) } else { Err(Error::SizeMismatch { target: self.rank, from, to }) }
    }
}

/// The reduction from elements of `origin` to those of the target.
#[inline(always)]
fn reduction(op: Op, origin: &Layout, target: Target<'_>) -> Result<Reduction> {
    let (origin, element) = (origin.element(), target.layout.element());
    match Reduction::new(op, if origin == element { element } else { None }) {
        Some(reduction) => Ok(reduction),
        None => Err(Error::UndefinedOp { target: target.rank, op, origin, element }),
    }
}

/// # Safety
/// For every operation: its buffers must be valid for their datatypes until it is locally complete, and
/// result buffers must not be touched until then.
#[allow(clippy::missing_safety_doc)]
impl Window {
    /// `MPI_Put`.
    #[inline(always)]
    pub unsafe fn put(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(origin, target, None, None) }
    }

    /// `MPI_Accumulate`.
    #[inline(always)]
    pub unsafe fn accumulate(&self, origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(origin, target, Some(op), None) }
    }

    /// `MPI_Get`.
    #[inline(always)]
    pub unsafe fn get(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        let to = self.admit(target)?;
        let (result, room) = Operand::of(origin)?;
        to.check_fit(to.len, room)?;
        if to.len == 0 {
            return Ok(());
        }
        // SAFETY: the result has room for the target's data.
        unsafe {
            self.perform(
                to,
                Operation { action: Action::Get, origin: Operand::UNUSED, result, len: to.len },
                None,
            )
        }
    }

    /// `MPI_Get_accumulate` and `MPI_Fetch_and_op`. [`Op::NoOp`] ignores `origin`.
    #[inline(always)]
    pub unsafe fn get_accumulate(
        &self,
        origin: Buffer<'_>,
        result: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<()> {
        let to = self.admit(target)?;
        let (result, room) = Operand::of(result)?;
        to.check_fit(to.len, room)?;
        let (layout, (origin, len)) = if op == Op::NoOp {
            (target.layout, (Operand::UNUSED, to.len))
        } else {
            (origin.layout, Operand::of(origin)?)
        };
        if len != to.len {
            return Err(Error::SizeMismatch { target: to.rank, from: len, to: to.len });
        }
        if len == 0 {
            return Ok(());
        }
        let action = Action::GetAccumulate(reduction(op, layout, target)?);
        // SAFETY: origin and result are as long as the target's data, which is whole elements.
        unsafe { self.perform(to, Operation { action, origin, result, len }, None) }
    }

    /// `MPI_Compare_and_swap`, on a target of one element.
    #[inline(always)]
    pub unsafe fn compare_and_swap(
        &self,
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
        target: Target<'_>,
    ) -> Result<()> {
        let to = self.admit(target)?;
        let (element, len) = (target.layout.element(), to.len);
        let Some(element) = element
            .filter(|one| one.is_comparable() && one.size() == len && to.place.shape.is_none())
        else {
            return Err(Error::NotComparable { target: to.rank, element });
        };
        let mut pair = [0; 2 * Element::MAX_SIZE];
        let operand = Operand::Run(pair.as_mut_ptr());
        // SAFETY: all three pointers are to one element, and `pair` holds two. Every path has read its
        // operand by the time it returns.
        unsafe {
            operand.copy_from(Operand::Run(origin.cast_mut()), len);
            operand.skip(len).copy_from(Operand::Run(compare.cast_mut()), len);
            let (action, result) = (Action::CompareSwap(element), Operand::Run(result));
            self.perform(to, Operation { action, origin: operand, result, len }, None)
        }
    }

    /// A put, or with `op` an accumulate, followed by a notification if a counter is named.
    #[inline(always)]
    pub(super) unsafe fn write(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        op: Option<Op>,
        notify: Option<u8>,
    ) -> Result<()> {
        let to = self.admit(target)?;
        let (data, len) = Operand::of(origin)?;
        to.check_fit(len, to.len)?;
        if len == 0 {
            return notify.map_or(Ok(()), |counter| self.notify(to.rank, counter));
        }
        let action = match op {
            None => Action::Put,
            Some(op) => Action::Accumulate(reduction(op, origin.layout, target)?),
        };
        // SAFETY: the target has room for the origin's data, which is whole elements.
        unsafe {
            self.perform(
                to,
                Operation { action, origin: data, result: Operand::UNUSED, len },
                notify,
            )
        }
    }

    #[inline(always)]
    fn admit<'a>(&'a self, target: Target<'a>) -> Result<Admitted<'a>> {
        let Target { rank, displacement, count, layout } = target;
        let peer = self.peer(rank)?;
        self.epochs.admit(rank, peer)?;
        let footprint = operation::footprint(layout, count)?;
        let offset = displacement as i128 * i128::from(peer.disp_unit);
        let (start, end) = (offset + footprint.low as i128, offset + footprint.high as i128);
        let is_inside = displacement >= 0 && start >= 0 && end <= i128::from(peer.size);
        // The owner of a dynamic window does the checking.
        if !is_inside && self.flavor != Flavor::Dynamic && footprint.len > 0 {
            return Err(out_of_range(rank, peer, displacement, footprint.low, footprint.high));
        }
        let place = if footprint.contiguous {
            Place { offset: start as u64, shape: None }
        } else {
            Place { offset: offset as u64, shape: Some((layout, count)) }
        };
        Ok(Admitted { rank, peer, place, len: footprint.len })
    }

    /// Plans a non-empty operation and starts it.
    #[inline(always)]
    unsafe fn perform(
        &self,
        to: Admitted<'_>,
        operation: Operation<'_>,
        notify: Option<u8>,
    ) -> Result<()> {
        let Admitted { rank, peer, place, .. } = to;
        let Operation { action, origin, result, len } = operation;
        let mapping =
            peer.near.and_then(|Near { control, memory }| Some((control, memory?.as_ptr())));
        let contiguous =
            place.shape.is_none() && origin.run(len).is_some() && result.run(len).is_some();
        let means = Means {
            mapped: mapping.is_some(),
            rdma_threshold: if mapping.is_some() {
                usize::MAX
            } else {
                self.wiring.registry(peer).rdma_threshold
            },
            fabric_atomics: self.fabric_atomics,
        };
        let protocol = plan(Demand { action, len, contiguous, notifies: notify.is_some() }, means);
        let (Protocol::Mapped, Some((control, start))) = (protocol, mapping) else {
            // SAFETY: the caller's promise.
            return unsafe {
                self.relay(rank, protocol, &mut Outgoing { operation, place, notify, sent: 0 })
            };
        };
        // SAFETY: `admit` has checked the place against the mapping's size, and the caller the operands.
        unsafe { operation::apply(operation, place.within(start), start, control.ranges()) };
        if action.operand_len(len) > 0 {
            self.unfenced.store(true, Relaxed);
        }
        if let Some(counter) = notify {
            control.signals().raise(Signal::Notify { counter }, self.rank);
        }
        self.roster.mapped.count(len, self.threaded);
        Ok(())
    }
}

#[cold]
fn out_of_range(target: usize, peer: &Peer, displacement: isize, low: isize, high: isize) -> Error {
    if displacement < 0 {
        return Error::NegativeDisplacement { target, displacement };
    }
    let offset = displacement as i128 * i128::from(peer.disp_unit);
    let (start, end) = (offset + low as i128, offset + high as i128);
    Error::OutOfRange { target, displacement, unit: peer.disp_unit, start, end, size: peer.size }
}
