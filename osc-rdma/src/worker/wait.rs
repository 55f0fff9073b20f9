//! The pace of a wait: it spins, drives everything else in the process every few turns, gives the core
//! away once it is no longer short, and speaks up when it has become too long.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Handler, Worker,
    policy::Policy,
    pool::{Assignment, Pool},
};

/// What a wait does after a turn.
pub(crate) enum Turn {
    Spin,
    /// It has become long, so it should see whether its window has failed.
    Check,
    /// It has lasted this long, which is too long. No wait says so twice.
    Stalled(Duration),
}

pub(crate) struct Waiter<'a, H: Handler> {
    pool: &'a Pool<H>,
    worker: &'a Worker<H>,
    drives_runtime: bool,
    turns: u32,
    /// The times of the first and the latest break. A short wait never reads the clock.
    breaks: Option<(Duration, Duration)>,
    has_warned: bool,
}

impl<'a, H: Handler> Waiter<'a, H> {
    #[inline]
    pub(crate) fn new(worker: &'a Assignment<H>) -> Self {
        let mut waiter = Self::without_runtime(&worker.pool, worker);
        waiter.drives_runtime = true;
        waiter
    }

    /// For a wait that the runtime itself may have begun, and that must not enter it again.
    #[inline]
    pub(crate) fn without_runtime(pool: &'a Pool<H>, worker: &'a Worker<H>) -> Self {
        Self { pool, worker, drives_runtime: false, turns: 0, breaks: None, has_warned: false }
    }

    #[inline]
    pub(crate) fn turn(&mut self) -> Turn {
        self.worker.polls.beat();
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(Policy::TURNS_PER_BREAK) {
            self.take_break()
        } else {
            Turn::Spin
        }
    }

    /// Starts the clock anew, so that a long operation that moves is not taken for a stall.
    #[inline]
    pub(crate) fn restart(&mut self) {
        if let Some((first, latest)) = self.breaks.take() {
            self.pool.waited_nanos.fetch_add((latest - first).as_nanos() as u64, Relaxed);
        }
    }

    #[cold]
    fn take_break(&mut self) -> Turn {
        let pool = self.pool;
        pool.progress();
        if self.drives_runtime {
            pool.runtime().progress();
        }
        let now = pool.runtime().now();
        let first = self.breaks.map_or(now, |(first, _)| first);
        self.breaks = Some((first, now));
        let waited = now - first;
        if waited < Policy::YIELD_AFTER {
            return Turn::Spin;
        }
        pool.runtime().yield_now();
        if waited >= pool.config.stall_after && !std::mem::replace(&mut self.has_warned, true) {
            return Turn::Stalled(waited);
        }
        Turn::Check
    }
}

impl<H: Handler> Drop for Waiter<'_, H> {
    #[inline]
    fn drop(&mut self) {
        self.restart();
    }
}
