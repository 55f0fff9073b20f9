//! What a thread's last calls let it count on, as it can on stock Open MPI.
//!
//! [`Unflushed`] says what the process has under way, and this says when one thread's next call has to wait for
//! it. It is kept for each thread, so that threads with a window each never wait for one another.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::unflushed::Unflushed;
use crate::wire::WindowId;

/// In the place of one window's [`code`].
const NO_WINDOW: u64 = 0;
const SEVERAL_WINDOWS: u64 = u64::MAX;

#[inline]
fn code(window: WindowId) -> u64 {
    u64::from(window.0) + 1
}

/// Only one thread at a time uses it.
#[derive(Default)]
pub(crate) struct RecentCalls {
    synchronisations: AtomicU32,
    /// For the last fetch on each window: its code, and above that the number of synchronisations before it.
    /// Windows that share an entry only wait more often.
    fetches: [AtomicU64; 32],
    /// The address of the last fetch's result.
    last_result: AtomicUsize,
    /// The window on which it has left writes to a neighbour under way.
    nearby_writes: AtomicU64,
    /// Whether what is locally complete may be so by a local flush of its own.
    pub(crate) has_flushed_locally: AtomicBool,
}

impl RecentCalls {
    #[inline]
    pub(crate) fn note_synchronisation(&self) {
        self.synchronisations.store(self.synchronisations.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Notes a fetch, and returns whether the program may use its result at once. That goes for a window's first
    /// since a synchronisation call, message or collective, and for one that reuses the last one's buffer.
    #[inline]
    pub(crate) fn note_fetch(
        &self,
        window: WindowId,
        result: *const u8,
        unflushed: &Unflushed,
    ) -> bool {
        let count = u64::from(self.synchronisations.load(Relaxed)) + unflushed.completions();
        let (last, this) =
            (&self.fetches[window.0 as usize % self.fetches.len()], count << 32 | code(window));
        let is_awaited =
            last.load(Relaxed) != this || self.last_result.load(Relaxed) == result.addr();
        last.store(this, Relaxed);
        self.last_result.store(result.addr(), Relaxed);
        is_awaited
    }

    #[inline]
    pub(crate) fn note_nearby_write(&self, window: WindowId) {
        let is_alone = !self.has_nearby_writes_beside(window);
        self.nearby_writes.store(if is_alone { code(window) } else { SEVERAL_WINDOWS }, Relaxed);
    }

    #[inline]
    pub(crate) fn has_nearby_writes_beside(&self, window: WindowId) -> bool {
        ![NO_WINDOW, code(window)].contains(&self.nearby_writes.load(Relaxed))
    }

    pub(crate) fn forget_nearby_writes(&self) {
        self.nearby_writes.store(NO_WINDOW, Relaxed);
    }
}
