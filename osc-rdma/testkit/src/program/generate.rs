//! Makes programs.

use std::{collections::VecDeque, ops::Range};

use fastrand::Rng;
use osc_rdma::{
    LockKind,
    reduce::{Element, Op},
};

use super::{Access, Datatype, Epoch, Local, Program, Step, Style, Verb, model};
use crate::{Flavor, sim::pick};

/// Steps that must keep their order. Different threads of steps may be interleaved.
type Thread = VecDeque<Step>;

/// A part of one rank's window, taken as an array.
struct Zone {
    rank: usize,
    bytes: Range<usize>,
    element: Element,
}

struct Generator {
    rng: Rng,
    single_intrinsic: bool,
    /// The model's windows.
    memory: Vec<Vec<u8>>,
}

impl Program {
    /// The program with this seed, for so many ranks, on a window of one of these flavors.
    pub fn random(seed: u64, ranks: usize, flavors: &[Flavor]) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (flavor, single_intrinsic) = (*pick(&mut rng, flavors), rng.u8(..5) == 0);
        let mut generator = Generator { rng, single_intrinsic, memory: Vec::new() };
        let mut window = |_| {
            let len = *pick(&mut generator.rng, &[0, 40, 1000, 1000, 9001, 9001, 70_000]);
            // A fabric's atomics need aligned elements, also in the next rank's part of a shared window.
            let len = if single_intrinsic { len / 16 * 16 } else { len };
            (*pick(&mut generator.rng, &[1, 1, 4, 8, 24]), generator.noise(len))
        };
        let windows: Vec<_> = (0..ranks).map(&mut window).collect();
        generator.memory = windows.iter().map(|(_, memory)| memory.clone()).collect();
        let mut epochs: Vec<Epoch> = Vec::new();
        for left in (0..generator.rng.usize(2..7)).rev() {
            let must_fence = epochs
                .last()
                .is_some_and(|last| matches!(last.style, Style::Fence { continued: true }));
            let is_indexed = flavor != Flavor::Dynamic && generator.rng.u8(..4) == 0;
            epochs.push(match is_indexed {
                true => generator.indexed_epoch(must_fence),
                false => generator.epoch(must_fence, left == 0),
            });
        }
        Self { seed, flavor, single_intrinsic, windows, epochs }
    }
}

/// Whether two accesses to the same bytes need a flush between them.
fn conflict(last: Option<Verb>, verb: Verb) -> bool {
    let is_atomic = |verb| !matches!(verb, Verb::Put | Verb::Get);
    last.is_some_and(|last| {
        !(is_atomic(last) && is_atomic(verb) || (last, verb) == (Verb::Get, Verb::Get))
    })
}

impl Generator {
    fn noise(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.rng.fill(&mut bytes);
        bytes
    }

    fn epoch(&mut self, must_fence: bool, is_last: bool) -> Epoch {
        let ranks = self.memory.len();
        let choice = if must_fence { 0 } else { self.rng.u8(..4) };
        // By origin, then by target.
        let mut threads: Vec<Vec<Vec<Thread>>> =
            (0..ranks).map(|_| (0..ranks).map(|_| Vec::new()).collect()).collect();
        for zone in (0..ranks).flat_map(|rank| self.zones(rank)).collect::<Vec<_>>() {
            for (origin, thread) in self.uses(&zone, choice >= 2) {
                threads[origin][zone.rank].push(thread);
            }
        }
        let style = match choice {
            0 => Style::Fence { continued: !is_last && self.rng.bool() },
            1 => {
                let group = |to: &Vec<Vec<Thread>>| {
                    (0..ranks).filter(|&t| !to[t].is_empty() || self.rng.bool()).collect()
                };
                Style::PostStart(threads.iter().map(group).collect())
            }
            _ => Style::Passive,
        };
        let steps = |by_target: Vec<Vec<Thread>>| match style {
            Style::Passive => self.under_locks(by_target),
            _ => self.interleave(by_target.into_iter().flatten().collect()),
        };
        let steps = threads.into_iter().map(steps).collect();
        Epoch { style, steps, outcome: self.memory.clone() }
    }

