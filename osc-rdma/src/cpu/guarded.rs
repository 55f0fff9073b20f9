//! Applies a reduction to the blocks of a window, changing locks only where the granule changes.

use std::ptr::NonNull;

use super::Stage;
use crate::{
    layout::{Buffer, Cursor, Strip, Visitor},
    moves::{Spaced, copy_contiguous, copy_spaced},
    range_lock::{GRANULE, RangeGuard, RangeLocks},
    reduce::{Element, Op, Reduction},
};

/// Blocks up to this long are gathered, reduced as one vector and scattered, not reduced one by one.
const SHORT_BLOCK: usize = 32;

/// From this length on, it pays to keep vector stores from straddling cache lines.
const LONG_BLOCK: usize = 2048;

/// As [`Reduction::kernel`], but does the elements before the target's first cache line apart.
unsafe fn apply_aligned(reduction: Reduction, target: *mut u8, origin: *const u8, len: usize) {
    let (head, unit) = (target.addr().wrapping_neg() % 64, reduction.unit());
    let possible = unit.is_power_of_two() && head & (unit - 1) == 0;
    let head = if possible { head } else { 0 };
    // SAFETY: the caller's promise; both parts are whole elements.
    unsafe {
        if head > 0 {
            reduction.kernel()(target, origin, head);
        }
        reduction.kernel()(target.add(head), origin.wrapping_add(head), len - head);
    }
}

/// The packed values to combine into a target, and where its old ones go.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub origin: *const u8,
    pub result: Option<*mut u8>,
}

impl Operands {
    #[inline]
    pub fn advanced(self, len: usize) -> Self {
        let result = self.result.map(|result| result.wrapping_add(len));
        Self { origin: self.origin.wrapping_add(len), result }
    }

    /// # Safety
    /// As for [`Reduction::kernel`], and the result must be writable for `len` bytes.
    #[inline(always)]
    pub unsafe fn apply(self, reduction: Reduction, target: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(result) = self.result {
                copy_contiguous(result, target, len);
            }
            if len < LONG_BLOCK {
                reduction.kernel()(target, self.origin, len);
            } else {
                apply_aligned(reduction, target, self.origin, len);
            }
        }
    }
}

/// As [`accumulate`](super::accumulate()), for packed elements on all sides. `target` is at `owner_address` in its owner.
///
/// # Safety
/// As for [`accumulate`](super::accumulate()).
#[inline(always)]
pub unsafe fn accumulate_contiguous(
    target: *mut u8,
    owner_address: usize,
    locks: &RangeLocks,
    origin: *const u8,
    result: Option<NonNull<u8>>,
    len: usize,
    reduction: Reduction,
) {
    let operands = Operands { origin, result: result.map(NonNull::as_ptr) };
    // SAFETY: the caller's promise; the lock covers every element, or the updater takes each in turn.
    unsafe {
        if len <= GRANULE - owner_address % GRANULE {
            let _guard = locks.lock_bytes(owner_address, len);
            operands.apply(reduction, target, len);
        } else {
            accumulate_across_granules(target, owner_address, locks, operands, len, reduction);
        }
    }
}

#[inline(never)]
unsafe fn accumulate_across_granules(
    target: *mut u8,
    owner_address: usize,
    locks: &RangeLocks,
    operands: Operands,
    len: usize,
    reduction: Reduction,
) {
    let mut updater = Updater::new(target.wrapping_sub(owner_address), locks, reduction);
    // SAFETY: the caller's promise.
    unsafe { updater.update_across_granules(target, operands, len) }
}

/// One accumulate's hold on a window. Its unsafe methods need what
/// [`accumulate`](super::accumulate()) needs, for the bytes that they are given.
pub(super) struct Updater<'a> {
    owner_zero: usize,
    locks: &'a RangeLocks,
    pub reduction: Reduction,
    /// The granule that `guard` is for; before the first, a number that no granule has.
    granule: usize,
    guard: Option<RangeGuard<'a>>,
}

impl<'a> Updater<'a> {
    #[inline]
    pub fn new(owner_zero: *const u8, locks: &'a RangeLocks, reduction: Reduction) -> Self {
        Self { owner_zero: owner_zero.addr(), locks, reduction, granule: usize::MAX, guard: None }
    }

    /// Holds the lock of the element at `address`, and returns the bytes from there to the granule's end.
    #[inline(always)]
    pub fn enter(&mut self, address: *mut u8) -> usize {
        let offset = address.addr().wrapping_sub(self.owner_zero);
        if offset / GRANULE != self.granule {
            self.guard = None;
            self.guard = Some(self.locks.lock(offset));
            self.granule = offset / GRANULE;
        }
        GRANULE - offset % GRANULE
    }

    pub unsafe fn update(&mut self, target: Cursor, operands: Operands, len: usize) {
        let buffer = target.buffer();
        if buffer.layout.keeps_whole(self.reduction.unit()) {
            target.walk(len, &mut WholeElements { updater: self, buffer, operands });
        } else {
            let bytes = [std::ptr::null_mut(); Element::MAX_SIZE];
            target
                .walk(len, &mut SplitElements { updater: self, buffer, operands, bytes, found: 0 });
        }
    }

    #[inline(always)]
    unsafe fn update_block(&mut self, target: *mut u8, operands: Operands, len: usize) {
        // SAFETY: the caller's promise, and the lock.
        unsafe {
            if len <= self.enter(target) {
                operands.apply(self.reduction, target, len);
            } else {
                self.update_across_granules(target, operands, len);
            }
        }
    }

