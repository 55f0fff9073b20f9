//! The pages that the process gives up, as the MPI library's memory hooks report them.
//!
//! The hook runs inside `munmap` and `free`, on any thread and in a forked child too. So it neither
//! allocates nor waits: it notes the range in a ring, and each reader catches up later. A range that the
//! ring has missed or dropped counts as all of memory.

use std::{
    ffi::c_void,
    ops::Range,
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use crate::MemoryHooks;

/// How many ranges a reader may fall behind.
const RING_LEN: usize = 256;

struct Release {
    number: usize,
    range: Range<usize>,
}

/// The number of ranges so far.
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// The latest of them.
static RING: Mutex<[Option<Release>; RING_LEN]> = Mutex::new([const { None }; RING_LEN]);
static LISTENER: OnceLock<fn(*const c_void, usize)> = OnceLock::new();
/// The number of [`Releases`].
static READERS: Mutex<usize> = Mutex::new(0);

/// One reader of the ranges. The hooks are on while there is any.
pub struct Releases {
    hooks: &'static dyn MemoryHooks,
    next: usize,
}

impl Releases {
    /// Reads from now on. `None` if the hooks cannot start.
    pub fn watch(hooks: &'static dyn MemoryHooks) -> Option<Self> {
        let mut readers = READERS.lock().unwrap_or_else(PoisonError::into_inner);
        (*readers > 0 || hooks.start(note)).then(|| {
            *readers += 1;
            Self { hooks, next: COUNT.load(SeqCst) }
        })
    }

    /// Has the hook itself call `listener` too, for good. A process has only one.
    pub fn forward_to(listener: fn(*const c_void, usize)) {
        LISTENER.get_or_init(|| listener);
    }

    /// Addresses that may have lost their pages, and that have not been returned yet.
    pub fn next_range(&mut self) -> Option<Range<usize>> {
        let count = COUNT.load(SeqCst);
        if self.next == count {
            return None;
        }
        match &RING.lock().unwrap_or_else(PoisonError::into_inner)[self.next % RING_LEN] {
            Some(Release { number, range }) if *number == self.next => {
                self.next += 1;
                Some(range.clone())
            }
            _ => {
                self.next = count;
                Some(0..usize::MAX)
            }
        }
    }
}

impl Drop for Releases {
    fn drop(&mut self) {
        let mut readers = READERS.lock().unwrap_or_else(PoisonError::into_inner);
        *readers -= 1;
        if *readers == 0 {
            self.hooks.stop();
        }
    }
}

fn note(start: *const c_void, len: usize) {
    let number = COUNT.fetch_add(1, SeqCst);
    if let Ok(mut ring) = RING.try_lock() {
        let range = start.addr()..start.addr().saturating_add(len);
        ring[number % RING_LEN] = Some(Release { number, range });
    }
    LISTENER.get().inspect(|listener| listener(start, len));
}

#[cfg(test)]
mod tests {
    use std::{iter, ptr};

    use super::*;

    #[derive(Debug)]
    struct Hooks;

    impl MemoryHooks for Hooks {
        fn start(&self, _: fn(*const c_void, usize)) -> bool {
            true
        }

        fn stop(&self) {}
    }

    #[test]
    fn a_range_that_the_ring_lacks_counts_as_all_of_memory() {
        const ALL: Range<usize> = 0..usize::MAX;
        let mut releases = Releases::watch(&Hooks).unwrap();
        let mut unread = || iter::from_fn(|| releases.next_range()).collect::<Vec<_>>();
        let release = |start| note(ptr::without_provenance(start), 1);

        [10, 20].into_iter().for_each(release);
        assert_eq!(unread(), [10..11, 20..21]);

        (0..=RING_LEN).for_each(release);
        assert_eq!(unread(), [ALL]);

        release(30);
        let held = RING.lock();
        release(40);
        drop(held);
        assert_eq!(unread(), [30..31, ALL]);
    }
}
