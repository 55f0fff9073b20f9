//! Many rows of one length at any addresses. Their cache misses overlap, and a lock serves many.

use std::ptr::NonNull;

use super::guarded::{Operands, accumulate_contiguous};
use crate::{
    moves::copy_each,
    prefetch::{Intent, prefetch},
    range_lock::{GRANULE, GRANULE_LOCKS, RangeLocks},
    reduce::Reduction,
};

/// A row is prefetched so many rows before its turn, which is about as many misses as a core can have under way.
const AHEAD: usize = 24;
const LINE: usize = 64;

/// Up to so many rows wait for their lock, which is then taken once for all of them.
const PER_LOCK: usize = 128;

/// Fewer rows than this hardly share a lock, and a longer one hardly notices its own.
const FEWEST_TO_SORT: usize = 2 * GRANULE_LOCKS;
const LONGEST_TO_SORT: usize = GRANULE / PER_LOCK;

/// Where one row is.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    /// In the target's window.
    pub(crate) offset: usize,
    /// In the origin's buffer and in the result's.
    pub(crate) position: usize,
}

/// `count < 2^32` rows of `len` bytes in the window at `start`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<F> {
    pub(crate) start: *mut u8,
    pub(crate) count: usize,
    pub(crate) len: usize,
    /// Gives each by its number.
    pub(crate) row: F,
}

impl<F: Fn(usize) -> Row + Copy> Rows<F> {
    #[inline(always)]
    fn get(self, number: usize) -> (*mut u8, usize) {
        let Row { offset, position } = (self.row)(number);
        (self.start.wrapping_add(offset), position)
    }

    /// The CPU's own prefetcher takes over after two lines.
    #[inline(always)]
    fn prefetch(self, number: usize, intent: Intent) {
        let (target, _) = self.get(number);
        prefetch(target, intent);
        if self.len > LINE / 2 {
            prefetch(target.wrapping_add(LINE.min(self.len - 1)), intent);
        }
    }

    /// As [`Self::get`], for a loop over all.
    #[inline(always)]
    fn next(self, number: usize, intent: Intent) -> (*mut u8, usize) {
        if number + AHEAD < self.count {
            self.prefetch(number + AHEAD, intent);
        }
        self.get(number)
    }

    /// Overwrites them in order.
    ///
    /// # Safety
    /// Here and below, each row must be valid in the window and in the buffers that are used.
    pub(crate) unsafe fn put(self, origin: *const u8) {
        let ends = |number| {
            let (target, position) = self.next(number, Intent::Write);
            (target, origin.wrapping_add(position).cast_mut())
        };
        // SAFETY: the caller's promise.
        unsafe { copy_each(self.count, self.len, ends) }
    }

    pub(crate) unsafe fn get_into(self, result: *mut u8) {
        let ends = |number| {
            let (target, position) = self.next(number, Intent::Read);
            (result.wrapping_add(position), target)
        };
        // SAFETY: the caller's promise.
        unsafe { copy_each(self.count, self.len, ends) }
    }

    /// As [`accumulate_contiguous`] for each. Those at one offset are updated in order. The window starts at
    /// `owner_address` in its owner, and `result` must not overlap `origin`.
    pub(crate) unsafe fn accumulate(
        self,
        (owner_address, locks): (usize, &RangeLocks),
        origin: *const u8,
        result: Option<*mut u8>,
        reduction: Reduction,
    ) {
        let operands = Operands { origin, result };
        let updates = Updates { rows: self, owner_address, locks, operands, reduction };
        // SAFETY: the caller's promise.
        unsafe {
            if self.count < FEWEST_TO_SORT || self.len > LONGEST_TO_SORT {
                for number in 0..self.count {
                    self.next(number, Intent::Write);
                    updates.apply_alone(number);
                }
            } else {
                updates.apply_by_lock();
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Updates<'a, F> {
    rows: Rows<F>,
    owner_address: usize,
    locks: &'a RangeLocks,
    operands: Operands,
    reduction: Reduction,
}

impl<F: Fn(usize) -> Row + Copy> Updates<'_, F> {
    #[inline(always)]
    fn address(self, number: usize) -> usize {
        self.owner_address.wrapping_add((self.rows.row)(number).offset)
    }

    /// Updates one row under locks of its own.
    #[inline(never)]
    unsafe fn apply_alone(self, number: usize) {
        let Self { rows, locks, reduction, .. } = self;
        let ((target, position), address) = (rows.get(number), self.address(number));
        let Operands { origin, result } = self.operands.advanced(position);
        let result = result.and_then(NonNull::new);
        // SAFETY: the promise of `accumulate`'s caller.
        unsafe {
            accumulate_contiguous(target, address, locks, origin, result, rows.len, reduction)
        }
    }

    /// Prefetches each row as it joins those that wait for the same lock.
    #[inline(never)]
    unsafe fn apply_by_lock(self) {
        let (mut waiting, mut lens) = ([[0_u32; PER_LOCK]; GRANULE_LOCKS], [0; GRANULE_LOCKS]);
        // SAFETY: the promise of `accumulate`'s caller.
        unsafe {
            for number in 0..self.rows.count {
                let address = self.address(number);
                if address % GRANULE > GRANULE - self.rows.len {
                    self.apply_alone(number);
                    continue;
                }
                self.rows.prefetch(number, Intent::Write);
                let lock = RangeLocks::index(address);
                let len = lens[lock] % PER_LOCK + 1;
                (waiting[lock][len - 1], lens[lock]) = (number as u32, len);
                if len == PER_LOCK {
                    self.apply_together(&waiting[lock]);
                }
            }
            for (numbers, len) in waiting.iter().zip(lens) {
                self.apply_together(&numbers[..len % PER_LOCK]);
            }
        }
    }

    /// Updates rows that each lie within a granule of the same lock.
    #[inline(never)]
    unsafe fn apply_together(&self, numbers: &[u32]) {
        let Self { rows, locks, operands: Operands { origin, result }, reduction, .. } = *self;
        let Some(&first) = numbers.first() else { return };
        let (kernel, _guard) = (reduction.kernel(), locks.lock(self.address(first as usize)));
        let all = numbers.iter().map(|&number| rows.get(number as usize));
        // SAFETY: the promise of `accumulate`'s caller, and the lock.
        unsafe {
            match result {
                None => all.for_each(|(target, at)| kernel(target, origin.add(at), rows.len)),
                Some(_) => all.for_each(|(target, at)| {
                    self.operands.advanced(at).apply(reduction, target, rows.len)
                }),
            }
        }
    }
}
