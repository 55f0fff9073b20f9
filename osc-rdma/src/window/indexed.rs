//! Indexed calls: one call gets, puts or updates many rows, anywhere in the window.

use std::{ops::Range, sync::PoisonError};

use super::{
    Route, Window,
    distribution::{Distribution, Sorter},
    footprint, out_of_range,
};
use crate::{
    error::{Error, Result},
    layout::Layout,
    memory::OnDevice,
    operation::{Action, CheckedRows},
    reduce::{Op, Reduction},
    span::Span,
};

/// What an indexed call does to each row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum RowOperation {
    Put,
    Get,
    Accumulate(Op),
    FetchAndOp(Op),
}

/// Which rows a call is for. Each array has one entry for each row.
#[derive(Clone, Copy)]
pub enum Indices {
    /// Their numbers among the rows of all ranks' windows, in the order of the ranks.
    Global {
        /// Signed integers.
        indices: *const u8,
        /// Whether they have 32 bits, and not 64.
        are_narrow: bool,
        /// Whether a negative one counts from the end, as in NumPy.
        may_count_back: bool,
    },
    /// Their ranks, and their displacements in those ranks' units.
    #[allow(missing_docs)]
    Displaced { ranks: *const i32, displacements: *const i64 },
}

/// An operation on `count` rows. A row may occur many times, and its uses then take effect in order. Rows that
/// are written must not overlap in part.
#[derive(Clone, Copy)]
pub struct IndexedCall<'a> {
    /// What it does.
    pub operation: RowOperation,
    /// The array of the rows to write, if it writes.
    pub origin: *const u8,
    /// The array for the rows that it fetches.
    pub result: *mut u8,
    /// The number of rows.
    pub count: usize,
    /// Which they are.
    pub indices: Indices,
    /// A row has so many instances of `layout`, in the window and in both arrays.
    pub width: usize,
    /// See `width`.
    pub layout: &'a Layout,
    /// Which arrays of rows are in device memory, and whether those of indices are, if that is known.
    pub on_device: Option<(OnDevice, [bool; 2])>,
}

/// Is told each target of an indexed call, with a number of rows and their route. A long call names one repeatedly.
pub type RowObserver<'a> = dyn FnMut(usize, usize, Route) + 'a;

/// What a window keeps from one indexed call for the next.
#[derive(Default)]
pub(super) struct Scratch {
    distribution: Distribution,
    sorter: Sorter,
}

