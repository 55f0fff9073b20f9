//! The short mapped accumulates of a burst, which wait a little so that their cache misses overlap.
//!
//! Taking a range lock waits for every store before it, so accumulates that are applied at once miss one
//! after the other. Here each is prefetched and put into its lock's bucket, and a bucket takes its lock once.
//! Accumulates on one element share a bucket, and so keep their order. Any other call ends the burst.

use std::{
    cell::UnsafeCell,
    ptr::NonNull,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use arrayvec::ArrayVec;

use crate::{
    control::Control,
    cpu,
    operation::{Action, Checked, Operand},
    prefetch::{Intent, prefetch},
    range_lock::{GRANULE, GRANULE_LOCKS, RangeLocks},
    reduce::Reduction,
};

/// The first so many are applied at once, since a flush is likely to follow them.
const AT_ONCE: i32 = 4;

/// In place of the length, on a window that has no bursts.
const NEVER: i32 = -1;

/// The longest operand: a complex number of doubles.
const SHORT: usize = 16;

/// Each lock of four ranks has a bucket to itself.
const BUCKETS: usize = u64::BITS as usize;
const BUCKET_LEN: usize = 8;

pub(super) struct Burst {
    /// How many have come in a row, up to one more than [`AT_ONCE`].
    len: AtomicI32,
    buckets: UnsafeCell<Option<Box<Buckets>>>,
}

// SAFETY: only a window whose calls never overlap touches the buckets, and what they point to is the window's.
unsafe impl Send for Burst {}
// SAFETY: as for `Send`.
unsafe impl Sync for Burst {}

struct Buckets {
    /// A bit for each that is not empty.
    used: u64,
    all: [ArrayVec<Update, BUCKET_LEN>; BUCKETS],
}

struct Update {
    target: *mut u8,
    locks: NonNull<RangeLocks>,
    reduction: Reduction,
    operand: [u8; SHORT],
    /// An offset in the window that has the same lock.
    offset: u32,
    len: u32,
}

impl Burst {
    /// # Safety
    /// If it `is_enabled`, calls on it must not overlap.
    pub(super) unsafe fn new(is_enabled: bool) -> Self {
        Self { len: AtomicI32::new(if is_enabled { 0 } else { NEVER }), buckets: None.into() }
    }

    /// Takes an operation on the rank at this `place` of the host, or else leaves nothing for it to overtake.
    ///
    /// # Safety
    /// As for [`apply_at`](super::mapped::apply_at), until the burst has ended.
    #[inline(always)]
    pub(super) unsafe fn take(
        &self,
        start: *mut u8,
        (control, place): (Control, u32),
        checked: &Checked<'_>,
    ) -> bool {
        let (offset, len) = (checked.place.offset as usize, checked.operation.len);
        let (
            Action::Accumulate(reduction),
            Operand::Run(origin),
            Operand::Run(target),
            None,
            ..=SHORT,
        ) = (
            checked.operation.action,
            checked.operation.origin,
            checked.place.within(start),
            checked.notify,
            len,
        )
        else {
            self.end();
            return false;
        };
        match self.len.load(Relaxed) {
            NEVER => false,
            few @ ..AT_ONCE => {
                self.len.store(few + 1, Relaxed);
                false
            }
            // SAFETY: the caller's promise, and a checked origin is readable.
            _ => unsafe { self.add((control, place), (target, offset), origin, len, reduction) },
        }
    }

    #[inline(never)]
    unsafe fn add(
        &self,
        (control, place): (Control, u32),
        (target, offset): (*mut u8, usize),
        origin: *const u8,
        len: usize,
        reduction: Reduction,
    ) -> bool {
        if offset % GRANULE + len > GRANULE {
            self.end();
            return false;
        }
        prefetch(target, Intent::Write);
        self.len.store(AT_ONCE + 1, Relaxed);
        // SAFETY: calls do not overlap.
        let buckets = unsafe { &mut *self.buckets.get() }.get_or_insert_with(Buckets::new);
        let lock = offset / GRANULE % GRANULE_LOCKS;
        let index = (place as usize * GRANULE_LOCKS + lock) % BUCKETS;
        let (bucket, locks) = (&mut buckets.all[index], control.ranges().into());
        let offset = (lock * GRANULE) as u32;
        buckets.used |= 1 << index;
        // SAFETY: the caller's promise, for this one and those before it.
        unsafe {
            if bucket.is_full() {
                apply(bucket);
            }
            bucket.push(Update {
                target,
                locks,
                reduction,
                operand: [0; SHORT],
                offset,
                len: len as u32,
            });
            let last = bucket.len() - 1;
            cpu::copy_contiguous(bucket[last].operand.as_mut_ptr(), origin, len);
            if bucket.is_full() {
                prefetch_locks(bucket);
            }
        }
        true
    }

    /// Whether some accumulates wait.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.len.load(Relaxed) > AT_ONCE
    }

    /// Applies all that wait.
    #[inline(always)]
    pub(super) fn end(&self) {
        if self.len.load(Relaxed) > 0 {
            if self.is_waiting() {
                self.apply_all();
            }
            self.len.store(0, Relaxed);
        }
    }

    #[cold]
    #[inline(never)]
    fn apply_all(&self) {
        // SAFETY: calls do not overlap.
        let Some(buckets) = (unsafe { &mut *self.buckets.get() }) else { return };
        let used = std::mem::take(&mut buckets.used);
        let indices = || {
            let rests = std::iter::successors(Some(used), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
        };
        // SAFETY: the promise to `take`.
        unsafe {
            indices().for_each(|index| prefetch_locks(&buckets.all[index]));
            indices().for_each(|index| apply(&mut buckets.all[index]));
        }
    }
}

impl Buckets {
    #[cold]
    fn new() -> Box<Self> {
        Box::new(Self { used: 0, all: [const { ArrayVec::new_const() }; BUCKETS] })
    }
}

/// # Safety
/// Here and in [`apply`], the targets and their locks must be mapped.
unsafe fn prefetch_locks(bucket: &[Update]) {
    // SAFETY: the caller's promise.
    bucket
        .iter()
        .for_each(|update| unsafe { update.locks.as_ref() }.prefetch(update.offset as usize));
}

unsafe fn apply(bucket: &mut ArrayVec<Update, BUCKET_LEN>) {
    for run in bucket.chunk_by(|update, next| update.locks == next.locks) {
        // SAFETY: the caller's promise. Every element starts in the granule of this lock.
        unsafe {
            let _guard = run[0].locks.as_ref().lock(run[0].offset as usize);
            for Update { target, reduction, operand, len, .. } in run {
                // A page fault of a load maps the pages around it too, and that of a store does not.
                target.read_volatile();
                reduction.kernel()(*target, operand.as_ptr(), *len as usize);
            }
        }
    }
    bucket.clear();
}
