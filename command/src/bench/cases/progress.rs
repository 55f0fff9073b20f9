//! How long small operations wait when a rank is busy with something else.

use std::thread;
use std::time::{Duration, Instant};

use super::updates::FLOAT_REPLACE;
use super::{Outcome, Trial, fetches};
use crate::bench::array::{Array, Place, Requests};
use crate::bench::datatype::{Op, Shape};
use crate::bench::timer::{self, FEWEST_SAMPLES, Timing};
use crate::bench::window::Window;
use crate::world::{ORIGIN, World};

/// How long a rank stays outside MPI. A wait that ends only when it returns shows as this.
const COMPUTE: Duration = Duration::from_millis(20);

/// Long enough for whatever the last call set going to have stopped.
const PAUSE: Duration = Duration::from_millis(3);

/// The time from `MPI_Rput`, which is then waited for, until the target sees the data.
pub fn put_arrival(trial: &Trial) -> Outcome {
    let mut requests = Requests::default();
    arrival(trial, 1, |array, to| {
        array.rput(0, to, &mut requests);
        requests.wait_all();
    })
}

/// The same for the last of a burst of puts, each followed by `MPI_Win_flush_local`.
pub fn burst_arrival(trial: &Trial) -> Outcome {
    arrival(trial, trial.words(), |array, to| {
        array.put(0, to);
        array.flush_local(to.rank);
    })
}

/// In each round the origin puts the round's number into `len` words and computes, while the target polls.
fn arrival(trial: &Trial, len: usize, mut put: impl FnMut(&Array, Place)) -> Outcome {
    const ROUNDS: u64 = 9;
    let (world, rank) = (trial.world, trial.world.target);
    let array = trial.array(len, 1, |_| 0);
    let clock = Clock::synchronised(world);
    let round = |number| {
        world.barrier();
        let mut moment = 0.0;
        if world.is_origin() {
            array.store(0, number);
            timer::compute(PAUSE);
            (0..len - 1).for_each(|index| put(&array, Place { rank, index }));
            moment = clock.now();
            put(&array, Place { rank, index: len - 1 });
            timer::compute(COMPUTE);
            array.flush(rank);
        } else if world.is_target() {
            while array.poll(len - 1) != number {
                // The probe is only there to make progress.
                world.has_message_from(ORIGIN);
            }
            moment = clock.now();
        }
        (world.share(rank, moment) - world.share(ORIGIN, moment)).max(0.0)
    };
    let delays = array.under_lock_all(|| (1..=ROUNDS).map(round).collect());
    array.verify(|_| if world.is_target() { ROUNDS } else { 0 })?;
    Ok(timer::median(delays))
}

/// The origin's clock in microseconds, as the origin or the target reads it.
struct Clock {
    start: Instant,
    offset: f64,
}

impl Clock {
    /// The target takes the origin to have read its clock in the middle of the shortest of some round trips.
    fn synchronised(world: &World) -> Self {
        const ROUND_TRIPS: usize = 32;
        let local = Self { start: Instant::now(), offset: 0.0 };
        let (mut shortest, mut offset) = (f64::MAX, 0.0);
        for _ in 0..ROUND_TRIPS {
            if world.is_origin() {
                world.receive(world.target);
                world.send(world.target, local.now().to_bits());
            } else if world.is_target() {
                let asked = local.now();
                world.send(ORIGIN, 0);
                let answer = f64::from_bits(world.receive(ORIGIN));
                let trip = local.now() - asked;
                if trip < shortest {
                    (shortest, offset) = (trip, answer - asked - trip / 2.0);
                }
            }
        }
        Self { offset, ..local }
    }

    fn now(&self) -> f64 {
        timer::microseconds(self.start.elapsed()) + self.offset
    }
}

pub fn fetch_add_beside_puts(trial: &Trial) -> Outcome {
    fetch_add_beside_writes(trial, |window| window.put())
}

pub fn fetch_add_beside_accumulates(trial: &Trial) -> Outcome {
    fetch_add_beside_writes(trial, |window| window.accumulate(Op::Replace.handle()))
}

fn fetch_add_beside_writes(trial: &Trial, write: impl Fn(&Window<f32>)) -> Outcome {
    let mut wait = Ok(0.0);
    FLOAT_REPLACE.checked(trial, Shape::dense::<f32>(trial.bytes), |window| {
        wait = trial.under_lock_all(window, || {
            fetch_add_beside(trial, || {
                write(window);
                window.flush();
            })
        });
        Timing::default()
    })?;
    wait
}

pub fn fetch_add_beside_gets(trial: &Trial) -> Outcome {
    let window = fetches::open(trial, Shape::dense::<f32>(trial.bytes));
    let wait = trial.under_lock_all(&window, || {
        fetch_add_beside(trial, || {
            window.get();
            window.flush();
        })
    });
    window.verify_origin(fetches::exposed)?;
    wait
}

