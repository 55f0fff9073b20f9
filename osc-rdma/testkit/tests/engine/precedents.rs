//! A window like an earlier one takes one round, so its ranks may use it while others are still making it.

use std::cell::Cell;

use osc_rdma::{
    Collective, ErrorClass, Hints, LockKind, Memory, Result, Target, Window,
    layout::Layout,
    reduce::{Element, Op},
};
use osc_testkit::{
    Calls, Flavor, Group, Job, Rank, Requests,
    program::seeds,
    sim::{Behavior, Simulation, Topology},
};

use crate::{each_seeded_path, hosts_of, refused};

/// Counts the rounds of a small group, and has a rank make progress for a while after each.
struct Rounds<'a> {
    rank: &'a Rank,
    group: Group<'a>,
    delay: usize,
    count: Cell<usize>,
}

impl<'a> Rounds<'a> {
    fn new(rank: &'a Rank, group: Group<'a>) -> Self {
        Self { rank, group, delay: 0, count: Cell::new(0) }
    }

    /// A window, and the rounds that it took.
    fn window(&self, memory: Memory, unit: usize) -> Result<(Window, usize)> {
        // SAFETY: given memory lives as long as the job.
        let made = unsafe { Window::new(&self.rank.engine, self, memory, unit, Hints::default()) };
        let rounds = self.count.take();
        made.map(|window| (window, rounds))
    }
}

impl Collective for Rounds<'_> {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.size()
    }

    /// As when each window has a new communicator at the same address.
    fn label(&self) -> usize {
        0
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>> {
        self.count.set(self.count.get() + 1);
        let (all, mut turns) = (self.group.all_gather(mine), 0..self.delay);
        self.rank.poll_until(|| turns.next().is_none());
        all
    }

    fn all_reduce_or(&self, _: &mut [u8]) -> Result<()> {
        unreachable!("the group is small")
    }

    fn split(&self, _: &[u32]) -> Result<Box<dyn Collective + '_>> {
        unreachable!("the group is small")
    }
}

const ALLOCATED: Memory = Memory::Allocate { len: 64, align: 8 };

#[test]
fn later_windows_take_one_round_whatever_their_sizes() {
    for ranks_per_host in [1, 2, 4] {
        Job::new(&hosts_of(ranks_per_host), 4).run(|rank| {
            let rounds = Rounds::new(rank, rank.world());
            let private = |words: usize| Memory::Given(rank.words(&vec![0; words]).span());
            let allocated = |words: usize| Memory::Allocate { len: 8 * words, align: 8 };
            let flavors: [&dyn Fn(usize) -> Memory; 3] =
                [&private, &allocated, &|_| Memory::Dynamic];
            for turn in 0..4 {
                for memory in flavors {
                    let (window, count) =
                        rounds.window(memory(1 + 999 * turn + rank.index), 1 + turn)?;
                    assert_eq!(count == 1, turn > 0, "{count} rounds in turn {turn}");
                    window.close()?;
                }
            }
            Ok(())
        });
    }
}

/// More datatypes than a peer holds, and more bytes than its credit, between uses of another window.
#[test]
fn a_rank_that_is_still_in_the_round_loses_nothing_and_serves_its_other_windows() {
    const TYPES: usize = 12;
    const WORDS: usize = 40_000;
    for (seed, simulation) in seeds(4).flat_map(each_seeded_path) {
        Job::new(&simulation, 3).run_seeded(seed, |rank| {
            let other = rank.window(Flavor::Private, 1)?;
            let mut rounds = Rounds::new(rank, rank.world());
            other.passive().lock_all(false)?;
            for turn in 0..3 {
                let words = rank.words(&vec![0; WORDS]);
                rounds.delay = if turn > 0 && rank.index == 0 { 3000 } else { 0 };
                let (window, count) = rounds.window(Memory::Given(words.span()), 8)?;
                assert!(turn == 0 || count == 1);
                window.passive().lock(0, LockKind::Shared, rank.index == 1)?;
                let word = Layout::of(Element::U64);
                let strided: Vec<_> =
                    (2..2 + TYPES).map(|n| word.resized(8 * n as isize)).collect();
                let add = |layout, count| {
                    let target = Target { rank: 0, displacement: 0, count, layout };
                    let ones = rank.words(&vec![1; count]).buffer();
                    // SAFETY: the buffer lives as long as the job.
                    unsafe { Requests(&window).accumulate(ones, target, Op::Sum) }
                };
                for layout in &strided {
                    add(layout, 2)?;
                    other.update(0, 0, Op::Sum, &[1])?;
                }
                add(word, WORDS)?;
                window.passive().unlock(0)?;
                window.close()?;
                let mut expected = vec![3; WORDS];
                expected[0] += 3 * TYPES as u64;
                expected[2..2 + TYPES].fill(6);
                assert!(rank.index > 0 || words.read() == expected, "seed {seed}");
            }
            other.passive().unlock_all()?;
            rank.barrier();
            assert!(rank.index > 0 || other.local() == [9 * TYPES as u64], "seed {seed}");
            other.free()
        });
    }
}

#[test]
fn a_wrong_precedent_costs_only_rounds() {
    let simulation = Simulation::new(Topology::RanksPerHost(2), Behavior::CALM);
    Job::new(&simulation, 4).run(|rank| {
        let (row, column) = (rank.index / 2, rank.index % 2);
        let [along, across] = [rank.group(1 + row, column, 2), rank.group(3 + column, row, 2)];
        for (group, path) in [(across, "far"), (along, "mapped"), (along, "mapped")].repeat(3) {
            let (window, _) = Rounds::new(rank, group).window(ALLOCATED, 8)?;
            let (partner, layout) = (1 - group.rank(), Layout::of(Element::U64));
            assert_eq!(window.path(partner)?, path);
            window.active().fence(false)?;
            let target = Target { rank: partner, displacement: 0, count: 1, layout };
            // SAFETY: the buffer lives as long as the job, and the window has a word.
            let found = unsafe {
                window.put(rank.words(&[rank.index as u64]).buffer(), target)?;
                window.active().fence(true)?;
                window.memory().start().cast::<u64>().read()
            };
            assert_eq!(found as usize, rank.index ^ if path == "far" { 2 } else { 1 });
            window.close()?;
        }
        Ok(())
    });
}

#[test]
fn with_a_precedent_a_window_still_fails_on_all_ranks() {
    Job::new(&hosts_of(2), 3).run(|rank| {
        let rounds = Rounds::new(rank, rank.world());
        rounds.window(ALLOCATED, 8)?.0.close()?;
        let is_odd = rank.index == 1;
        let cause = refused(rounds.window(ALLOCATED, if is_odd { 0 } else { 8 }), ErrorClass::Disp);
        assert!(cause.contains("rank 1"), "{cause}");
        refused(
            rounds.window(if is_odd { Memory::Dynamic } else { ALLOCATED }, 8),
            ErrorClass::Arg,
        );
        let (window, count) = rounds.window(ALLOCATED, 8)?;
        assert_eq!(count, 1);
        window.close()
    });
}
