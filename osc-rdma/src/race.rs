//! Chooses between two ways to move bytes, by timing them on the program's own operations.
//!
//! Which is faster depends on the processor, on the caches that two cores share, and on what the other rank is doing.
//! The last two change during a run, so the loser gets a new trial now and then.

use std::time::Duration;

/// The winner runs so many times as long as the loser's next trial is expected to waste, within these bounds.
const PAUSE_PER_WASTE: f32 = 64.0;
const LEAST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The runs of a trial. The first meets cold caches, and so counts only if it is too long for them.
const TRIAL_RUNS: u8 = 2;
const LONG_RUN: Duration = Duration::from_millis(8);

/// The first trial waits for as long as so many runs take, so that it is not compared with a single one.
const FIRST_PAUSE_RUNS: f32 = 1.5;

/// The weight of the latest run in the winner's cost.
const WEIGHT: f32 = 0.125;

/// A way has to be this much faster to take over.
const MARGIN: f32 = 0.9;

/// Between the usual way and the alternative, for operations of about one size.
#[derive(Clone, Copy)]
pub(crate) struct Race {
    alternative_leads: bool,
    /// The seconds for each byte, of the winner and of the loser. Zero before its first counted run.
    costs: [f32; 2],
    is_warm: bool,
    /// How long the winner has run since the last trial, and how many runs of a trial are left.
    pause: Duration,
    trial_runs: u8,
}

impl Race {
    pub(crate) const fn new(alternative_leads: bool) -> Self {
        Self {
            alternative_leads,
            costs: [0.0; 2],
            is_warm: false,
            pause: Duration::ZERO,
            trial_runs: 0,
        }
    }

    /// Whether the next operation should go the alternative way.
    #[inline]
    pub(crate) fn picks_alternative(&self) -> bool {
        self.alternative_leads != (self.trial_runs > 0)
    }

    /// Takes in the time of an operation on `len` bytes that has gone the way picked.
    pub(crate) fn record(&mut self, len: usize, time: Duration) {
        let (cost, [winner, loser]) = (time.as_secs_f32() / len as f32, &mut self.costs);
        if self.trial_runs > 0 {
            self.trial_runs = if time < LONG_RUN { self.trial_runs - 1 } else { 0 };
            if self.trial_runs > 0 {
                return;
            }
            (*loser, self.is_warm, self.pause) = (cost, false, Duration::ZERO);
        } else if std::mem::replace(&mut self.is_warm, true) {
            *winner += (cost - *winner) * if *winner == 0.0 { 1.0 } else { WEIGHT };
            self.pause += time;
        }
        if *loser > 0.0 && *loser < MARGIN * *winner {
            std::mem::swap(winner, loser);
            self.alternative_leads = !self.alternative_leads;
        }
        let waste = (*loser - *winner) * f32::from(TRIAL_RUNS);
        let due = len as f32
            * if *loser > 0.0 { PAUSE_PER_WASTE * waste } else { FIRST_PAUSE_RUNS * *winner };
        if self.pause >= LONGEST_PAUSE
            || self.pause >= LEAST_PAUSE && self.pause.as_secs_f32() >= due
        {
            self.trial_runs = TRIAL_RUNS;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The mean microseconds of many operations, given those of each by its way and number.
    fn mean(race: &mut Race, micros: impl Fn(bool, u64) -> u64) -> f64 {
        const OPERATIONS: u64 = 20_000;
        let run = |number| {
            let time = micros(race.picks_alternative(), number);
            race.record(1 << 16, Duration::from_micros(time));
            time
        };
        (0..OPERATIONS).map(run).sum::<u64>() as f64 / OPERATIONS as f64
    }

    #[test]
    fn it_follows_the_faster_way_when_that_changes() {
        let mut race = Race::new(false);
        for times in [[10, 5], [10, 100], [10, 5], [3, 5]] {
            let best = times[0].min(times[1]) as f64;
            let mean = mean(&mut race, |way, _| times[usize::from(way)]);
            assert!(mean < 1.2 * best, "{times:?}: {mean}");
        }
    }

    #[test]
    fn a_way_that_is_mostly_fast_but_often_stalls_costs_little() {
        let micros = |way: bool, number: u64| {
            if !way {
                10
            } else if number.is_multiple_of(7) {
                100
            } else {
                5
            }
        };
        assert!(mean(&mut Race::new(false), micros) < 12.0);
    }

    #[test]
    fn a_way_whose_first_run_after_the_other_is_slow_still_wins() {
        let last = std::cell::Cell::new(true);
        let micros = |way: bool, _| if last.replace(way) || way { 700 } else { 400 };
        assert!(mean(&mut Race::new(true), micros) < 450.0);
    }

    #[test]
    fn the_first_operations_go_the_way_that_leads() {
        let mut race = Race::new(false);
        for _ in 0..100 {
            assert!(!race.picks_alternative());
            race.record(1 << 16, Duration::from_micros(10));
        }
    }
}
