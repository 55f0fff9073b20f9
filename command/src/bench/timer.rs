//! Times a step in batches that are long enough for the clock not to count.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::world::{ORIGIN, World};

/// A budget is spent in about this many batches.
const BATCHES: u32 = 16;

/// A step that is slower than the budget is still timed this often.
pub const FEWEST_SAMPLES: usize = 3;

/// What timing a step gave.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timing {
    /// The median, over the batches, of the mean time of a step.
    pub microseconds: f64,
    /// How often the step ran, warm-up included.
    pub steps: u64,
}

/// Times `step` on the calling thread.
pub fn here(budget: Duration, mut step: impl FnMut()) -> Timing {
    sample(budget, |steps| batch(steps, &mut step))
}

/// Times `step` on the origin, while the other ranks wait inside MPI. Collective.
pub fn alone(world: &World, budget: Duration, step: impl FnMut()) -> Timing {
    let timing = world.is_origin().then(|| here(budget, step));
    world.share(ORIGIN, timing.unwrap_or_default())
}

/// Times `step` on the origin, while every rank runs it equally often. Collective.
pub fn together(world: &World, budget: Duration, mut step: impl FnMut()) -> Timing {
    let mut total = 0;
    let mut run = |steps| {
        // Ranks learn the count at different times; one untimed step lines them up.
        total += steps + 1;
        step();
        batch(steps, &mut step)
    };
    let mut timing = Timing::default();
    if world.is_origin() {
        timing = sample(budget, |steps| run(world.share(ORIGIN, steps)));
        world.share(ORIGIN, 0);
    } else {
        while let steps @ 1.. = world.share(ORIGIN, 0) {
            run(steps);
        }
    }
    Timing { steps: total, ..world.share(ORIGIN, timing) }
}

#[inline(never)]
fn batch(steps: u64, step: &mut impl FnMut()) -> Duration {
    let start = Instant::now();
    for _ in 0..steps {
        step();
    }
    start.elapsed()
}

/// Calls `batch` with growing counts until one fills its share of the budget, then until the budget is spent.
fn sample(budget: Duration, mut batch: impl FnMut(u64) -> Duration) -> Timing {
    let share = budget / BATCHES;
    // The first step pays for connections and page faults.
    batch(1);
    let (mut size, mut steps) = (1, 1);
    let (mut samples, mut spent) = (Vec::new(), Duration::ZERO);
    while spent < budget || samples.len() < FEWEST_SAMPLES {
        let elapsed = batch(size);
        steps += size;
        if elapsed < share / 4 {
            // Any earlier batch of this size was long only because something held it up.
            samples.clear();
            size *= (share.div_duration_f64(elapsed) as u64).min(16);
        } else {
            spent += elapsed;
            samples.push(microseconds(elapsed) / size as f64);
        }
    }
    Timing { microseconds: median(samples), steps }
}

pub fn microseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Keeps the core busy, outside MPI.
pub fn compute(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_millis(10);

    #[test]
    fn neither_the_clock_nor_interruptions_count() {
        let (mut calls, mut steps) = (0, 0);
        let timing = sample(BUDGET, |size| {
            calls += 1;
            steps += size;
            let interruption = if calls % 5 == 2 { 2_000_000 } else { 0 };
            Duration::from_nanos(20 * size + 50 + interruption)
        });
        assert!((timing.microseconds - 0.020).abs() < 0.000_02, "{}", timing.microseconds);
        assert_eq!(timing.steps, steps);
    }

    #[test]
    fn a_step_slower_than_the_budget_runs_a_few_times() {
        let timing = sample(BUDGET, Duration::from_secs);
        assert_eq!((timing.microseconds, timing.steps), (1e6, 4));
    }
}
