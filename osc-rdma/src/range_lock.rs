//! The locks that make accumulates atomic per element, across the processes of a host.
//!
//! The addresses of the memory's owner are cut into granules of [`GRANULE`] bytes, and granule `g` is guarded
//! by its lock `g % 32`, whichever window exposes it. An element belongs to the granule of its first byte,
//! even if it ends in the next. Whoever updates or fetches an element holds its lock. Nobody holds two
//! granules' locks at a time, so there is no order to get wrong.
//!
//! Small updates of different data should not fight over one lock. So a granule's lock has three states:
//!
//! | State | Meaning | Left by |
//! |---|---|---|
//! | `FREE` | Nobody is in the granule | Anybody, to `HELD`; a small update that had to wait, to `SPLIT` |
//! | `HELD` | One thread has the whole granule | That thread, to `FREE` |
//! | `SPLIT` | An update within one cache line takes that line's lock, and only reads this one | A larger update, to `HELD`; it then waits for the line locks |

use crate::sync::{
    AtomicU32,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    order_sequentially, spin_loop, yield_now,
};

/// The bytes that share a lock.
pub const GRANULE: usize = 32 << 10;
pub(crate) const GRANULE_LOCKS: usize = if cfg!(loom) { 1 } else { 32 };

const LINE: usize = 64;
const LINE_LOCKS: usize = if cfg!(loom) { 2 } else { 64 };

const FREE: u32 = 0;
const HELD: u32 = 1;
const SPLIT: u32 = 2;

/// Longer than a granule takes to reduce: a holder that outlasts it has probably lost its core.
const SPINS_BEFORE_YIELD: u32 = 256;

/// One process's range locks. All-zero bytes are a valid, unlocked value.
#[derive(Debug)]
#[repr(C)]
pub struct RangeLocks {
    granules: [Lock; GRANULE_LOCKS],
    lines: [Lock; LINE_LOCKS],
}

#[derive(Debug, Default)]
#[repr(C, align(64))]
struct Lock(AtomicU32);

/// A held lock, released on drop.
#[derive(Debug)]
#[must_use]
pub struct RangeGuard<'a>(&'a Lock);

impl Default for RangeLocks {
    fn default() -> Self {
        Self { granules: Default::default(), lines: std::array::from_fn(|_| Lock::default()) }
    }
}

impl RangeLocks {
    /// Which lock guards the granule of the owner's `address`. Whoever holds it has all of that lock's granules.
    #[inline(always)]
    pub(crate) fn index(address: usize) -> usize {
        address / GRANULE % GRANULE_LOCKS
    }

    /// Locks the elements that start in the same granule as the owner's `address`.
    #[inline]
    pub fn lock(&self, address: usize) -> RangeGuard<'_> {
        self.lock_bytes(address, GRANULE)
    }

    /// Locks at least the elements of that granule that start in the `len` bytes from `address`.
    #[inline(always)]
    pub fn lock_bytes(&self, address: usize, len: usize) -> RangeGuard<'_> {
        let granule = &self.granules[Self::index(address)];
        if granule.change(FREE, HELD) {
            RangeGuard(granule)
        } else if address % LINE + len <= LINE {
            self.lock_line(granule, address / LINE)
        } else {
            self.lock_granule(granule)
        }
    }

    #[cold]
    fn lock_line(&self, granule: &Lock, line: usize) -> RangeGuard<'_> {
        // Fibonacci hashing, so that cells a power of two apart get different locks.
        let hash = (line as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let lock = &self.lines[(hash >> (u64::BITS - LINE_LOCKS.ilog2())) as usize];
        loop {
            spin_until(|| granule.0.load(Relaxed) == SPLIT || granule.change(FREE, SPLIT));
            spin_until(|| lock.change(FREE, HELD));
            let guard = RangeGuard(lock);
            // Either this load sees a larger update's `HELD`, or that update sees this line's lock.
            order_sequentially();
            if granule.0.load(SeqCst) == SPLIT {
                return guard;
            }
        }
    }

    #[cold]
    fn lock_granule<'a>(&self, granule: &'a Lock) -> RangeGuard<'a> {
        let mut was_split = false;
        spin_until(|| {
            was_split = granule.change(SPLIT, HELD);
            was_split || granule.change(FREE, HELD)
        });
        if was_split {
            order_sequentially();
            self.lines.iter().for_each(|line| spin_until(|| line.0.load(SeqCst) == FREE));
        }
        RangeGuard(granule)
    }
}

impl Lock {
    /// It looks first, since even a failed exchange takes the cache line from the other cores.
    #[inline]
    fn change(&self, from: u32, to: u32) -> bool {
        self.0.load(Relaxed) == from && self.0.compare_exchange(from, to, SeqCst, Acquire).is_ok()
    }
}

fn spin_until(mut is_done: impl FnMut() -> bool) {
    let mut spins = 0;
    while !is_done() {
        if spins < SPINS_BEFORE_YIELD {
            spins += 1;
            spin_loop();
        } else {
            yield_now();
        }
    }
}

impl Drop for RangeGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.store(FREE, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn in_a_split_granule_small_updates_of_different_lines_go_on_side_by_side() {
        let locks = RangeLocks::default();
        locks.granules[0].0.store(SPLIT, Relaxed);
        let held = [0, 64, 128, 4096].map(|offset| locks.lock_bytes(offset, 8));
        assert_eq!(locks.granules[0].0.load(Relaxed), SPLIT);
        drop(held);
        drop(locks.lock_bytes(60, 8));
        assert_eq!(locks.granules[0].0.load(Relaxed), FREE);
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::{cell::UnsafeCell, sync::Arc, thread};

    use super::*;

    #[test]
    fn updates_of_an_element_exclude_and_see_each_other() {
        for (state, lens) in
            [(FREE, [8, 8]), (FREE, [8, 99]), (SPLIT, [8, 8]), (SPLIT, [8, 99]), (SPLIT, [99, 99])]
        {
            let mut model = loom::model::Builder::new();
            model.preemption_bound = Some(3);
            model.check(move || {
                let shared = Arc::new((RangeLocks::default(), UnsafeCell::new(0)));
                shared.0.granules[0].0.store(state, Relaxed);
                let add = |(locks, sum): &(RangeLocks, UnsafeCell<u32>), len| {
                    let _guard = locks.lock_bytes(GRANULE, len);
                    // SAFETY: the lock is held; loom fails the test if that is not enough.
                    sum.with_mut(|sum| unsafe {
                        *sum += 1;
                        *sum
                    })
                };
                let theirs = shared.clone();
                let other = thread::spawn(move || add(&theirs, lens[0]));
                assert_eq!(add(&shared, lens[1]) + other.join().unwrap(), 1 + 2);
            });
        }
    }
}