impl Window {
    /// Starts an indexed call, whose indices are free when it returns. If one is wrong, it starts nothing.
    ///
    /// # Safety
    /// The arrays must have `count` entries, and those of rows are buffers as for [`issue`](Self::issue).
    pub unsafe fn issue_indexed(
        &self,
        call: IndexedCall<'_>,
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        let Some(checked) = self.check_rows(&call)? else { return Ok(()) };
        // Threads that overlap each have their own.
        let kept = || self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let mut scratch = kept().take().unwrap_or_default();
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.read_indices(&call, &checked, &mut scratch, observe) };
        *kept() = Some(scratch);
        outcome
    }

    /// The check of all but the indices. It gives nothing for a call without data.
    pub fn check_rows<'a>(&self, call: &IndexedCall<'a>) -> Result<Option<CheckedRows<'a>>> {
        let IndexedCall { origin, result, count, width, layout, .. } = *call;
        if !self.has_rows() {
            return Err(Error::IndexedDynamic);
        }
        let (footprint, element) = (footprint(layout, width)?, layout.element());
        if count == 0 || footprint.len == 0 {
            return Ok(None);
        }
        let extent = layout.extent().saturating_mul(width as isize);
        if footprint.low < 0 || footprint.high > extent {
            return Err(Error::RowBeyondExtent {
                low: footprint.low,
                high: footprint.high,
                extent,
            });
        }
        // An index takes up to eight bytes.
        let all = isize::try_from(count).ok().and_then(|count| count.checked_mul(extent.max(8)));
        all.ok_or(Error::CountOverflow { count })?;
        let reduction =
            |op| Reduction::new(op, element).ok_or(Error::UndefinedRowOp { op, element });
        let action = match call.operation {
            RowOperation::Put => Action::Put,
            RowOperation::Get => Action::Get,
            RowOperation::Accumulate(op) => Action::Accumulate(reduction(op)?),
            RowOperation::FetchAndOp(op) => Action::GetAccumulate(reduction(op)?),
        };
        let stride = extent as usize;
        let overlap = action.writes()
            && action.fetches()
            && origin.addr().abs_diff(result.addr()) < count * stride;
        let can_join = footprint.contiguous && footprint.low == 0 && !overlap;
        Ok(Some(CheckedRows { action, origin, result, width, layout, footprint, stride, can_join }))
    }

    /// For each rank, the number of its first row if rows are `stride` bytes apart, and last the number of all.
    pub fn first_rows(&self, stride: usize) -> Vec<u64> {
        Distribution::new(&self.origin.table, stride).firsts
    }

    unsafe fn read_indices(
        &self,
        call: &IndexedCall<'_>,
        checked: &CheckedRows<'_>,
        Scratch { distribution, sorter }: &mut Scratch,
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        let mut copies = [None, None];
        let mut on_host = |which: usize, start: *const u8, size: usize| {
            let array = Span::new(start.cast_mut(), call.count * size);
            // SAFETY: the caller's promise.
            copies[which] =
                unsafe { self.origin.download(array, call.on_device.map(|known| known.1[which])) }?;
            Ok::<_, Error>(
                copies[which].as_ref().map_or(start, |words: &Vec<u64>| words.as_ptr().cast()),
            )
        };
        // SAFETY: each array has `count` entries, and `copies` lasts as long as the closures that read them.
        unsafe {
            match call.indices {
                Indices::Global { indices, are_narrow, may_count_back } => {
                    let indices = on_host(0, indices, if are_narrow { 4 } else { 8 })?;
                    if distribution.stride != checked.stride {
                        *distribution = Distribution::new(&self.origin.table, checked.stride);
                    }
                    let (locator, rows) = (distribution.locator(), distribution.rows());
                    let back = if may_count_back { rows } else { 0 };
                    let index = move |position: usize| match are_narrow {
                        true => indices.cast::<i32>().add(position).read_unaligned().into(),
                        false => indices.cast::<i64>().add(position).read_unaligned(),
                    };
                    let number = move |position| match index(position) {
                        index @ ..0 => back.wrapping_add_signed(index),
                        index => index as u64,
                    };
                    let locate = move |position| locator(number(position));
                    let fault =
                        |position| Error::NoSuchRow { position, index: index(position), rows };
                    // Most epochs reach all ranks, and this is then the whole check.
                    let are_right = |mut all: Range<usize>| {
                        self.epochs.admits_all() && all.all(|at| number(at) < rows)
                    };
                    self.start_batches(call, checked, sorter, (locate, fault, are_right), observe)
                }
                Indices::Displaced { ranks, displacements } => {
                    let displacements = on_host(0, displacements.cast(), 8)?.cast::<isize>();
                    let (ranks, high) =
                        (on_host(1, ranks.cast(), 4)?.cast::<i32>(), checked.footprint.high);
                    let entry = move |position: usize| {
                        (
                            ranks.add(position).read_unaligned() as usize,
                            displacements.add(position).read_unaligned(),
                        )
                    };
                    let locate = move |position| {
                        let (rank, displacement) = entry(position);
                        let peer = self.origin.table.get(rank)?;
                        let offset = usize::try_from(displacement)
                            .ok()?
                            .checked_mul(peer.disp_unit as usize)?;
                        (offset.checked_add(high as usize)? as u64 <= peer.size)
                            .then_some((rank, offset))
                    };
                    let fault = |position| {
                        let (rank, displacement) = entry(position);
                        let outside = |peer| {
                            out_of_range(rank, peer, displacement, checked.footprint.low, high)
                        };
                        let cause =
                            self.origin.peer(rank).map_or_else(|error| error, outside).into();
                        Error::AtPosition { position, cause }
                    };
                    self.start_batches(call, checked, sorter, (locate, fault, |_| false), observe)
                }
            }
        }
    }

    /// Checks all rows, and starts them a batch at a time. `locate` gives the rank and the offset of the row at a
    /// position, or else `fault` says why not. `are_right` may vouch for some positions.
    #[inline(always)]
    unsafe fn start_batches(
        &self,
        call: &IndexedCall<'_>,
        checked: &CheckedRows<'_>,
        sorter: &mut Sorter,
        (locate, fault, are_right): (
            impl Fn(usize) -> Option<(usize, usize)> + Copy,
            impl Fn(usize) -> Error,
            impl Fn(Range<usize>) -> bool,
        ),
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        let (origin, count) = (&self.origin, call.count);
        let (own, ranks) = self.rank_and_size();
        let batch = Sorter::batch_len(ranks);
        let admitted = |position| locate(position).filter(|&(rank, _)| self.epochs.admit(rank));
        let refuse = |position| match locate(position) {
            Some((target, _)) => {
                Error::AtPosition { position, cause: Error::NoEpoch { target }.into() }
            }
            None => fault(position),
        };
        // The first batch is checked as it is sorted. An error names the first wrong index in any case.
        if count > batch
            && !are_right(batch..count)
            && !(batch..count).all(|at| admitted(at).is_some())
        {
            (0..count).find(|&at| admitted(at).is_none()).map_or(Ok(()), |at| Err(refuse(at)))?;
        }
        let on_device = origin.locate_rows(checked, call.on_device.map(|known| known.0))?;
        for first in (0..count).step_by(batch) {
            let (positions, stride) = (first..count.min(first + batch), checked.stride);
            match self.epochs.admits_all() {
                true => sorter.sort(positions, ranks, stride, locate),
                false => sorter.sort(positions, ranks, stride, admitted),
            }
            .map_err(refuse)?;
            let observe = |rank, rows, protocol| observe(rank, rows, self.route(rank, protocol));
            // SAFETY: `locate` has found each row in its window, and the caller vouches for the buffers.
            unsafe { origin.start_rows(checked, on_device, sorter.parts_after(own), observe) }?;
        }
        Ok(())
    }
}
