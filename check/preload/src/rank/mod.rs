//! All that this rank knows, under one lock. Nothing here calls MPI or waits for the dynamic loader.

mod epochs;
mod findings;
mod memory;
mod operations;
mod order;
mod sampling;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use rsrdma_check::{Access, Actors, History, Intervals, Slot, Summary, Suppressions};
use rsrdma_check_layer::WindowId;
use rustc_hash::FxHashMap;

pub use self::{
    epochs::{Part, Window},
    memory::Region,
    operations::{Issue, Level, Signal},
    order::Key,
};
use crate::{lock, thread::Thread};

pub struct Rank {
    /// Its rank in `MPI_COMM_WORLD`.
    pub own: u32,
    actors: Actors,
    /// The actor whose ticks stand for the effects that other ranks can observe.
    signals: Slot,
    order: order::Objects,
    pub windows: FxHashMap<WindowId, Window>,
    /// The windows whose words the program may be polling by loads, the latest first.
    polled: VecDeque<WindowId>,
    /// Window memory, by its addresses here.
    regions: Intervals<WindowId, Region>,
    blocks: memory::Blocks,
    pending: operations::Pending,
    history: History,
    /// Complete accesses to other ranks' memory, by owner.
    pub outbox: BTreeMap<u32, Vec<Access>>,
    sampling: sampling::Sampling,
    findings: findings::Findings,
    pub summary: Summary,
}

static RANK: Mutex<Option<Rank>> = Mutex::new(None);
static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);

/// Whether the checker runs: from `MPI_Init` to `MPI_Finalize`, and not in a forked child.
#[inline]
pub fn is_active() -> bool {
    IS_ACTIVE.load(SeqCst)
}

/// Whether `MPI_Init` has been seen. The checker's own window is made after that, and before it runs.
pub fn has_started() -> bool {
    HAS_STARTED.load(SeqCst)
}

pub fn note_start() {
    HAS_STARTED.store(true, SeqCst);
}

pub fn start(own: usize, ranks: usize, suppressions: Suppressions) {
    let mut actors = Actors::new(own, ranks);
    *lock(&RANK) = Some(Rank {
        own: own as u32,
        signals: actors.start(&Default::default()).expect("a rank has more than one slot"),
        actors,
        order: Default::default(),
        windows: Default::default(),
        polled: Default::default(),
        regions: Default::default(),
        blocks: Default::default(),
        pending: Default::default(),
        history: Default::default(),
        outbox: Default::default(),
        sampling: Default::default(),
        findings: findings::Findings::new(suppressions),
        summary: Default::default(),
    });
    IS_ACTIVE.store(true, SeqCst);
}

/// A forked child may have inherited the lock from another thread, so it only looks away.
pub extern "C" fn deactivate() {
    IS_ACTIVE.store(false, SeqCst);
}

/// Ends the checking, and gives its results.
pub fn finish() -> Summary {
    deactivate();
    let Some(mut rank) = lock(&RANK).take() else { return Summary::default() };
    rank.summary.counts.late = rank.history.late;
    std::mem::take(&mut rank.summary)
}

/// Runs `body`, if the checker runs. The thread must be [inside](Thread::inside).
pub fn with<T>(body: impl FnOnce(&mut Rank) -> T) -> Option<T> {
    is_active().then(|| lock(&RANK).as_mut().map(body))?
}

impl Rank {
    /// Notes what goes unwatched.
    pub fn note_gap(&mut self, gap: &str) {
        if !self.summary.gaps.contains(gap) {
            self.summary.gaps.insert(gap.into());
        }
    }

    fn slot_of(&mut self, thread: &Thread) -> Slot {
        thread.slot().unwrap_or_else(|| self.become_actor(thread, &Default::default()))
    }
}
