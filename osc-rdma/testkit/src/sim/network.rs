//! What the ranks of one simulated BTL share, and the levers that tests pull.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::SeqCst},
};

use fastrand::Rng;
use osc_rdma::{
    btl::{AtomicKind, BtlError, Key, Reach, RemoteSlice, Token, Wakeup},
    memory::Span,
    reduce::Element,
};

use super::{Behavior, doorbell::Doorbell};
use crate::Scaffolding;

/// Something that goes wrong for one rank, from when it is injected until it is mended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// Its driver offers nothing.
    NoOffer,
    /// Its driver fails to open.
    Open,
    /// Its driver fails to open the first of its two offers.
    FirstOffer,
    /// Its registrations fail.
    Registration,
    /// It may lock no more memory, so its registrations fail, and so do its transfers that are not buffered.
    LockedMemory,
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
        let cause = format!("simulated {self:?} fault");
        if self == Self::LockedMemory {
            BtlError::Unregistered(cause)
        } else {
            BtlError::Failed(cause)
        }
    }
}

/// What one rank has done with a BTL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// How many interfaces it has open: one for each worker.
    pub interfaces: usize,
    /// The offer that it opened last.
    pub offer: &'static str,
    /// The messages that it has sent.
    pub messages: usize,
    /// Their bytes.
    pub bytes: usize,
    /// Those that it has read from the program's buffers.
    pub gathered: usize,
    /// The writes and reads that it has started.
    pub transfers: usize,
    /// The bytes of the longest.
    pub longest_transfer: usize,
    /// The atomics that it has started.
    pub atomics: usize,
    /// The most of them that were under way at once.
    pub overlapping_atomics: usize,
    /// The peers that it has sent anything to.
    pub connections: usize,
    /// The registrations that it holds.
    pub registrations: usize,
    /// What waits for it to poll.
    pub pending: usize,
    /// The bytes of the messages among that, and the most that there have been.
    pub arrived: usize,
    /// See `arrived`.
    pub most_arrived: usize,
}

pub(super) struct Transfer {
    pub owner: usize,
    pub remote: Vec<RemoteSlice>,
    pub local: Vec<Span>,
    pub action: Action,
}

pub(super) enum Action {
    Write,
    /// With the copy of its source.
    BufferedWrite(Vec<u8>),
    Read,
    Atomic {
        kind: AtomicKind,
        element: Element,
        operand: Vec<u8>,
        compare: Vec<u8>,
    },
}

/// A step that is taken when its interface is polled.
pub(super) enum Item {
    Depart {
        to: usize,
        bytes: Vec<u8>,
    },
    /// A message whose tail has yet to be read.
    Gather {
        to: usize,
        bytes: Vec<u8>,
        tail: Span,
        token: Token,
    },
    Arrive(Vec<u8>),
    Start(Token, Transfer),
    End(Token, Result<(), BtlError>),
    Lost(usize),
}

pub(super) struct Region {
    pub base: u64,
    pub memory: Span,
}

/// One open BTL of a rank. Interfaces are numbered in the order in which all ranks have opened them.
pub(super) struct Interface {
    pub rank: usize,
    pub host: u64,
    pub offer: &'static str,
    pub is_open: bool,
    pub bell: Arc<Doorbell>,
    /// Each item with the polls that it still has to wait.
    pub queue: VecDeque<(u16, Item)>,
    /// One bit for each interface that it has added.
    pub known: Vec<u64>,
    pub connected: HashSet<usize>,
    pub regions: HashMap<Key, Region>,
}

impl Interface {
    pub fn knows(&self, peer: usize) -> bool {
        self.known.get(peer / 64).is_some_and(|bits| bits >> (peer % 64) & 1 == 1)
    }
}

type Tamper = Box<dyn FnMut(&mut Vec<u8>) + Send>;

pub(super) struct State {
    pub rng: Rng,
    pub behavior: Behavior,
    pub interfaces: Vec<Interface>,
    /// By rank. What its interfaces show by themselves is left at zero.
    counts: HashMap<usize, Counts>,
    /// By rank, its places among the first `indexed` interfaces.
    by_rank: HashMap<usize, Vec<usize>>,
    indexed: usize,
    /// How many bits of a registration's base and key are random.
    random_bits: (u32, u32),
    pub faults: HashSet<(usize, Fault)>,
    /// By sender.
    pub tampers: HashMap<usize, Tamper>,
}

