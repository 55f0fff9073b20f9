//! Put, get and the accumulate calls, in general: their checks, and the choice of path.

use std::{mem::MaybeUninit, sync::atomic::Ordering::Relaxed};

use super::{Flavor, Window};
use crate::{
    Error, Result,
    control::Signal,
    exchange::Outgoing,
    layout::{Buffer, Layout},
    operation::{self, Action, Operand, Operation, Place},
    peer::{Mapping, Peer},
    plan::{Demand, Means, Protocol, plan},
    reduce::{Element, Op, Reduction},
    transfer::copy_contiguous,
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
    pub unsafe fn put(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(origin, target, None, None) }
    }

    /// `MPI_Accumulate`.
    pub unsafe fn accumulate(&self, origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(origin, target, Some(op), None) }
    }

    /// `MPI_Get`.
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
    pub unsafe fn compare_and_swap(
        &self,
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
        target: Target<'_>,
    ) -> Result<()> {
        let to = self.admit(target)?;
        let Some(element) = comparable(target.layout, to.len).filter(|_| to.place.shape.is_none())
        else {
            return Err(Error::NotComparable { target: to.rank, element: target.layout.element() });
        };
        let (action, result) = (Action::CompareSwap(element), Operand::Run(result));
        // SAFETY: all three pointers are to one element.
        unsafe {
            with_pair(origin, compare, to.len, |pair| {
                self.perform(
                    to,
                    Operation { action, origin: Operand::Run(pair), result, len: to.len },
                    None,
                )
            })
        }
    }

    /// A put, or with `op` an accumulate, followed by a notification if a counter is named.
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
        if !self.epochs.admit(peer) {
            return Err(Error::NoEpoch { target: rank });
        }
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
    unsafe fn perform(
        &self,
        to: Admitted<'_>,
        operation: Operation<'_>,
        notify: Option<u8>,
    ) -> Result<()> {
        let outgoing = Outgoing { operation, place: to.place, notify };
        // SAFETY: `admit` has checked the place, and the caller the operands.
        unsafe {
            match (self.plan(to.peer, outgoing), to.peer.mapping()) {
                (Protocol::Mapped, Some(mapping)) => self.in_place(mapping, outgoing),
                (Protocol::Messages, _) if self.send_at_once(to.rank, to.peer, outgoing) => {}
                (protocol, _) => self.relay(to.rank, protocol, outgoing)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn plan(&self, peer: &Peer, outgoing: Outgoing<'_>) -> Protocol {
        let Outgoing { operation: Operation { action, origin, result, len }, place, notify } =
            outgoing;
        let mapped = peer.mapping().is_some();
        let contiguous =
            place.shape.is_none() && origin.run(len).is_some() && result.run(len).is_some();
        let means = Means {
            mapped,
            rdma_threshold: if mapped {
                usize::MAX
            } else {
                self.wiring.registry(peer).rdma_threshold
            },
            fabric_atomics: self.fabric_atomics,
        };
        plan(Demand { action, len, contiguous, notifies: notify.is_some() }, means)
    }

    /// # Safety
    /// The place must lie within the mapping, and the operands be valid for the operation.
    #[inline(always)]
    pub(super) unsafe fn in_place(&self, (control, start): Mapping, outgoing: Outgoing<'_>) {
        let Outgoing { operation, place, notify } = outgoing;
        self.roster.mapped.count(operation.len, self.threaded);
        if operation.action.writes() {
            self.unfenced.store(true, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe {
            operation::apply(
                operation,
                place.within(start.as_ptr()),
                start.as_ptr(),
                control.ranges(),
            )
        };
        if let Some(counter) = notify {
            control.signals().raise(Signal::Notify { counter }, self.rank);
        }
    }
}

/// The element, if `len` bytes of this datatype are exactly one that can be compared.
#[inline(always)]
pub(super) fn comparable(layout: &Layout, len: usize) -> Option<Element> {
    layout.element().filter(|element| element.is_comparable() && element.size() == len)
}

/// Lends `swap` the operand of a compare-and-swap. Every path has read its operand when it returns.
///
/// # Safety
/// `origin` and `compare` must each point to an element of `len` bytes.
#[inline(always)]
pub(super) unsafe fn with_pair<T>(
    origin: *const u8,
    compare: *const u8,
    len: usize,
    swap: impl FnOnce(*mut u8) -> T,
) -> T {
    let mut pair = MaybeUninit::<[u8; 2 * Element::MAX_SIZE]>::uninit();
    let pair = pair.as_mut_ptr().cast::<u8>();
    // SAFETY: the caller's promise, and `pair` holds any two elements.
    unsafe {
        copy_contiguous(pair, origin, len);
        copy_contiguous(pair.add(len), compare, len);
    }
    swap(pair)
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
