//! A word in shared memory on which one thread sleeps, until its own process wakes it or a peer nudges it.
//!
//! Both are remembered, so that none is lost between the sleeper's last look at its work and its sleep.
//! What came before either is visible once the sleeper has taken it off the word. Only one that finds
//! the thread asleep makes a system call.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};

use crate::sync::{AtomicU32, futex_wait, futex_wake};

const QUIET: u32 = 0;
const ASLEEP: u32 = 1;
const WOKEN: u32 = 2;
const NUDGED: u32 = 4;

#[repr(C, align(128))]
pub(crate) struct Doorbell(AtomicU32);

impl Doorbell {
    pub fn new() -> Self {
        Self(AtomicU32::new(QUIET))
    }

    /// Ends the current sleep, or else the next one.
    pub fn wake(&self) {
        self.ring(WOKEN);
    }

    /// Ends the current sleep, or the next one unless the sleeper looks at its work first.
    pub fn nudge(&self) {
        self.ring(NUDGED);
    }

    fn ring(&self, reason: u32) {
        if self.0.fetch_or(reason, Release) == ASLEEP {
            futex_wake(&self.0);
        }
    }

    /// To be called before the last look, which answers every nudge so far.
    pub fn forget_nudges(&self) {
        self.0.fetch_and(!NUDGED, Acquire);
    }

    /// Sleeps until a wake, a nudge or `timeout`. It may return early.
    pub fn sleep(&self, timeout: Duration) {
        if self.0.compare_exchange(QUIET, ASLEEP, Relaxed, Relaxed).is_ok() {
            futex_wait(&self.0, ASLEEP, timeout);
        }
        self.0.swap(QUIET, Acquire);
    }
}
