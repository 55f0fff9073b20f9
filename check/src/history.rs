//! The recent accesses to one rank's memory. They may arrive in any order, since each carries both its times.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use crate::{Access, Clock, Conflict, End, Intervals, Stamp, Time, What};

/// The memory of a generation. There are two, and the older is forgotten when the newer is full.
const GENERATION_BYTES: usize = 2 << 20;

/// One actor's repetitions of an access, whose starts and ends both rise.
struct Series {
    what: What,
    times: VecDeque<(Time, End)>,
}

impl Series {
    /// Of those that are not over when `access` starts, the first knows least, and so is the one to ask.
    fn concurrent_with(&self, access: &Access) -> Option<&(Time, End)> {
        let first = self.times.partition_point(|(_, end)| end.is_before(&access.start));
        self.times
            .get(first)
            .filter(|(start, end)| !access.end.is_before(start) && !end.is_before(&access.start))
    }
}

#[derive(Default)]
struct Generation {
    /// By the actor that ends them. Those that only read are apart, since most accesses need not meet them.
    series: [Intervals<u32, Vec<Series>>; 2],
    bytes: usize,
    ends: Clock,
}

/// Compares each access with the others, in bounded memory.
#[derive(Default)]
pub struct History {
    generations: [Generation; 2],
    /// The ends of what has been forgotten.
    forgotten: Clock,
    /// How many accesses may have been concurrent with something forgotten.
    pub late: u64,
}

impl History {
    /// Keeps an access, and returns those that race with it: one of each series, with the cause and the bytes.
    pub fn add(&mut self, access: &Access) -> Vec<(Access, Conflict, Range<u64>)> {
        let Access { what, start, end } = access;
        self.late += u64::from(!start.knows_all(&self.forgotten));
        let (writes, bounds) = (what.kind.writes(), what.bytes.bounds());
        let kept = self
            .generations
            .iter()
            .flat_map(|generation| &generation.series[usize::from(!writes)..]);
        let races = (kept.flat_map(|series| series.meeting(bounds.clone())).flatten())
            .filter(|series| series.what.may_conflict(what))
            .filter_map(|series| {
                let (start, end) = series.concurrent_with(access)?;
                let (conflict, bytes) = series.what.conflict(what)?;
                Some((
                    Access { what: series.what.clone(), start: start.clone(), end: *end },
                    conflict,
                    bytes,
                ))
            })
            .collect();

        let newer = &mut self.generations[0];
        let alike = newer.series[usize::from(writes)].entry(bounds, end.completed.actor, Vec::new);
        let index = alike.iter().position(|series| series.what == *what).unwrap_or_else(|| {
            newer.bytes += 2 * size_of::<Series>() + what.bytes.weight();
            alike.reserve_exact(1);
            alike.push(Series { what: what.clone(), times: VecDeque::with_capacity(1) });
            alike.len() - 1
        });
        let times = &mut alike[index].times;
        // Of those that end together, the first to start races with all that the others do.
        if times.back().is_none_or(|(last, last_end)| last_end != end || !start.knows(last.own)) {
            let shares_clock =
                times.back().is_some_and(|(last, _)| Arc::ptr_eq(&last.known, &start.known));
            newer.bytes += size_of::<(Time, End)>();
            newer.bytes +=
                if shares_clock { 0 } else { size_of::<Clock>() + size_of_val(&*start.known.0) };
            times.push_back((start.clone(), *end));
        }
        if end.completed != Stamp::NEVER {
            newer.ends.learn(end.completed);
        }
        if newer.bytes > GENERATION_BYTES {
            self.generations.swap(0, 1);
            self.forgotten.join(&std::mem::take(&mut self.generations[0]).ends);
        }
        races
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Actors, Kind, access::tests::what};

    fn put(actors: &mut Actors, rank: u32, bytes: Range<u64>) -> Access {
        let start = actors.now(0).clone();
        Access { what: what(rank, Kind::Put, bytes), start, end: actors.tick(0).into() }
    }

    proptest! {
        /// Ranks put and send at random. Their accesses arrive rank by rank.
        #[test]
        fn a_race_is_found_if_and_only_if_a_pair_is_concurrent(
            steps in prop::collection::vec((0..3_usize, 0..8_usize, 0..2_u64), 0..24),
        ) {
            let mut ranks: Vec<_> = (0..3).map(|rank| Actors::new(rank, 3)).collect();
            let mut all = Vec::new();
            for (rank, to, word) in steps {
                match to {
                    0..6 => {
                        let clock = ranks[rank].release(0);
                        ranks[to % 3].acquire(0, &clock);
                    }
                    _ => all.push(put(&mut ranks[rank], rank as u32, word..word + 1)),
                }
            }
            all.sort_by_key(|access| access.what.rank);
            let mut history = History::default();
            for (index, access) in all.iter().enumerate() {
                let races = |other: &Access| {
                    other.what.bytes == access.what.bytes && !access.end.is_before(&other.start) && !other.end.is_before(&access.start)
                };
                prop_assert_eq!(!history.add(access).is_empty(), all[..index].iter().any(races));
            }
        }
    }

    #[test]
    fn old_accesses_are_forgotten_and_one_that_might_have_met_them_is_counted() {
        let (mut history, mut busy, mut idle) =
            (History::default(), Actors::new(0, 2), Actors::new(1, 2));
        for word in 0..100_000 {
            assert!(history.add(&put(&mut busy, 0, word..word + 1)).is_empty());
        }
        assert!(
            history.generations.iter().all(|generation| generation.bytes < GENERATION_BYTES + 1024)
        );
        assert_eq!(history.late, 0);
        assert_eq!(history.add(&put(&mut idle, 1, 99_999..100_000)).len(), 1);
        assert_eq!((history.add(&put(&mut idle, 1, 0..1)).len(), history.late), (0, 2));
    }
}
