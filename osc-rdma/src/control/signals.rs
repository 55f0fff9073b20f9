//! The signals that end active-target epochs and announce notified data.
//!
//! Raising one releases all that the raiser did before, and reading it acquires that. The owner only
//! reads, so a signal costs one cache-line transfer, and back-to-back epochs need no reset.

use crate::sync::{
    AtomicU32, AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};

/// How many notification counters a rank has in a new window, and how many it may ask for.
pub const DEFAULT_COUNTERS: usize = 64;
/// See [`DEFAULT_COUNTERS`].
pub const MAX_COUNTERS: usize = 128;

/// The most signals that a rank waits for in a barrier.
pub(crate) const BARRIER_ROUNDS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// The sender has reached this round of its `barrier`-th barrier. Each round has one sender.
    Arrive {
        round: u8,
        barrier: u32,
    },
    /// The sender has opened an exposure epoch. It opens no second one before the owner completes.
    Post,
    /// The sender has ended an access epoch.
    Complete,
    Notify {
        counter: u8,
    },
}

#[repr(C, align(64))]
struct Line<T>(T);

#[repr(C)]
pub(super) struct Counters {
    arrivals: Line<[AtomicU32; BARRIER_ROUNDS]>,
    completions: Line<AtomicU64>,
    notifications: Line<[AtomicU64; MAX_COUNTERS]>,
    /// How many of those exist. Barriers surround any change.
    in_use: Line<AtomicU32>,
}

/// The signals that one rank has been sent.
pub(crate) struct Signals<'a> {
    pub(super) counters: &'a Counters,
    pub(super) posts: &'a [AtomicU64],
}

impl Signals<'_> {
    #[inline]
    pub(crate) fn raise(&self, signal: Signal, sender: usize) {
        match signal {
            Signal::Arrive { round, barrier } => {
                self.counters.arrivals.0[usize::from(round)].store(barrier, Release)
            }
            Signal::Post => {
                self.posts[sender / 64].fetch_xor(1 << (sender % 64), Release);
            }
            Signal::Complete => {
                self.counters.completions.0.fetch_add(1, Release);
            }
            Signal::Notify { counter } => {
                self.counters.notifications.0[usize::from(counter)].fetch_add(1, Release);
            }
        }
    }

    /// Whether the sender of this round has reached this barrier. It may be in the next one already.
    #[inline]
    pub(crate) fn has_arrived(&self, round: u8, barrier: u32) -> bool {
        self.counters.arrivals.0[usize::from(round)]
            .load(Acquire)
            .wrapping_sub(barrier)
            .cast_signed()
            >= 0
    }

    /// Whether `sender` has posted an odd number of times.
    #[inline]
    pub(crate) fn post_parity(&self, sender: usize) -> bool {
        self.posts[sender / 64].load(Acquire) >> (sender % 64) & 1 == 1
    }

    #[inline]
    pub(crate) fn completions(&self) -> u64 {
        self.counters.completions.0.load(Acquire)
    }

    #[inline]
    pub(crate) fn notifications(&self, counter: u8) -> u64 {
        self.counters.notifications.0[usize::from(counter)].load(Acquire)
    }

    pub(crate) fn replace_notifications(&self, counter: u8, value: u64) -> u64 {
        self.counters.notifications.0[usize::from(counter)].swap(value, AcqRel)
    }

    #[inline]
    pub(crate) fn counters_in_use(&self) -> usize {
        self.counters.in_use.0.load(Relaxed) as usize
    }

    /// Makes `number` counters of zero.
    pub(crate) fn renew_notifications(&self, number: usize) {
        self.counters.notifications.0[..number].iter().for_each(|count| count.store(0, Relaxed));
        self.counters.in_use.0.store(number as u32, Relaxed);
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::array::from_fn;

    use loom::{cell::UnsafeCell, sync::Arc, thread};

    use super::*;

    #[test]
    fn no_signal_shows_before_its_data() {
        let cases: [(Signal, fn(&Signals<'_>) -> bool); 4] = [
            (Signal::Arrive { round: 1, barrier: 1 }, |signals| signals.has_arrived(1, 1)),
            (Signal::Post, |signals| signals.post_parity(5)),
            (Signal::Complete, |signals| signals.completions() == 1),
            (Signal::Notify { counter: 9 }, |signals| signals.notifications(9) == 1),
        ];
        for (signal, shows) in cases {
            loom::model(move || {
                let counters = Counters {
                    arrivals: Line(from_fn(|_| AtomicU32::new(0))),
                    completions: Line(AtomicU64::new(0)),
                    notifications: Line(from_fn(|_| AtomicU64::new(0))),
                    in_use: Line(AtomicU32::new(0)),
                };
                let shared = Arc::new((counters, [AtomicU64::new(0)], UnsafeCell::new(0)));
                let theirs = shared.clone();
                let sender = thread::spawn(move || {
                    theirs.2.with_mut(|_| ());
                    Signals { counters: &theirs.0, posts: &theirs.1 }.raise(signal, 5);
                });
                while !shows(&Signals { counters: &shared.0, posts: &shared.1 }) {
                    thread::yield_now();
                }
                // Loom reports this read unless the signal ordered it after the write.
                shared.2.with(|_| ());
                sender.join().unwrap();
            });
        }
    }
}