    fn indexed_epoch(&mut self, must_fence: bool) -> Epoch {
        let (ranks, element) = (self.memory.len(), *pick(&mut self.rng, &model::ELEMENTS));
        let width =
            if self.single_intrinsic { 1 } else { *pick(&mut self.rng, &[1, 1, 1, 3, 20, 150]) };
        let row = match self.single_intrinsic || self.rng.bool() {
            true => Datatype::array(element, width),
            false => Datatype::random(&mut self.rng, element, width, usize::MAX),
        };
        let starts =
            |rank: usize| (0..self.memory[rank].len() / row.span()).map(move |index| (rank, index));
        let table: Vec<_> = (0..ranks).flat_map(starts).collect();
        let is_passive = !must_fence && self.rng.bool();
        let op = *pick(&mut self.rng, model::operations(element));
        let common =
            *pick(&mut self.rng, &[Some(Verb::Get), Some(Verb::Accumulate(op)), None, None]);
        let steps = (0..ranks).map(|origin| {
            let mut steps = match common {
                Some(verb) => self.indexed_calls(&row, &table, &[verb], is_passive),
                None => {
                    let own: Vec<_> = table.iter().copied().skip(origin).step_by(ranks).collect();
                    let fetches = [op, Op::Replace, Op::NoOp].map(Verb::GetAccumulate);
                    let others =
                        [Verb::Put, Verb::Get, Verb::Accumulate(op), Verb::Accumulate(Op::Replace)];
                    self.indexed_calls(&row, &own, &[&fetches[..], &others].concat(), is_passive)
                }
            };
            if is_passive {
                steps.insert(0, Step::Lock(None));
                steps.push(Step::Unlock(None));
            }
            steps
        });
        let style = if is_passive { Style::Passive } else { Style::Fence { continued: false } };
        Epoch { style, steps: steps.collect(), outcome: self.memory.clone() }
    }

    /// Calls on some of `rows`, each of which is a rank and an index there. Now and then one is an ordinary access.
    fn indexed_calls(
        &mut self,
        row: &Datatype,
        rows: &[(usize, usize)],
        verbs: &[Verb],
        is_passive: bool,
    ) -> Vec<Step> {
        let (mut steps, mut last) = (Vec::new(), None);
        for _ in 0..self.rng.usize(..5).min(rows.len()) {
            let verb = *pick(&mut self.rng, verbs);
            match (conflict(last, verb), is_passive) {
                (true, false) => continue,
                (true, true) => steps.push(Step::Flush(None)),
                (false, _) => {}
            }
            last = Some(verb);
            let most = *pick(&mut self.rng, &[1, 5, 100, 600]) / row.slots.len().min(20) + 1;
            let among = (*pick(&mut self.rng, &[3, usize::MAX, usize::MAX])).min(rows.len());
            let some = self.rng.choose_multiple(rows, among);
            let mut accesses: Vec<_> = (0..self.rng.usize(1..=most))
                .map(|_| {
                    let &&(rank, index) = pick(&mut self.rng, &some);
                    let datatypes = [row.clone(), row.clone(), row.clone()];
                    self.apply(verb, rank, index * row.span(), datatypes)
                })
                .collect();
            steps.push(match accesses.len() == 1 && self.rng.bool() {
                true => Step::Access(accesses.remove(0).into()),
                false => Step::Indexed(accesses),
            });
        }
        steps
    }

    fn zones(&mut self, rank: usize) -> Vec<Zone> {
        let len = self.memory[rank].len();
        let align = if self.single_intrinsic || self.rng.bool() { 16 } else { 1 };
        let mut cuts: Vec<_> =
            (0..self.rng.usize(..4)).map(|_| self.rng.usize(..=len) / align * align).collect();
        cuts.extend([0, len]);
        cuts.sort_unstable();
        let zone = |cut: &[usize]| Zone {
            rank,
            bytes: cut[0]..cut[1],
            element: *pick(&mut self.rng, &model::ELEMENTS),
        };
        cuts.windows(2).map(zone).filter(|zone| zone.bytes.len() >= zone.element.extent()).collect()
    }

    /// What the origins do in a zone during one epoch.
    fn uses(&mut self, zone: &Zone, is_passive: bool) -> Vec<(usize, Thread)> {
        let ranks = self.memory.len();
        let verb = match self.rng.u8(..4) {
            0 => Verb::Get,
            1 => Verb::Accumulate(*pick(&mut self.rng, model::operations(zone.element))),
            _ => return vec![(self.rng.usize(..ranks), self.sole_use(zone, is_passive))],
        };
        (0..self.rng.usize(..6))
            .map(|_| (self.rng.usize(..ranks), [self.access(zone, verb)].into()))
            .collect()
    }

