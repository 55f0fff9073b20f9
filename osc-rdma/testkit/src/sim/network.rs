//! What the processes of one simulated BTL share, and the levers that tests pull.

use std::{
    collections::{HashMap, HashSet},
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::SeqCst},
};

use fastrand::Rng;
use osc_rdma::{
    btl::{BtlError, Key, Reach, Token, Wakeup},
    memory::Span,
};

use super::{Behavior, btl::Transfer, watch::Doorbell};
use crate::Scaffolding;

/// Something that goes wrong for one rank, from when it is injected until it is mended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// Its driver offers nothing.
    NoOffer,
    /// Its driver fails to open.
    Open,
    /// Its registrations fail.
    Registration,
    /// Its transfers are accepted, and end in an error.
    Transfer,
    /// Its messages are lost, and it is told so.
    Link,
    /// Its transfers do not start for now.
    Congestion,
    /// Nothing reaches it for now.
    Pause,
}

impl Fault {
    pub(super) fn error(self) -> BtlError {
        BtlError::Failed(format!("simulated {self:?} fault"))
    }
}

/// What one rank has done with a BTL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Whether it has opened it.
    pub is_open: bool,
    /// The messages that it has sent.
    pub messages: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The writes and reads that it has started.
    pub transfers: usize,
    /// The atomics that it has started.
    pub atomics: usize,
    /// The peers that it has sent anything to.
    pub connections: usize,
    /// The registrations that it holds.
    pub registrations: usize,
    /// What waits for it to poll.
    pub pending: usize,
}

/// A step that is taken when its process polls.
pub(super) enum Item {
    Depart { to: usize, bytes: Vec<u8> },
    Arrive(Vec<u8>),
    Start(Token, Transfer),
    End(Token, Result<(), BtlError>),
    Lost(usize),
}

pub(super) struct Region {
    pub base: u64,
    pub memory: Span,
}

pub(super) struct Process {
    pub host: u64,
    pub bell: Arc<Doorbell>,
    /// Each item with the polls that it still has to wait.
    pub queue: Vec<(u16, Item)>,
    /// One bit for each rank that it has added.
    pub known: Vec<u64>,
    pub connected: HashSet<usize>,
    pub regions: HashMap<Key, Region>,
    pub counts: Counts,
}

impl Process {
    pub fn knows(&self, rank: usize) -> bool {
        self.known.get(rank / 64).is_some_and(|bits| bits >> (rank % 64) & 1 == 1)
    }
}

type Tamper = Box<dyn FnMut(&mut Vec<u8>) + Send>;

pub(super) struct State {
    pub rng: Rng,
    pub behavior: Behavior,
    /// By rank.
    pub processes: HashMap<usize, Process>,
    pub faults: HashSet<(usize, Fault)>,
    /// By sender.
    pub tampers: HashMap<usize, Tamper>,
}

impl State {
    pub fn process(&mut self, rank: usize) -> &mut Process {
        self.processes.get_mut(&rank).expect("the rank has opened its BTL")
    }

    pub fn check(&self, rank: usize, fault: Fault) -> Result<(), BtlError> {
        if self.faults.contains(&(rank, fault)) { Err(fault.error()) } else { Ok(()) }
    }

    pub fn refuses(&mut self) -> bool {
        self.rng.u8(..100) < self.behavior.refusals
    }

    pub fn enqueue(&mut self, rank: usize, item: Item) {
        // A straggler outlasts its sender's turn on the core, so that other ranks can overtake it.
        let odds = if matches!(item, Item::Start(..)) { 2 } else { 32 };
        let factor = if self.rng.u8(..odds) == 0 { 32 } else { 1 };
        let delay = factor * u16::from(self.rng.u8(..=self.behavior.delay));
        let process = self.process(rank);
        process.queue.push((delay, item));
        process.bell.pending.store(process.queue.len(), SeqCst);
        process.bell.ring(Wakeup::Traffic);
    }

    /// Lets a poll go by, and takes an item whose time has come.
    pub fn next_due(&mut self, rank: usize) -> Option<Item> {
        self.check(rank, Fault::Pause).ok()?;
        let is_congested = self.check(rank, Fault::Congestion).is_err();
        let is_due = |(delay, item): &(u16, Item)| {
            *delay == 0 && !(is_congested && matches!(item, Item::Start(..)))
        };
        let Process { queue, bell, .. } = self.process(rank);
        let Some(due) = queue.iter().position(is_due) else {
            queue.iter_mut().for_each(|(delay, _)| *delay = delay.saturating_sub(1));
            return None;
        };
        bell.pending.store(queue.len() - 1, SeqCst);
        Some(queue.remove(due).1)
    }
}

pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    _scaffolding: Scaffolding,
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// One simulated BTL, over all ranks.
#[derive(Clone)]
pub struct Network {
    pub(super) name: &'static str,
    pub(super) reach: Reach,
    pub(super) behavior: Behavior,
    state: Arc<Mutex<State>>,
}

impl Network {
    pub(super) fn new(name: &'static str, reach: Reach, behavior: Behavior, seed: u64) -> Self {
        let (processes, faults, tampers) = Default::default();
        let state = State { rng: Rng::with_seed(seed), behavior, processes, faults, tampers };
        Self { name, reach, behavior, state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        Locked { state, _scaffolding: Scaffolding::enter() }
    }

    /// What `rank` has done so far.
    pub fn counts(&self, rank: usize) -> Counts {
        self.lock().processes.get(&rank).map_or_else(Counts::default, |process| Counts {
            connections: process.connected.len(),
            registrations: process.regions.len(),
            pending: process.queue.len(),
            ..process.counts
        })
    }

    /// Makes something go wrong for `rank`.
    pub fn inject(&self, rank: usize, fault: Fault) {
        self.lock().faults.insert((rank, fault));
    }

    /// Undoes [`inject`](Self::inject).
    pub fn mend(&self, rank: usize, fault: Fault) {
        self.lock().faults.remove(&(rank, fault));
    }

    /// Shows `tamper` each message that `rank` sends from now on.
    pub fn tamper(&self, rank: usize, tamper: impl FnMut(&mut Vec<u8>) + Send + 'static) {
        self.lock().tampers.insert(rank, Box::new(tamper));
    }

    /// Delivers a message from nowhere.
    pub fn forge(&self, to: usize, bytes: Vec<u8>) {
        self.lock().enqueue(to, Item::Arrive(bytes));
    }
}
