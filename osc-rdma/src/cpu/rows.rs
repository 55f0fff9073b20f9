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

/// One in so many is prefetched already as it is dealt to its lock, which takes that share of the time of a miss.
const EARLY_SHARE: usize = 4;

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

    /// Deals the rows to their locks, and updates all that wait whenever one lock has its fill.
    #[inline(never)]
    unsafe fn apply_by_lock(self) {
        let mut waiting = Waiting { numbers: [[0; PER_LOCK]; _], lens: [0; _] };
        // SAFETY: the promise of `accumulate`'s caller.
        unsafe {
            for number in 0..self.rows.count {
                let address = self.address(number);
                if address % GRANULE > GRANULE - self.rows.len {
                    self.apply_alone(number);
                    continue;
                }
                // The memory would otherwise idle during this loop.
                if number % EARLY_SHARE == 0 {
                    self.rows.prefetch(number, Intent::Write);
                }
                if waiting.push(RangeLocks::index(address), number as u32) == PER_LOCK {
                    self.apply_waiting(&mut waiting);
                }
            }
            self.apply_waiting(&mut waiting);
        }
    }

    /// Takes each lock once. The prefetches run on into the rows of the next, so that misses never pause.
    #[inline(never)]
    unsafe fn apply_waiting(&self, waiting: &mut Waiting) {
        let Self { rows, locks, operands, reduction, .. } = *self;
        let (mut numbers, lens) = waiting.take();
        numbers.iter().take(AHEAD).for_each(|&first| rows.prefetch(first as usize, Intent::Write));
        for len in lens.into_iter().filter(|&len| len > 0) {
            let (kernel, _guard) =
                (reduction.kernel(), locks.lock(self.address(numbers[0] as usize)));
            for (index, &number) in numbers[..len].iter().enumerate() {
                if let Some(&later) = numbers.get(index + AHEAD) {
                    rows.prefetch(later as usize, Intent::Write);
                }
                let (target, at) = rows.get(number as usize);
                // SAFETY: the promise of `accumulate`'s caller, and the lock.
                unsafe {
                    match operands.result {
                        None => kernel(target, operands.origin.add(at), rows.len),
                        Some(_) => operands.advanced(at).apply(reduction, target, rows.len),
                    }
                }
            }
            numbers = &numbers[len..];
        }
    }
}

/// For each lock, the numbers of rows that lie within one of its granules.
struct Waiting {
    numbers: [[u32; PER_LOCK]; GRANULE_LOCKS],
    lens: [usize; GRANULE_LOCKS],
}

impl Waiting {
    /// Returns how many that lock now has.
    #[inline(always)]
    fn push(&mut self, lock: usize, number: u32) -> usize {
        let len = self.lens[lock] % PER_LOCK + 1;
        (self.numbers[lock][len - 1], self.lens[lock]) = (number, len);
        len
    }

    /// Gives all in the order of the locks, with the count of each, and is then empty.
    fn take(&mut self) -> (&[u32], [usize; GRANULE_LOCKS]) {
        let (all, lens) = (self.numbers.as_flattened_mut(), std::mem::take(&mut self.lens));
        let mut end = 0;
        for (first, len) in (0..).step_by(PER_LOCK).zip(lens) {
            all.copy_within(first..first + len, end);
            end += len;
        }
        (&all[..end], lens)
    }
}
