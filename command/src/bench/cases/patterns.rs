//! What applications do. The origin and the target both work at once, under `lock_all`, on 64-bit integers.
//!
//! Each rank draws its places from a generator seeded with its rank, so that any rank can draw them again.

use std::ffi::c_int;

use fastrand::Rng;

use super::{Outcome, Trial};
use crate::bench::array::{Array, Place, Requests};
use crate::bench::datatype::Derived;
use crate::bench::memory::Filled;
use crate::bench::record::Failure;
use crate::bench::timer::Timing;
use crate::world::{ORIGIN, World};

/// The one-element operations between two completions.
const BATCH: usize = 1000;

/// An indexed type takes one word, at random, from every run of this many.
const SPARSENESS: usize = 128;

/// What a word of a table that is only read holds. No two are alike, and none is zero.
fn content(Place { rank, index }: Place) -> u64 {
    (rank as u64 + 1) << 40 | index as u64
}

fn readable<'w>(trial: &Trial<'w>, len: usize, slots: usize) -> Array<'w> {
    trial.array(len, slots, |index| content(Place { rank: trial.world.rank, index }))
}

fn generator(rank: c_int) -> Rng {
    Rng::with_seed(rank as u64)
}

/// Draws a word from the tables of `len` words on the origin and the target.
#[inline]
fn random_place(random: &mut Rng, world: &World, len: usize) -> Place {
    let drawn = random.usize(..2 * len);
    Place { rank: (drawn & 1) as c_int * world.target, index: drawn / 2 }
}

/// Draws the word that an indexed type has at `position`.
fn random_index(random: &mut Rng, position: usize) -> usize {
    position * SPARSENESS + random.usize(..SPARSENESS)
}

/// Times `step`, which returns how many wrong values it met, on the origin and the target at once.
fn on_both(trial: &Trial, array: &Array, mut step: impl FnMut(&mut Rng) -> usize) -> (u64, Timing) {
    let (mut random, mut wrong) = (generator(trial.world.rank), 0);
    let timing = array.under_lock_all(|| {
        trial.together(|| {
            if trial.world.takes_part() {
                wrong += step(&mut random) as u64;
            }
        })
    });
    (wrong, timing)
}

/// The time of a `step` that checks what it reads.
fn timed_reads(trial: &Trial, array: &Array, step: impl FnMut(&mut Rng) -> usize) -> Outcome {
    let (wrong, timing) = on_both(trial, array, step);
    trial.unless_wrong(wrong, timing)
}

/// Checks a table of `len` words against `steps` steps of both ranks, in each of which the buffer's first
/// `slots` words were added to the places that `draw` gives for a rank and a slot.
fn verify_sums(
    array: &Array,
    len: usize,
    (steps, slots): (u64, usize),
    draw: impl Fn(&mut Rng, c_int, usize) -> Place,
) -> Result<(), Failure> {
    let world = array.exposure.world;
    let mut sums = vec![0; len];
    for rank in [ORIGIN, world.target] {
        let mut random = generator(rank);
        for slot in (0..steps).flat_map(|_| 0..slots) {
            let place = draw(&mut random, rank, slot);
            if place.rank == world.rank {
                sums[place.index] += array.load(slot);
            }
        }
    }
    array.verify(|index| sums[index])
}

/// One-element accumulates to random places, with `after_each` called on each target. Per accumulate.
pub fn random_accumulate(trial: &Trial, after_each: impl Fn(&Array, c_int)) -> Outcome {
    let (world, len) = (trial.world, trial.words());
    let array = trial.array(len, BATCH, |_| 0);
    let (_, timing) = on_both(trial, &array, |random| {
        for slot in 0..BATCH {
            let place = random_place(random, world, len);
            array.add(slot, place);
            after_each(&array, place.rank);
        }
        array.flush_all();
        0
    });
    verify_sums(&array, len, (timing.steps, BATCH), |random, _, _| {
        random_place(random, world, len)
    })?;
    Ok(timing.microseconds / BATCH as f64)
}

pub fn random_get(trial: &Trial) -> Outcome {
    random_reads(trial, |array, places| {
        places.iter().enumerate().for_each(|(slot, &place)| array.get(slot..slot + 1, place));
        array.flush_all();
    })
}

pub fn random_rget(trial: &Trial) -> Outcome {
    let mut requests = Requests::default();
    random_reads(trial, |array, places| {
        places.iter().enumerate().for_each(|(slot, &place)| array.rget(slot, place, &mut requests));
        requests.wait_all();
    })
}

/// Times `read`, which brings a batch of random places into the buffer. Per place.
fn random_reads(trial: &Trial, mut read: impl FnMut(&Array, &[Place])) -> Outcome {
    let (world, len) = (trial.world, trial.words());
    let array = readable(trial, len, BATCH);
    let mut places = [Place { rank: ORIGIN, index: 0 }; BATCH];
    let batch = timed_reads(trial, &array, |random| {
        places.fill_with(|| random_place(random, world, len));
        read(&array, &places);
        (0..BATCH).filter(|&slot| array.load(slot) != content(places[slot])).count()
    })?;
    Ok(batch / BATCH as f64)
}

