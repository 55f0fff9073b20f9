//! Takes the two locks of an exclusive epoch, without holding either for good while it waits for the other.
//!
//! The intent comes first. If the rank's lock then takes long and a `lock_all` waits, the writer gives the
//! intent up, and starts again once the rank's lock has come and gone. It is more patient each time.

use super::timer::{Clock, Timer};

/// A call's request for one lock in one mode, whether that lock is mapped or not.
pub(crate) trait LockRequest {
    fn ask(&mut self);

    fn is_granted(&mut self, clock: Clock) -> bool;

    /// Gives up the lock, or the wait for it, if there is either.
    fn release(&mut self);

    /// Whether another rank waits for the lock, which this call holds.
    fn is_wanted(&mut self) -> bool;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Step {
    #[default]
    Start,
    AwaitsIntent,
    AwaitsRank,
    /// It has given the intent up.
    StandsAside,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Writer {
    pub(super) step: Step,
    timer: Timer,
    attempts: u32,
}

impl Writer {
    /// Goes on as far as it can without waiting, and returns whether it holds both locks.
    pub(crate) fn poll(
        &mut self,
        intent: &mut impl LockRequest,
        rank: &mut impl LockRequest,
        clock: Clock,
    ) -> bool {
        loop {
            self.step = match self.step {
                Step::Start => {
                    intent.ask();
                    Step::AwaitsIntent
                }
                Step::AwaitsIntent if intent.is_granted(clock) => {
                    rank.ask();
                    self.timer = Timer::default();
                    Step::AwaitsRank
                }
                Step::AwaitsRank if rank.is_granted(clock) => return true,
                Step::AwaitsRank
                    if intent.is_wanted() && self.timer.has_expired(clock, self.attempts) =>
                {
                    intent.release();
                    Step::StandsAside
                }
                Step::StandsAside if rank.is_granted(clock) => {
                    rank.release();
                    self.attempts += 1;
                    Step::Start
                }
                Step::AwaitsIntent | Step::AwaitsRank | Step::StandsAside => return false,
            };
        }
    }
}
