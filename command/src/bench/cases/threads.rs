//! Two threads of the origin issue operations at once, each on a core of its own, while the target sleeps.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::{Outcome, Trial};
use crate::bench::array::{Array, Place};
use crate::bench::record::Failure;
use crate::bench::timer::{self, Timing};
use crate::world::{ORIGIN, World};

const THREADS: usize = 2;

/// The operations between two flushes, each on a word of its own.
const BURST: usize = 256;

/// The words from one thread's data to the next's, so that they share no page.
const SPACING: usize = 9 << 10;

/// The target enters MPI this often, for the libraries that make no progress otherwise.
const SLEEP: Duration = Duration::from_micros(200);

/// Whether the threads use one window, or one each.
#[derive(Clone, Copy)]
pub enum Windows {
    One = 1,
    Each = THREADS as isize,
}

pub fn put(trial: &Trial, windows: Windows) -> Outcome {
    run(trial, windows, |array, slot, to| array.put(slot, to), |operand, _| operand)
}

pub fn accumulate(trial: &Trial, windows: Windows) -> Outcome {
    run(trial, windows, |array, slot, to| array.add(slot, to), |operand, times| operand * times)
}

/// The time of one operation in the slower thread. `after` is what so many of them leave in a word.
fn run(
    trial: &Trial,
    windows: Windows,
    issue: impl Fn(&Array, usize, Place) + Sync,
    after: fn(u64, u64) -> u64,
) -> Outcome {
    let world = trial.world;
    if !world.has_threads {
        return Err(Failure::Unavailable(
            "needs MPI_THREAD_MULTIPLE: select the group `threads` alone, or add --thread-multiple"
                .into(),
        ));
    }
    let arrays: Vec<_> =
        (0..windows as usize).map(|_| trial.array(THREADS * SPACING, BURST, |_| 0)).collect();
    let (cpus, rank) = (choose_cpus(world), world.target);
    let burst = |thread: usize| {
        let array = &arrays[thread % arrays.len()];
        (0..BURST)
            .for_each(|slot| issue(array, slot, Place { rank, index: thread * SPACING + slot }));
        array.flush(rank);
    };

    let mut timings = [Timing::default(); THREADS];
    arrays.iter().for_each(Array::lock_all);
    if world.is_origin() {
        timings = time_in_threads(trial.budget, cpus, burst);
        (1..=world.target).for_each(|rank| world.send(rank, 0));
    } else {
        while !world.has_message_from(ORIGIN) {
            thread::sleep(SLEEP);
        }
        world.receive(ORIGIN);
    }
    let timings = world.share(ORIGIN, timings);
    arrays.iter().for_each(Array::unlock_all);

    for (number, array) in arrays.iter().enumerate() {
        array.verify(|index| {
            let (thread, slot) = (index / SPACING, index % SPACING);
            let is_written = world.is_target() && thread % arrays.len() == number && slot < BURST;
            if is_written { after(slot as u64 + 1, timings[thread].steps) } else { 0 }
        })?;
    }
    Ok(timings.iter().map(|timing| timing.microseconds).fold(0.0, f64::max) / BURST as f64)
}

/// Times `step` in each thread. One that has finished goes on until all have, so that none runs alone.
fn time_in_threads(
    budget: Duration,
    cpus: [usize; THREADS],
    step: impl Fn(usize) + Sync,
) -> [Timing; THREADS] {
    let (start, finished) = (Barrier::new(THREADS), AtomicUsize::new(0));
    let time = |thread: usize| {
        let mut only = CpuSet::new();
        // Where the job may not use that CPU, the thread stays on the rank's own.
        let _ = only.set(cpus[thread]).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only));
        start.wait();
        let mut timing = timer::here(budget, || step(thread));
        finished.fetch_add(1, Relaxed);
        while finished.load(Relaxed) < THREADS {
            step(thread);
            timing.steps += 1;
        }
        timing
    };
    thread::scope(|scope| {
        std::array::from_fn(|thread| scope.spawn(move || time(thread)))
            .map(|thread| thread.join().expect("a timed thread panicked"))
    })
}

/// Launchers bind a rank to one core, so the second thread borrows the sleeping target's. Collective.
fn choose_cpus(world: &World) -> [usize; THREADS] {
    let allowed = sched_getaffinity(Pid::from_raw(0)).expect("the calling thread exists");
    let own: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    let targets = world.share(world.target, own.clone());
    let second = targets.iter().chain(&own).copied().find(|&cpu| cpu != own[0]);
    [own[0], second.unwrap_or(own[0] + 1)]
}
