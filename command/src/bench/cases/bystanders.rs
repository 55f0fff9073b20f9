//! What windows cost the rest of a program: messages and computing beside them.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::{Outcome, Trial, updates};
use crate::bench::memory::Exposure;
use crate::bench::timer::{self, Timing};
use crate::world::ORIGIN;

/// Times `step` with a window in use. The step is given its own number and says whether its result was right.
fn beside_a_window(trial: &Trial, mut step: impl FnMut(u64) -> bool) -> Outcome {
    let (mut number, mut wrong, mut timing) = (0, 0, Timing::default());
    updates::after_first_use(trial, |_| {
        timing = trial.together(|| {
            wrong += u64::from(!step(number));
            number += 1;
        });
        timing
    })?;
    trial.unless_wrong(wrong, timing)
}

pub fn ping_pong(trial: &Trial) -> Outcome {
    let world = trial.world;
    beside_a_window(trial, |number| {
        if world.is_origin() {
            world.send(world.target, number);
            return world.receive(world.target) == number + 1;
        }
        if world.is_target() {
            world.send(ORIGIN, world.receive(ORIGIN) + 1);
        }
        true
    })
}

pub fn ping_pong_among_idle_windows(trial: &Trial) -> Outcome {
    // MPICH has context ids for a few more.
    const IDLE_WINDOWS: usize = 2000;
    let _idle: Vec<_> =
        (0..IDLE_WINDOWS).map(|_| Exposure::new(trial.world, trial.memory, 64)).collect();
    ping_pong(trial)
}

pub fn allreduce(trial: &Trial) -> Outcome {
    let ranks = trial.world.target as u64 + 1;
    beside_a_window(trial, |number| trial.world.sum(number) == number * ranks)
}

pub fn sendrecv_replace(trial: &Trial) -> Outcome {
    let world = trial.world;
    let peer = world.partner(world.rank);
    let mut bytes = vec![world.rank as u8; trial.bytes];
    beside_a_window(trial, |number| {
        world.swap(peer, &mut bytes);
        let owner = if number % 2 == 0 { peer } else { world.rank };
        bytes.last() == Some(&(owner as u8))
    })
}

/// The percentage of a core that a process's other threads use while its main thread is `away` from MPI.
pub fn other_threads_share(trial: &Trial, away: fn(Duration)) -> Outcome {
    let cpu = |who| {
        getrusage(who).map(|usage| (usage.user_time() + usage.system_time()).num_microseconds())
    };
    let other_threads = || {
        let main = cpu(UsageWho::RUSAGE_THREAD).expect("the arguments are valid");
        cpu(UsageWho::RUSAGE_SELF).expect("the arguments are valid") - main
    };
    let world = trial.world;
    let mut percent = 0.0;
    updates::after_first_use(trial, |_| {
        let (start, before) = (Instant::now(), other_threads());
        away(trial.budget.max(Duration::from_millis(200)));
        percent =
            100.0 * (other_threads() - before).max(0) as f64 / timer::microseconds(start.elapsed());
        Timing::default()
    })?;
    Ok(world.share(ORIGIN, percent).max(world.share(world.target, percent)))
}
