//! The short mapped accumulates or gets of a burst, which wait a little so that their cache misses overlap.
//!
//! Taking a range lock waits for every store before it, so accumulates that are applied at once miss one
//! after the other. Here each is prefetched and put into its lock's bucket, and a bucket takes its lock once.
//! Accumulates on one element share a bucket, and so keep their order. Gets are prefetched, and copied some
//! calls later. Any other call ends the burst.

use std::{
    cell::UnsafeCell,
    collections::VecDeque,
    ptr::NonNull,
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed},
};

use arrayvec::ArrayVec;

use crate::{
    control::Control,
    cpu,
    operation::{Action, Checked, Operand, Operation},
    prefetch::{Intent, prefetch},
    range_lock::{GRANULE, GRANULE_LOCKS, RangeLocks},
    reduce::Reduction,
};

/// The first so many are applied at once, since a flush is likely to follow them.
const AT_ONCE: i32 = 4;

/// The CPU's own prefetcher follows operations that are no further apart.
pub(super) const NEAR: usize = 256;

/// In place of the length, on a window that has no bursts.
const NEVER: i32 = -1;

/// The longest operand: a complex number of doubles.
const SHORT: usize = 16;

/// Each lock of four ranks has a bucket to itself.
const BUCKETS: usize = u64::BITS as usize;
const BUCKET_LEN: usize = 8;

/// So many calls take longer than a miss.
const GETS: usize = 16;

pub(super) struct Burst {
    /// How many have come in a row, each far from the last, up to one more than [`AT_ONCE`].
    len: AtomicI32,
    last_target: AtomicUsize,
    waiting: UnsafeCell<Option<Box<Waiting>>>,
}

// SAFETY: only a window whose calls never overlap touches what waits, and that points to its memory or buffers.
unsafe impl Send for Burst {}
// SAFETY: as for `Send`.
unsafe impl Sync for Burst {}

/// Accumulates or gets, but never both.
struct Waiting {
    /// A bit for each bucket that is not empty.
    used: u64,
    buckets: [ArrayVec<Update, BUCKET_LEN>; BUCKETS],
    gets: VecDeque<Get>,
}

struct Get {
    result: *mut u8,
    target: *const u8,
    len: usize,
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
        Self {
            len: AtomicI32::new(if is_enabled { 0 } else { NEVER }),
            last_target: 0.into(),
            waiting: None.into(),
        }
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
        use Operand::Run;
        let Operation { action, origin, result, len, .. } = checked.operation;
        let (offset, is_short) =
            (checked.place.offset as usize, len <= SHORT && checked.notify.is_none());
        // SAFETY: the caller's promise, and a checked buffer is valid until the burst has ended.
        unsafe {
            match (action, origin, result, checked.place.within(start)) {
                (Action::Accumulate(reduction), Run(origin), _, Run(target)) if is_short => {
                    self.count(target)
                        && self.add_update(
                            (control, place),
                            (target, offset),
                            origin,
                            len,
                            reduction,
                        )
                }
                (Action::Get, _, Run(result), Run(target)) if is_short => {
                    self.count(target) && self.add_get(result, target, len)
                }
                _ => {
                    self.end();
                    false
                }
            }
        }
    }

    /// Counts a short operation, and returns whether it should wait.
    #[inline(always)]
    fn count(&self, target: *const u8) -> bool {
        let len = self.len.load(Relaxed);
        if !(0..=AT_ONCE).contains(&len) {
            return len != NEVER;
        }
        let is_far = self.last_target.load(Relaxed).abs_diff(target.addr()) > NEAR;
        self.last_target.store(target.addr(), Relaxed);
        if is_far {
            self.len.store(len + 1, Relaxed);
        }
        is_far && len == AT_ONCE
    }

    #[inline(never)]
    unsafe fn add_get(&self, result: *mut u8, target: *const u8, len: usize) -> bool {
        // SAFETY: calls do not overlap.
        let waiting = unsafe { &mut *self.waiting.get() }.get_or_insert_with(Waiting::new);
        if waiting.used != 0 {
            self.end();
            return false;
        }
        prefetch(target, Intent::Read);
        if waiting.gets.len() == GETS {
            // SAFETY: the promise to `take`.
            waiting.gets.pop_front().inspect(|get| unsafe { get.copy() });
        }
        waiting.gets.push_back(Get { result, target, len });
        true
    }

    #[inline(never)]
    unsafe fn add_update(
        &self,
        (control, place): (Control, u32),
        (target, offset): (*mut u8, usize),
        origin: *const u8,
        len: usize,
        reduction: Reduction,
    ) -> bool {
        // SAFETY: calls do not overlap.
        let waiting = unsafe { &mut *self.waiting.get() }.get_or_insert_with(Waiting::new);
        if offset % GRANULE + len > GRANULE || !waiting.gets.is_empty() {
            self.end();
            return false;
        }
        prefetch(target, Intent::Write);
        let lock = RangeLocks::index(offset);
        let index = (place as usize * GRANULE_LOCKS + lock) % BUCKETS;
        let (bucket, locks) = (&mut waiting.buckets[index], control.ranges().into());
        let offset = (lock * GRANULE) as u32;
        waiting.used |= 1 << index;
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

    /// Whether some operations wait.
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
        let Some(waiting) = (unsafe { &mut *self.waiting.get() }) else { return };
        let used = std::mem::take(&mut waiting.used);
        let indices = || {
            let rests = std::iter::successors(Some(used), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
        };
        // SAFETY: the promise to `take`.
        unsafe {
            waiting.gets.drain(..).for_each(|get| get.copy());
            indices().for_each(|index| prefetch_locks(&waiting.buckets[index]));
            indices().for_each(|index| apply(&mut waiting.buckets[index]));
        }
    }
}

impl Waiting {
    #[cold]
    fn new() -> Box<Self> {
        let buckets = [const { ArrayVec::new_const() }; BUCKETS];
        Box::new(Self { used: 0, buckets, gets: VecDeque::with_capacity(GETS) })
    }
}

impl Get {
    /// # Safety
    /// Its target must be mapped, and its result writable.
    #[inline(always)]
    unsafe fn copy(&self) {
        // SAFETY: the caller's promise.
        unsafe { cpu::copy_contiguous(self.result, self.target, self.len) }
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
