//! The counts of one window. Every call is counted here, exactly.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    ptr,
};

use rsrdma_source::Stack;
use rustc_hash::FxHashMap;

use super::{Call, Habits, Operation, Outcome, Program, SMALL, objects::Objects};
use crate::format::{Habit, Row, Totals, Windows};

/// A name that is compared by its address, which is faster. The report joins equal names anyway.
#[derive(Clone, Copy, Eq)]
struct Literal(&'static str);

impl PartialEq for Literal {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Hash for Literal {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

type RowKey = (Literal, Option<(Literal, u64)>);

/// The sums of one window, or of several.
#[derive(Clone, Default)]
pub(super) struct Counts {
    pub stack: Stack,
    pub windows: u64,
    rows: FxHashMap<RowKey, Totals>,
    habits: BTreeMap<Habit, Totals>,
    pub locks: BTreeMap<u32, Totals>,
}

impl Counts {
    pub fn new(stack: Stack) -> Self {
        Self { stack, windows: 1, ..Self::default() }
    }

    pub fn nanos(&self) -> u64 {
        self.rows.values().map(|totals| totals.nanos).sum()
    }

    #[inline]
    pub fn add_call(&mut self, call: &'static str, by: Option<Operation>, totals: Totals) {
        let transfer = by.map(|by| (Literal(by.protocol), by.bytes.next_power_of_two()));
        *self.rows.entry((Literal(call), transfer)).or_default() += totals;
    }

    /// Counts the time that this one window took to make and to free as a habit.
    pub fn blame_remaking(&mut self) {
        let starts = ["MPI_Win_allocate", "MPI_Win_create", "MPI_Win_free"];
        let is_blamed = |call: &str| starts.iter().any(|start| call.starts_with(start));
        let rows = self.rows.iter().filter(|((call, _), _)| is_blamed(call.0));
        let nanos = rows.map(|(_, totals)| totals.nanos).sum();
        self.habits.insert(Habit::RemadeWindow, Totals { calls: 1, nanos, ..Totals::default() });
    }

    pub fn add(&mut self, other: Self) {
        if self.windows == 0 {
            self.stack = other.stack;
        }
        self.windows += other.windows;
        other.rows.into_iter().for_each(|(key, more)| *self.rows.entry(key).or_default() += more);
        other
            .habits
            .into_iter()
            .for_each(|(key, more)| *self.habits.entry(key).or_default() += more);
        other.locks.into_iter().for_each(|(key, more)| *self.locks.entry(key).or_default() += more);
    }

    pub fn into_record(self, name: String, objects: &mut Objects) -> Windows {
        let Self { stack, windows: count, rows, habits, locks } = self;
        let row = |((call, transfer), totals): (RowKey, _)| Row {
            call: call.0.into(),
            transfer: transfer.map(|(protocol, size)| (protocol.0.into(), size)),
            totals,
        };
        let stack = objects.encode(&stack);
        Windows { name, stack, count, rows: rows.into_iter().map(row).collect(), habits, locks }
    }
}

/// The operations that a flush would have to complete.
#[derive(Clone, Copy, Default)]
struct Pending {
    count: u64,
    /// The one that it is likely to wait for, with its target: the largest.
    slowest: Option<(Operation, usize)>,
}

impl Pending {
    #[inline]
    fn add(&mut self, operation: Operation, count: u64, target: usize) {
        if self.slowest.is_none_or(|(slowest, _)| operation.bytes >= slowest.bytes) {
            self.slowest = Some((operation, target));
        }
        self.count += count;
    }
}

pub(super) struct Target {
    /// Its rank in the job.
    pub rank: Option<u32>,
    pub totals: Totals,
    pending: Pending,
    /// The value of [`Calls::flushes_of_all`] for which `pending` holds.
    pending_since: u64,
}

/// Turns the calls on one window into counts.
#[derive(Default)]
pub(super) struct Calls {
    pub counts: Counts,
    /// By their ranks in the window.
    pub targets: FxHashMap<usize, Target>,
    pending: Pending,
    flushes_of_all: u64,
}

impl Calls {
    #[inline]
    pub fn target(&mut self, rank: usize, program: &impl Program) -> &mut Target {
        let target = self.targets.entry(rank).or_insert_with(|| Target {
            rank: program.job_rank(rank),
            totals: Totals::default(),
            pending: Pending::default(),
            pending_since: 0,
        });
        if target.pending_since != self.flushes_of_all {
            (target.pending, target.pending_since) = (Pending::default(), self.flushes_of_all);
        }
        target
    }

    /// Counts a mapped operation, but no time.
    #[inline]
    pub fn count_untimed(
        &mut self,
        name: &'static str,
        operation: Operation,
        target: usize,
        program: &impl Program,
    ) {
        let totals =
            Totals { calls: 1, operations: 1, bytes: operation.bytes, ..Totals::default() };
        self.target(target, program).totals += totals;
        self.counts.add_call(name, Some(operation), totals);
    }

    /// Counts rows, but not their call.
    pub fn count_rows(
        &mut self,
        name: &'static str,
        (row, operations): (Operation, u64),
        target: usize,
        program: &impl Program,
    ) {
        let totals = Totals { operations, bytes: operations * row.bytes, ..Totals::default() };
        self.start(row, totals, target, program);
        self.counts.add_call(name, Some(row), totals);
        if row.is_private {
            *self.counts.habits.entry(Habit::PrivateMemory).or_default() += totals;
        }
    }

    #[inline]
    fn start(&mut self, operation: Operation, totals: Totals, rank: usize, program: &impl Program) {
        let target = self.target(rank, program);
        target.totals += totals;
        // A mapped operation leaves a flush nothing to wait for.
        if !operation.is_mapped {
            target.pending.add(operation, totals.operations, rank);
            self.pending.add(operation, totals.operations, rank);
        }
    }

    /// Counts a call that has returned, and says which habits it shows.
    #[inline]
    pub fn count(
        &mut self,
        call: Call,
        nanos: u64,
        outcome: Outcome,
        program: &impl Program,
    ) -> Habits {
        let mut totals = Totals { calls: 1, nanos, waiting: nanos, ..Totals::default() };
        let mut habits = Habits::default();
        let mut note = |counts: &mut Counts, habit, totals| {
            habits.insert(habit);
            *counts.habits.entry(habit).or_default() += totals;
        };
        let mut cause = None;
        match outcome {
            Outcome::Started { operation, target, rebuilt_datatype } => {
                totals = Totals { operations: 1, bytes: operation.bytes, waiting: 0, ..totals };
                if let Some(nanos) = rebuilt_datatype {
                    note(&mut self.counts, Habit::RebuiltDatatype, Totals { nanos, ..totals });
                }
                if operation.is_one_of_many {
                    note(&mut self.counts, Habit::OneByOne, totals);
                }
                self.start(operation, totals, target, program);
                cause = Some(operation);
            }
            Outcome::StartedRows { operation, target } => {
                totals.waiting = 0;
                self.target(target, program).totals += totals;
                cause = Some(operation);
            }
            Outcome::Flushed { is_local } => {
                let Pending { count, slowest } = self.flush(call.target, is_local, program);
                if let Some((operation, target)) = slowest {
                    self.target(target, program).totals += totals;
                    let is_waited_for = operation.fetches || !is_local;
                    if count == 1 && operation.bytes <= SMALL && is_waited_for {
                        note(&mut self.counts, Habit::RoundTrip, totals);
                    }
                    cause = Some(operation);
                }
            }
            Outcome::EndedEpoch => _ = self.flush(None, false, program),
            Outcome::AwaitedLock { target } => {
                if let Some(rank) = self.target(target, program).rank {
                    *self.counts.locks.entry(rank).or_default() += totals;
                }
            }
            Outcome::Synchronised => {}
            Outcome::Other => totals.waiting = 0,
        }
        if cause.is_some_and(|operation| operation.is_private) {
            note(&mut self.counts, Habit::PrivateMemory, totals);
        }
        self.counts.add_call(call.name, cause, totals);
        habits
    }

    /// What a flush of one rank, or of all, found. A local flush leaves what only writes to the next.
    #[inline]
    fn flush(&mut self, rank: Option<usize>, is_local: bool, program: &impl Program) -> Pending {
        let found = rank.map_or(self.pending, |rank| self.target(rank, program).pending);
        if is_local && found.slowest.is_some_and(|(operation, _)| !operation.fetches) {
            return found;
        }
        match rank {
            Some(rank) if found.count < self.pending.count => {
                self.pending.count -= found.count;
                self.target(rank, program).pending = Pending::default();
            }
            _ => {
                (self.pending, self.flushes_of_all) = (Pending::default(), self.flushes_of_all + 1)
            }
        }
        found
    }
}
