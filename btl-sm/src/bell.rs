//! A word in shared memory on which one thread sleeps, and which any process may ring.
//!
//! A ring is remembered until a sleep has ended on it, so none is lost between the sleeper's last look
//! at its work and its sleep. What the ringer did before is visible once that sleep has ended. Only a
//! ring that finds the thread asleep makes a system call.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};

use crate::sync::{AtomicU32, futex_wait, futex_wake};

const QUIET: u32 = 0;
const ASLEEP: u32 = 1;
const RUNG: u32 = 2;

#[repr(C, align(128))]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    pub fn new() -> Self {
        Self(AtomicU32::new(QUIET))
    }

    /// Ends the current sleep, or else the next one.
    pub fn ring(&self) {
        if self.0.swap(RUNG, Release) == ASLEEP {
            futex_wake(&self.0);
        }
    }

    /// Sleeps until a ring or `timeout`. It may return early.
    pub fn sleep(&self, timeout: Duration) {
        if self.0.compare_exchange(QUIET, ASLEEP, Relaxed, Relaxed).is_ok() {
            futex_wait(&self.0, ASLEEP, timeout);
        }
        self.0.swap(QUIET, Acquire);
    }
}