/// Overwrites `indices` with those of a new indexed type, and makes the type.
fn random_type(random: &mut Rng, indices: &mut [c_int]) -> Derived {
    for (position, index) in indices.iter_mut().enumerate() {
        *index = random_index(random, position) as c_int;
    }
    Derived::indexed(indices)
}

pub fn indexed_get(trial: &Trial) -> Outcome {
    let (rank, words) = (trial.world.partner(trial.world.rank), trial.words());
    let array = readable(trial, words * SPARSENESS, words);
    let mut indices = vec![0; words];
    timed_reads(trial, &array, |random| {
        array.get_selected(None, rank, &random_type(random, &mut indices));
        array.flush(rank);
        let expected = |slot: usize| content(Place { rank, index: indices[slot] as usize });
        (0..words).filter(|&slot| array.load(slot) != expected(slot)).count()
    })
}

pub fn indexed_accumulate(trial: &Trial) -> Outcome {
    let (world, words) = (trial.world, trial.words());
    let (array, rank) = (trial.array(words * SPARSENESS, words, |_| 0), world.partner(world.rank));
    let mut indices = vec![0; words];
    let (_, timing) = on_both(trial, &array, |random| {
        array.add_selected(rank, &random_type(random, &mut indices));
        array.flush(rank);
        0
    });
    verify_sums(&array, words * SPARSENESS, (timing.steps, words), |random, issuer, slot| Place {
        rank: world.partner(issuer),
        index: random_index(random, slot),
    })?;
    Ok(timing.microseconds)
}

/// Gets a square patch from anywhere in the other rank's matrix into the corner of a smaller one.
pub fn subarray_get(trial: &Trial) -> Outcome {
    let (rank, side) = (trial.world.partner(trial.world.rank), trial.words().isqrt());
    let (local_side, remote_side) = (2 * side, 16 * side);
    let array = readable(trial, remote_side.pow(2), local_side.pow(2));
    timed_reads(trial, &array, |random| {
        let corner @ [top, left] = [(); 2].map(|()| random.usize(..=remote_side - side));
        let local = Derived::patch(local_side, side, [0, 0]);
        array.get_selected(Some(&local), rank, &Derived::patch(remote_side, side, corner));
        drop(local);
        array.flush(rank);
        let is_wrong = |&(row, column): &(usize, usize)| {
            let index = (top + row) * remote_side + left + column;
            array.load(row * local_side + column) != content(Place { rank, index })
        };
        (0..side)
            .flat_map(|row| (0..side).map(move |column| (row, column)))
            .filter(is_wrong)
            .count()
    })
}

/// The origin alone issues `gets` gets, then flushes. Per get.
///
/// The last word of each is wiped and checked at each step, and all words at the end.
pub fn get_stream(trial: &Trial, gets: usize) -> Outcome {
    let (world, rank, words) = (trial.world, trial.world.target, trial.words());
    let array = readable(trial, gets * words, gets * words);
    let starts = || (0..gets).map(|get| get * words);
    let is_wrong = |&index: &usize| array.load(index) != content(Place { rank, index });
    let mut wrong = 0;
    let timing = array.under_lock_all(|| {
        trial.alone(|| {
            for index in starts() {
                array.store(index + words - 1, 0);
                array.get(index..index + words, Place { rank, index });
            }
            array.flush(rank);
            wrong += starts().map(|index| index + words - 1).filter(is_wrong).count();
        })
    });
    if world.is_origin() {
        wrong += (0..gets * words).filter(is_wrong).count();
    }
    Ok(trial.unless_wrong(wrong as u64, timing)? / gets as f64)
}

/// Makes a window, fills it, reads a word of the other rank's, and frees it.
pub fn window_cycle(trial: &Trial) -> Outcome {
    let (world, len) = (trial.world, trial.words());
    let (mut random, mut filling, mut wrong) = (generator(world.rank), u64::MAX, 0);
    let timing = trial.together(|| {
        filling -= 1;
        let array = trial.array(len, 1, |_| filling);
        if world.takes_part() {
            let place = Place { rank: world.partner(world.rank), index: random.usize(..len) };
            array.under_lock_all(|| array.get(0..1, place));
            wrong += u64::from(array.load(0) != filling);
        }
    });
    trial.unless_wrong(wrong, timing)
}

/// Frees one of two dozen blocks of `MPI_Alloc_mem`, and fills a new one of a random size. Per block.
pub fn alloc_churn(trial: &Trial) -> Outcome {
    const ALIVE: usize = 24;
    let array = trial.array(1, 0, |_| 0);
    let mut blocks: [Option<Filled>; ALIVE] = Default::default();
    let round = timed_reads(trial, &array, |random| {
        let replace = |_: &usize| {
            let block = &mut blocks[random.usize(..ALIVE)];
            let was_overwritten = block.take().is_some_and(|old| !old.is_intact());
            *block = Some(Filled::new(random.usize(1..=trial.bytes), random.u8(..)));
            was_overwritten
        };
        (0..ALIVE).filter(replace).count()
    })?;
    Ok(round / ALIVE as f64)
}
