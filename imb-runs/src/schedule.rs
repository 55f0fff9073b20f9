//! Whose turn it is.
//!
//! A hypervisor moves virtual CPUs about: for seconds at a time two of them share a cache, and then they do
//! not, which triples the time of a small message. So each turn is told with the distance between the cores,
//! and an entrant that has run only while they were far apart gets another turn.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

/// Cores count as far apart at this multiple of the least distance seen.
const FAR: f64 = 1.5;

/// No extra turn starts later than this.
const CLOSING_TIME: Duration = Duration::from_secs(10 * 60);

/// Interleaved rounds, and then up to a round of extra turns.
pub struct Schedule {
    pub start: Instant,
    pub planned: usize,
    pub taken: usize,
    /// The least distance at which each entrant has run.
    nearest: Vec<f64>,
}

impl Schedule {
    pub fn new(entrants: usize, rounds: usize) -> Self {
        Self {
            start: Instant::now(),
            planned: entrants * rounds,
            taken: 0,
            nearest: vec![f64::MAX; entrants],
        }
    }

    /// The entrant whose turn it is, if anybody's.
    pub fn next(&self) -> Option<usize> {
        let entrants = self.nearest.len();
        if self.taken < self.planned {
            return Some(self.taken % entrants);
        }
        let is_open = self.planned > entrants
            && self.taken < self.planned + entrants
            && self.start.elapsed() < CLOSING_TIME;
        let (least, _) = self.distances();
        self.nearest.iter().position(|&distance| is_open && distance > FAR * least)
    }

    /// Ends the turn of `entrant`, during which the cores were at most `distance` apart.
    pub fn finish(&mut self, entrant: usize, distance: f64) {
        self.nearest[entrant] = self.nearest[entrant].min(distance);
        self.taken += 1;
    }

    /// The range, over the entrants, of the least distance at which each has run.
    pub fn distances(&self) -> (f64, f64) {
        self.nearest
            .iter()
            .fold((f64::MAX, 0.0), |(least, most), &one| (least.min(one), most.max(one)))
    }
}

/// The nanoseconds that a cache line takes between `cores` and back, just now.
pub fn distance(cores: [usize; 2]) -> Result<f64> {
    const TRIPS: u64 = 200;
    const BATCHES: u64 = 25;
    let ball = AtomicU64::new(0);
    let play = |side: u64| -> Result<Duration> {
        let mut core = CpuSet::new();
        let pinned = core
            .set(cores[side as usize])
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &core));
        let batch = |batch| {
            let start = Instant::now();
            for trip in batch * TRIPS..(batch + 1) * TRIPS {
                while ball.load(Ordering::Acquire) != 2 * trip + side {}
                ball.store(2 * trip + side + 1, Ordering::Release);
            }
            start.elapsed()
        };
        let mut times: Vec<_> = (0..BATCHES).map(batch).collect();
        times.sort();
        // Only now, or the other side would wait for ever.
        pinned?;
        Ok(times[times.len() / 2])
    };
    let [first, second] = thread::scope(|scope| {
        [0, 1]
            .map(|side| scope.spawn(move || play(side)))
            .map(|side| side.join().expect("it does not panic"))
    });
    Ok(first?.max(second?).as_nanos() as f64 / TRIPS as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(distances: impl Fn(usize) -> f64) -> Vec<usize> {
        let (mut schedule, mut turns) = (Schedule::new(2, 2), Vec::new());
        while let Some(entrant) = schedule.next() {
            schedule.finish(entrant, distances(turns.len()));
            turns.push(entrant);
        }
        turns
    }

    #[test]
    fn an_unlucky_entrant_gets_extra_turns_but_not_for_ever() {
        assert_eq!(turns(|_| 100.0), [0, 1, 0, 1]);
        assert_eq!(turns(|turn| if turn % 2 == 0 { 100.0 } else { 400.0 }), [0, 1, 0, 1, 1]);
        assert_eq!(turns(|turn| if turn == 0 { 100.0 } else { 400.0 }), [0, 1, 0, 1, 1, 1]);
    }
}
