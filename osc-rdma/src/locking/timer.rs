//! How long a waiting lock call lets things stay as they are.

use std::time::Duration;

/// From a millisecond, that reaches about a minute.
pub(super) const MOST_DOUBLINGS: u32 = 16;

/// The time, and the length of a timer that has not been doubled.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub(crate) now: Duration,
    pub(crate) patience: Duration,
}

/// It starts when it is first asked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timer(Option<Duration>);

impl Timer {
    pub(super) fn has_expired(&mut self, clock: Clock, doublings: u32) -> bool {
        let length = clock.patience * (1 << doublings.min(MOST_DOUBLINGS));
        clock.now >= *self.0.get_or_insert(clock.now) + length
    }

    /// True and false by turns, each turn twice as long as the last. After the longest it starts over.
    pub(crate) fn is_in_odd_turn(&mut self, clock: Clock) -> bool {
        let elapsed = clock.now.saturating_sub(*self.0.get_or_insert(clock.now));
        let ticks = elapsed.as_nanos() / clock.patience.as_nanos() % (1 << MOST_DOUBLINGS);
        (ticks + 1).ilog2() % 2 == 1
    }
}
