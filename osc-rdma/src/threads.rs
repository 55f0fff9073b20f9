//! What each application thread keeps for itself, so that threads' operations write no line in common.

use std::{
    cell::Cell,
    ptr,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use crate::{
    completion::RecentCalls,
    statistics::{MAPPED, PathStatistics, Statistics},
    worker::policy::Policy,
};

/// Only its own thread writes it. Others read the counts.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct ThreadState {
    mapped_operations: AtomicU64,
    mapped_bytes: AtomicU64,
    /// For a profiler: the code of its last operation's protocol.
    last_protocol: AtomicU8,
    polling_calls: AtomicU32,
    /// The entry of a directory that its last operation on a dynamic window was in.
    pub(crate) last_region: AtomicUsize,
    pub(crate) recent: RecentCalls,
}

impl ThreadState {
    #[inline]
    pub(crate) fn count_mapped(&self, bytes: usize) {
        self.mapped_operations.store(self.mapped_operations.load(Relaxed) + 1, Relaxed);
        self.mapped_bytes.store(self.mapped_bytes.load(Relaxed) + bytes as u64, Relaxed);
    }

    #[inline]
    pub(crate) fn note_protocol(&self, code: u8) {
        self.last_protocol.store(code, Relaxed);
    }

    #[inline]
    pub(crate) fn last_protocol(&self) -> u8 {
        self.last_protocol.load(Relaxed)
    }

    /// Counts a flush, unless that is one which should drive progress.
    #[inline(always)]
    pub(crate) fn count_flush_unless_due(&self) -> bool {
        let calls = self.polling_calls.load(Relaxed).wrapping_add(1);
        let is_counted = !calls.is_multiple_of(Policy::CALLS_PER_BREAK);
        if is_counted {
            self.polling_calls.store(calls, Relaxed);
            self.recent.note_synchronisation();
        }
        is_counted
    }

    /// Counts a call with which the program may be polling, and returns whether it should drive progress.
    #[inline]
    pub(crate) fn is_due_for_break(&self) -> bool {
        let calls = self.polling_calls.load(Relaxed).wrapping_add(1);
        self.polling_calls.store(calls, Relaxed);
        calls.is_multiple_of(Policy::CALLS_PER_BREAK)
    }
}

thread_local! {
    /// The id of the [`Threads`] that this thread last used, and its state there. It has no destructor,
    /// since a program may call MPI from `atexit` or from a destructor of its own.
    static LAST_USED: Cell<(u64, *const ThreadState)> = const { Cell::new((0, ptr::null())) };
}

/// The states of the threads that have used one engine.
pub(crate) struct Threads {
    id: u64,
    /// For windows whose calls take turns, whichever threads make them.
    pub(crate) serial: Arc<ThreadState>,
    /// By the address of the thread's [`LAST_USED`]. A later thread that gets the address gets the state.
    states: Mutex<FxHashMap<usize, Arc<ThreadState>>>,
}

impl Threads {
    pub(crate) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), serial: Arc::default(), states: Mutex::default() }
    }

    #[inline(never)]
    pub(crate) fn current(&self) -> &ThreadState {
        let state = LAST_USED.with(|last_used| {
            if last_used.get().0 != self.id {
                last_used.set((self.id, self.find(ptr::from_ref(last_used).addr())));
            }
            last_used.get().1
        });
        // SAFETY: no other `Threads` ever has this id, and `states` keeps every state until it is dropped.
        unsafe { &*state }
    }

    #[cold]
    fn find(&self, thread: usize) -> *const ThreadState {
        Arc::as_ptr(
            self.states.lock().unwrap_or_else(PoisonError::into_inner).entry(thread).or_default(),
        )
    }

    pub(crate) fn add_to(&self, statistics: &mut Statistics) {
        let states = self.states.lock().unwrap_or_else(PoisonError::into_inner);
        for state in states.values().chain([&self.serial]) {
            let (operations, bytes) =
                (state.mapped_operations.load(Relaxed), state.mapped_bytes.load(Relaxed));
            statistics.add(PathStatistics { name: MAPPED, operations, bytes });
        }
    }
}