/// The mean time of the target's fetch-adds on a counter of the origin, while that repeats `transfer`.
fn fetch_add_beside(trial: &Trial, transfer: impl Fn()) -> Outcome {
    // The origin says that it is done through the counter. Probing for a message would let the target
    // take in bulk data between the calls that are timed.
    const DONE: u64 = 1 << 62;
    let (world, counter) = (trial.world, Place { rank: ORIGIN, index: 0 });
    let array = trial.array(1, 2, |_| 0);
    let (mut timing, mut wrong) = (Timing::default(), 0);
    array.under_lock_all(|| {
        if world.is_origin() {
            transfer();
        } else if world.is_target() {
            wrong += array.fetch_add(counter);
        }
        world.barrier();
        let start = Instant::now();
        if world.is_origin() {
            (0..FEWEST_SAMPLES).for_each(|_| transfer());
            while start.elapsed() < trial.budget {
                transfer();
            }
            array.store(0, DONE);
            array.fetch_add(counter);
        } else if world.is_target() {
            let mut old = 0;
            while old & DONE == 0 {
                old = array.fetch_add(counter);
                timing.steps += 1;
                wrong += u64::from(old & !DONE != timing.steps);
            }
            timing.microseconds = timer::microseconds(start.elapsed()) / timing.steps as f64;
        }
        timing = world.share(world.target, timing);
    });
    array.verify(|_| if world.is_origin() { DONE + timing.steps + 1 } else { 0 })?;
    trial.unless_wrong(wrong, timing)
}

/// The mean time of a get and its flush, issued every 100 us while the target computes.
pub fn get_from_computing(trial: &Trial) -> Outcome {
    const INTERVAL: Duration = Duration::from_micros(100);
    let (world, len) = (trial.world, trial.words());
    let array = trial.array(len, len, |index| !(index as u64));
    let mut wrong = 0;
    let mut get = || {
        array.store(len - 1, 0);
        let start = Instant::now();
        array.get(0..len, Place { rank: world.target, index: 0 });
        array.flush(world.target);
        let elapsed = start.elapsed();
        wrong += (0..len).filter(|&slot| array.load(slot) != !(slot as u64)).count() as u64;
        elapsed
    };
    let round = |_| {
        if world.is_origin() {
            get();
        }
        world.barrier();
        let (start, mut waited, mut gets) = (Instant::now(), Duration::ZERO, 0);
        timer::compute(if world.is_target() { COMPUTE + 2 * PAUSE } else { PAUSE });
        while world.is_origin() && (gets == 0 || start.elapsed() < COMPUTE + PAUSE) {
            (waited, gets) = (waited + get(), gets + 1);
            timer::compute(INTERVAL);
        }
        world.share(ORIGIN, timer::microseconds(waited) / f64::from(gets.max(1)))
    };
    let means = array.under_lock_all(|| (0..FEWEST_SAMPLES).map(round).collect());
    let timing = Timing { microseconds: timer::median(means), steps: FEWEST_SAMPLES as u64 };
    trial.unless_wrong(wrong, timing)
}

/// The origin and the target take turns at adding one to a word of the origin, by a get and a put. Each waits for the
/// other's signal as mpi4py's `Mutex` does, with naps. Per turn.
pub fn turns(trial: &Trial) -> Outcome {
    const SUM: usize = 0;
    const SIGNAL: usize = 1;
    let (world, array) = (trial.world, trial.array(2, 1, |_| 0));
    let (partner, sum) = (world.partner(world.rank), Place { rank: ORIGIN, index: SUM });
    let await_signal = |number| {
        while array.poll(SIGNAL) < number {
            array.flush(world.rank);
            thread::sleep(Duration::from_micros(1));
        }
    };
    let take_turn = || {
        array.get(0..1, sum);
        array.flush(ORIGIN);
        array.store(0, array.load(0) + 1);
        array.put(0, sum);
        array.flush(ORIGIN);
        array.store(0, 1);
        array.add(0, Place { rank: partner, index: SIGNAL });
        array.flush(partner);
    };
    let mut rounds = 0;
    let timing = array.under_lock_all(|| {
        trial.together(|| {
            rounds += 1;
            if world.is_origin() {
                take_turn();
                await_signal(rounds);
            } else if world.is_target() {
                await_signal(rounds);
                take_turn();
            }
        })
    });
    array.verify(|index| {
        if index == SIGNAL { rounds } else { 2 * rounds * u64::from(world.is_origin()) }
    })?;
    Ok(timing.microseconds / 2.0)
}