    #[inline(never)]
    pub unsafe fn update_across_granules(
        &mut self,
        target: *mut u8,
        operands: Operands,
        len: usize,
    ) {
        let mut done = 0;
        while done < len {
            let target = target.wrapping_add(done);
            let piece = self.enter(target).next_multiple_of(self.reduction.unit()).min(len - done);
            // SAFETY: the caller's promise; all these elements start in the locked granule.
            unsafe { operands.advanced(done).apply(self.reduction, target, piece) };
            done += piece;
        }
    }

    /// Updates `count` blocks of `len` bytes. The old values are packed.
    pub unsafe fn update_spaced(
        &mut self,
        target: Spaced,
        origin: Spaced,
        result: Option<*mut u8>,
        count: usize,
        len: usize,
    ) {
        let mut done = 0;
        while done < count {
            let (target, origin) = (target.skip(done), origin.skip(done));
            let result = result.map(|result| result.wrapping_add(done * len));
            let room = self.enter(target.start);
            let distance = target.stride.unsigned_abs();
            // SAFETY: the caller's promise; all blocks of a batch lie in the locked granule.
            done += unsafe {
                if len > room || distance < len {
                    self.update_block(target.start, Operands { origin: origin.start, result }, len);
                    1
                } else {
                    let slack = if target.stride > 0 { room - len } else { GRANULE - room };
                    let batch = (slack / distance + 1).min(count - done);
                    self.update_locked(target, origin, result, batch, len);
                    batch
                }
            };
        }
    }

    /// As [`update_spaced`](Self::update_spaced), for disjoint blocks within the locked granule.
    unsafe fn update_locked(
        &self,
        target: Spaced,
        origin: Spaced,
        result: Option<*mut u8>,
        count: usize,
        len: usize,
    ) {
        let reduction = self.reduction;
        // SAFETY: the caller's promise; a batch fits the stages.
        unsafe {
            if let Some(result) = result {
                copy_spaced(Spaced::packed(result, len), target, count, len);
            }
            match reduction.op() {
                Op::NoOp => {}
                Op::Replace => copy_spaced(target, origin, count, len),
                _ if len > SHORT_BLOCK || count < 16 => {
                    (0..count).for_each(|i| reduction.kernel()(target.nth(i), origin.nth(i), len));
                }
                _ => {
                    let (mut values, mut operands) = (Stage::new(), Stage::new());
                    let values = Spaced::packed(values.start(), len);
                    let operands = Spaced::packed(operands.start(), len);
                    for first in (0..count).step_by(Stage::LEN / len) {
                        let batch = (count - first).min(Stage::LEN / len);
                        let (target, mut origin) = (target.skip(first), origin.skip(first));
                        if origin.stride != operands.stride {
                            copy_spaced(operands, origin, batch, len);
                            origin = operands;
                        }
                        copy_spaced(values, target, batch, len);
                        reduction.kernel()(values.start, origin.start, batch * len);
                        copy_spaced(target, values, batch, len);
                    }
                }
            }
        }
    }
}

/// Updates blocks that consist of whole elements.
struct WholeElements<'u, 'a> {
    updater: &'u mut Updater<'a>,
    buffer: Buffer<'u>,
    operands: Operands,
}

impl Visitor for WholeElements<'_, '_> {
    #[inline(always)]
    fn block(&mut self, offset: isize, len: usize, done: usize) {
        let (target, operands) = (self.buffer.address(offset), self.operands.advanced(done));
        // SAFETY: only `Updater::update` makes this visitor, and its caller vouches for the walk.
        unsafe { self.updater.update_block(target, operands, len) }
    }

    fn strip(&mut self, strip: Strip, done: usize) {
        let Operands { origin, result } = self.operands.advanced(done);
        let target = super::copy::spaced(self.buffer, strip);
        let origin = Spaced::packed(origin, strip.len);
        // SAFETY: as in `block`.
        unsafe { self.updater.update_spaced(target, origin, result, strip.count, strip.len) }
    }
}

/// Updates elements that have a gap within them, as `MPI_SHORT_INT` does.
struct SplitElements<'u, 'a> {
    updater: &'u mut Updater<'a>,
    buffer: Buffer<'u>,
    operands: Operands,
    /// Where the first `found` bytes of the current element are.
    bytes: [*mut u8; Element::MAX_SIZE],
    found: usize,
}

impl Visitor for SplitElements<'_, '_> {
    fn block(&mut self, offset: isize, len: usize, done: usize) {
        let (start, reduction) = (self.buffer.address(offset), self.updater.reduction);
        let unit = reduction.unit();
        for index in 0..len {
            self.bytes[self.found] = start.wrapping_add(index);
            self.found += 1;
            if self.found < unit {
                continue;
            }
            self.found = 0;
            self.updater.enter(self.bytes[0]);
            let (bytes, mut value) = (&self.bytes[..unit], [0; Element::MAX_SIZE]);
            let operands = self.operands.advanced(done + index + 1 - unit);
            // SAFETY: as for `WholeElements`; `value` has room for any element.
            unsafe {
                bytes.iter().zip(&mut value).for_each(|(byte, value)| *value = byte.read());
                operands.apply(reduction, value.as_mut_ptr(), unit);
                if reduction.op() != Op::NoOp {
                    bytes.iter().zip(value).for_each(|(byte, value)| byte.write(value));
                }
            }
        }
    }
}
