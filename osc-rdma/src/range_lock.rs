//! The locks that make accumulates atomic per element, across the processes of a host.
//!
//! A window is cut into granules of [`GRANULE`] bytes, and granule `g` is guarded by lock `g % 16`. An
//! element belongs to the granule of its first byte, even if it ends in the next. Whoever updates or
//! fetches an element holds its lock. Nobody holds two at a time, so there is no order to get wrong, and
//! nobody waits for anything else while holding one.

use crate::sync::{AtomicU32, Ordering, spin_loop, yield_now};

/// The bytes of a window that share a lock.
pub const GRANULE: usize = 32 << 10;

const LOCKS: usize = 16;

/// Longer than a granule takes to reduce: a holder that outlasts it has probably lost its core.
const SPINS_BEFORE_YIELD: u32 = 256;

/// One window's range locks. All-zero bytes are a valid, unlocked value.
#[derive(Debug, Default)]
#[repr(C)]
pub struct RangeLocks([Lock; LOCKS]);

#[derive(Debug, Default)]
#[repr(C, align(64))]
struct Lock(AtomicU32);

/// A held lock, released on drop.
#[derive(Debug)]
#[must_use]
pub struct RangeGuard<'a>(&'a Lock);

impl RangeLocks {
    /// Locks the elements that start in the same granule as the window's byte `offset`.
    #[inline]
    pub fn lock(&self, offset: usize) -> RangeGuard<'_> {
        let lock = &self.0[offset / GRANULE % LOCKS];
        if !lock.try_acquire() {
            lock.acquire_contended();
        }
        RangeGuard(lock)
    }
}

impl Lock {
    #[inline]
    fn try_acquire(&self) -> bool {
        self.0.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn acquire_contended(&self) {
        let mut spins = 0;
        while self.0.load(Ordering::Relaxed) != 0 || !self.try_acquire() {
            if spins < SPINS_BEFORE_YIELD {
                spins += 1;
                spin_loop();
            } else {
                yield_now();
            }
        }
    }
}

impl Drop for RangeGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.store(0, Ordering::Release);
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::{cell::UnsafeCell, sync::Arc, thread};

    use super::*;

    #[test]
    fn updates_within_a_granule_exclude_and_see_each_other() {
        loom::model(|| {
            let shared = Arc::new((RangeLocks::default(), UnsafeCell::new(0)));
            let add = |(locks, sum): &(RangeLocks, UnsafeCell<u32>), offset| {
                let _guard = locks.lock(offset);
                // SAFETY: the lock is held; loom fails the test if that is not enough.
                sum.with_mut(|sum| unsafe {
                    *sum += 1;
                    *sum
                })
            };
            let theirs = shared.clone();
            let other = thread::spawn(move || add(&theirs, GRANULE));
            assert_eq!(add(&shared, 2 * GRANULE - 1) + other.join().unwrap(), 1 + 2);
        });
    }
}