impl State {
    pub fn counts(&mut self, rank: usize) -> &mut Counts {
        self.counts.entry(rank).or_default()
    }

    pub fn check(&self, rank: usize, fault: Fault) -> Result<(), BtlError> {
        if self.faults.contains(&(rank, fault)) { Err(fault.error()) } else { Ok(()) }
    }

    pub fn new_base_and_key(&mut self) -> (u64, Key) {
        let (base, key) = self.random_bits;
        (self.rng.u64(..1 << base), Key((self.rng.u128(..) >> (128 - key)).to_le_bytes()))
    }

    pub fn refuses(&mut self) -> bool {
        self.rng.u8(..100) < self.behavior.refusals
    }

    pub fn enqueue(&mut self, interface: usize, item: Item) {
        // A straggler outlasts its sender's turn on the core, so that other ranks can overtake it.
        let odds = if matches!(item, Item::Start(..)) { 2 } else { 32 };
        let factor = if self.rng.u8(..odds) == 0 { 32 } else { 1 };
        let delay = factor * u16::from(self.rng.u8(..=self.behavior.delay));
        if let Item::Arrive(bytes) = &item {
            let counts = self.counts(self.interfaces[interface].rank);
            counts.arrived += bytes.len();
            counts.most_arrived = counts.most_arrived.max(counts.arrived);
        }
        let Interface { queue, bell, .. } = &mut self.interfaces[interface];
        queue.push_back((delay, item));
        bell.pending.store(queue.len(), SeqCst);
        bell.ring(Wakeup::Traffic);
    }

    /// Lets a poll go by, and takes an item whose time has come.
    pub fn next_due(&mut self, interface: usize) -> Option<Item> {
        let rank = self.interfaces[interface].rank;
        self.check(rank, Fault::Pause).ok()?;
        let is_congested = self.check(rank, Fault::Congestion).is_err();
        let is_due = |(delay, item): &(u16, Item)| {
            *delay == 0 && !(is_congested && matches!(item, Item::Start(..)))
        };
        let Interface { queue, bell, .. } = &mut self.interfaces[interface];
        let Some(due) = queue.iter().position(is_due) else {
            queue.iter_mut().for_each(|(delay, _)| *delay = delay.saturating_sub(1));
            return None;
        };
        bell.pending.store(queue.len() - 1, SeqCst);
        let (_, item) = queue.remove(due)?;
        if let Item::Arrive(bytes) = &item {
            self.counts(rank).arrived -= bytes.len();
        }
        Some(item)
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
        let (interfaces, counts, by_rank, indexed, faults, tampers) = Default::default();
        let state = State {
            rng: Rng::with_seed(seed),
            behavior,
            interfaces,
            counts,
            by_rank,
            indexed,
            random_bits: (62, 128),
            faults,
            tampers,
        };
        Self { name, reach, behavior, state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        Locked { state, _scaffolding: Scaffolding::enter() }
    }

    /// What `rank` has done so far.
    pub fn counts(&self, rank: usize) -> Counts {
        let mut state = self.lock();
        let mut counts = *state.counts(rank);
        let State { interfaces, by_rank, indexed, .. } = &mut *state;
        for (index, interface) in interfaces.iter().enumerate().skip(*indexed) {
            by_rank.entry(interface.rank).or_default().push(index);
        }
        *indexed = interfaces.len();
        for interface in by_rank.get(&rank).into_iter().flatten().map(|&index| &interfaces[index]) {
            counts.interfaces += usize::from(interface.is_open);
            counts.offer = interface.offer;
            counts.connections += interface.connected.len();
            counts.registrations += interface.regions.len();
            counts.pending += interface.queue.len();
        }
        counts
    }

    /// Registers as verbs does: at a virtual address, with a key of 32 bits for each of up to four rails.
    pub fn register_as_verbs(&self, rails: u32) {
        self.lock().random_bits = (47, 32 * rails);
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

    /// Delivers a message from nowhere to the first interface of a rank.
    pub fn forge(&self, to: usize, bytes: Vec<u8>) {
        let mut state = self.lock();
        let first = state.interfaces.iter().position(|interface| interface.rank == to);
        state.enqueue(first.expect("the rank has opened its BTL"), Item::Arrive(bytes));
    }
}