    /// Any accesses. MPI orders atomic ones by itself; other conflicts need a flush.
    fn sole_use(&mut self, zone: &Zone, is_passive: bool) -> Thread {
        let (mut thread, mut last) = (Thread::new(), None);
        for _ in 0..self.rng.usize(1..8) {
            let op = *pick(&mut self.rng, model::operations(zone.element));
            let op = *pick(&mut self.rng, &[op, op, Op::Replace]);
            let swap = if zone.element.is_comparable() { Verb::CompareSwap } else { Verb::Put };
            let verbs = [
                Verb::Put,
                Verb::Get,
                Verb::Accumulate(op),
                Verb::GetAccumulate(op),
                Verb::GetAccumulate(Op::NoOp),
                swap,
            ];
            let verb = *pick(&mut self.rng, &verbs);
            let target = self.rng.bool().then_some(zone.rank);
            match (conflict(last, verb), is_passive) {
                (true, false) => continue,
                (true, true) if last == Some(Verb::Get) => {
                    thread.push_back(Step::FlushLocal(target))
                }
                (true, true) => thread.push_back(Step::Flush(target)),
                (false, _) => {}
            }
            thread.push_back(self.access(zone, verb));
            last = Some(verb);
            match self.rng.u8(..6) {
                0 if is_passive => thread.push_back(Step::FlushLocal(target)),
                1 if is_passive => thread.push_back(Step::Wait),
                _ => {}
            }
        }
        thread
    }

    fn access(&mut self, zone: &Zone, verb: Verb) -> Step {
        let Zone { rank, element, .. } = *zone;
        let room = zone.bytes.len() / element.extent();
        let is_single = verb == Verb::CompareSwap
            || self.single_intrinsic && !matches!(verb, Verb::Put | Verb::Get);
        let most = *pick(&mut self.rng, &[1, 6, 6, 100, 100, 2000]);
        let len = if is_single { 1 } else { self.rng.usize(1..=most.min(room)) };
        let mut datatype = |room| match is_single {
            true => Datatype::array(element, 1),
            false => Datatype::random(&mut self.rng, element, len, room),
        };
        let [target, origin, result] = [room, usize::MAX, usize::MAX].map(&mut datatype);
        // Accesses crowd at the start of a zone, so that they meet.
        let slack = room.saturating_sub(target.span() / element.extent());
        let slack = *pick(&mut self.rng, &[slack, slack.min(2)]);
        let start = zone.bytes.start + self.rng.usize(..=slack) * element.extent();
        Step::Access(self.apply(verb, rank, start, [target, origin, result]).into())
    }

    /// An access to the memory from byte `start` of a rank's window on, which the model then has applied.
    fn apply(
        &mut self,
        verb: Verb,
        rank: usize,
        start: usize,
        [target, origin, result]: [Datatype; 3],
    ) -> Access {
        let [origin, result] = [origin, result]
            .map(|datatype| Local { memory: self.noise(datatype.span()), datatype });
        let memory = &mut self.memory[rank][start..];
        let mut compare = memory[..target.element.extent()].to_vec();
        compare[0] ^= self.rng.u8(..2);
        let (offset, expected) = (start + target.base, result.memory.clone());
        let mut access = Access { verb, rank, offset, target, origin, compare, result, expected };
        model::apply(&mut access, memory);
        access
    }

    fn interleave(&mut self, mut threads: Vec<Thread>) -> Vec<Step> {
        let mut steps = Vec::new();
        while !threads.is_empty() {
            let index = self.rng.usize(..threads.len());
            steps.extend(threads[index].pop_front());
            if matches!(threads[index].front(), Some(Step::Wait)) {
                steps.extend(threads[index].pop_front());
            }
            threads.retain(|thread| !thread.is_empty());
        }
        steps
    }

    /// Under `lock_all`, or under one lock at a time.
    fn under_locks(&mut self, by_target: Vec<Vec<Thread>>) -> Vec<Step> {
        let mut spells: Vec<_> = match self.rng.bool() {
            true => vec![(None, by_target.into_iter().flatten().collect())],
            false => (0..).map(Some).zip(by_target).collect(),
        };
        self.rng.shuffle(&mut spells);
        let mut steps = Vec::new();
        for (target, threads) in spells {
            let kind = *pick(&mut self.rng, &[LockKind::Shared, LockKind::Exclusive]);
            steps.push(Step::Lock(target.map(|target| (target, kind))));
            steps.extend(self.interleave(threads));
            steps.push(Step::Unlock(target));
        }
        steps
    }
}
