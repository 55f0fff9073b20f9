//! A word in shared memory on which the progress thread sleeps, until a peer rings or its own process
//! wakes it.
//!
//! Both are remembered, so neither is lost between the sleeper's last poll and its sleep. What came
//! before either is visible once the sleeper has cleared it from the word. A system call is made only
//! when the thread is really asleep.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};

use crate::sync::{AtomicU32, futex_wait, futex_wake};

const QUIET: u32 = 0;
const ASLEEP: u32 = 1;
const WOKEN: u32 = 2;
const RUNG: u32 = 4;

#[repr(C, align(128))]
pub(crate) struct Doorbell(AtomicU32);

impl Doorbell {
    pub fn new() -> Self {
        Self(AtomicU32::new(QUIET))
    }

    /// Ends the current sleep, or else the next one.
    pub fn wake(&self) {
        self.signal(WOKEN);
    }

    /// Ends the current sleep, or the next one unless the sleeper calls [`arm`](Self::arm) first.
    /// Returns whether it has ended a sleep.
    pub fn ring(&self) -> bool {
        self.signal(RUNG)
    }

    fn signal(&self, reason: u32) -> bool {
        let was_asleep = self.0.fetch_or(reason, Release) == ASLEEP;
        if was_asleep {
            futex_wake(&self.0);
        }
        was_asleep
    }

    /// Forgets that peers have rung. The caller must then check for messages before it sleeps.
    pub fn arm(&self) {
        self.0.fetch_and(!RUNG, Acquire);
    }

    /// Sleeps until it is woken, a peer rings or `timeout` is over. It may return early.
    /// Returns whether a peer has rung.
    pub fn sleep(&self, timeout: Duration) -> bool {
        if self.0.compare_exchange(QUIET, ASLEEP, Relaxed, Relaxed).is_ok() {
            futex_wait(&self.0, ASLEEP, timeout);
        }
        self.0.swap(QUIET, Acquire) & RUNG != 0
    }
}
