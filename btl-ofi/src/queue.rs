//! Operations on their way through the rails.
//!
//! An operation that finds no room waits in the backlog of its route, behind the earlier ones. Routes
//! take turns after each poll of the completion queues, so a peer that is slow to connect or to
//! receive holds up no other.

use std::collections::VecDeque;

use osc_rdma::btl::{BtlError, PeerId, Token};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::{
    bulk::Bulk,
    fabric::{Completion, Context, Fault, Local, Rail, Request},
    registry::Operand,
};

/// `FI_ADDR_UNSPEC`: any source, or a rail that a peer lacks.
const UNSPECIFIED: u64 = u64::MAX;

/// The peer and the rail of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// `None` for a receive.
    pub peer: Option<PeerId>,
    /// The index of the rail.
    pub rail: usize,
}

/// Who is told when an operation ends.
#[derive(Clone, Copy, Debug)]
pub enum Owner {
    /// A receive into this buffer.
    Inbox(Operand),
    /// A send from this buffer, and the transfer that it is too.
    Outbox(PeerId, Operand, Option<Token>),
    /// A piece of the transfer with this index.
    Transfer(usize),
    /// A notice of bulk data, whose loss would only slow that.
    Nobody,
}

/// One call to the provider.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Operation {
    pub route: Route,
    pub request: Request,
    pub local: Local,
    pub owner: Owner,
}

/// A completion: the operation, unless the error belongs to none, and the bytes received.
pub type Ended = (Option<Operation>, Result<usize, Fault>);

/// The rails, the peers' addresses on them, and every operation that has not been reported yet.
pub struct Queue {
    /// Declared first: they must close before the contexts are freed.
    rails: Vec<Rail>,
    /// For each peer, its address on each rail.
    addresses: Vec<u64>,
    /// For each rail, how many more operations it may be given, receives aside.
    room: Vec<usize>,
    operations: Slab<Operation>,
    /// One for each index that `operations` has ever had.
    contexts: Vec<Context>,
    backlog: FxHashMap<Route, VecDeque<usize>>,
    /// The keys of `backlog`, in the order of their turns.
    turns: VecDeque<Route>,
    ended: VecDeque<Ended>,
    retries: u64,
    /// Where peers have to be kept polling.
    pub bulk: Option<Bulk>,
}

impl Queue {
    /// Gives each rail at most `depth` operations at a time.
    pub fn new(rails: Vec<Rail>, depth: usize) -> Self {
        Self {
            room: vec![depth; rails.len()],
            rails,
            addresses: Vec::new(),
            operations: Slab::new(),
            contexts: Vec::new(),
            backlog: FxHashMap::default(),
            turns: VecDeque::new(),
            ended: VecDeque::new(),
            retries: 0,
            bulk: None,
        }
    }

    /// The rails. Messages and atomics take the first.
    pub fn rails(&self) -> &[Rail] {
        &self.rails
    }

    /// As [`rails`](Self::rails).
    pub fn rails_mut(&mut self) -> &mut [Rail] {
        &mut self.rails
    }

    /// Learns a peer's name on each of its rails.
    pub fn add_peer(&mut self, names: &[Vec<u8>]) -> Result<PeerId, BtlError> {
        let peer = PeerId((self.addresses.len() / self.rails.len()) as u32);
        let addresses = (self.rails.iter_mut().enumerate())
            .map(|(index, rail)| names.get(index).map_or(Ok(UNSPECIFIED), |name| rail.insert(name)))
            .collect::<Result<Vec<_>, _>>()?;
        self.addresses.extend(addresses);
        Ok(peer)
    }

    /// How many rails lead to a peer.
    pub fn rails_to(&self, peer: PeerId) -> usize {
        let leads = |&rail: &usize| self.address(Route { peer: Some(peer), rail }) != UNSPECIFIED;
        (0..self.rails.len()).take_while(leads).count()
    }

    fn address(&self, route: Route) -> u64 {
        route.peer.map_or(UNSPECIFIED, |peer| {
            self.addresses[peer.0 as usize * self.rails.len() + route.rail]
        })
    }

    /// Sends a short message at once and with no completion, if that can be done.
    pub fn inject(&mut self, route: Route, message: &[u8]) -> bool {
        let address = self.address(route);
        !self.backlog.contains_key(&route) && self.rails[route.rail].inject(message, address)
    }

    /// Starts an operation, now or later. It will come out of [`next_ended`](Self::next_ended) once.
    ///
    /// # Safety
    /// Its operand must stay valid and registered, and serve nothing else, until then.
    pub unsafe fn submit(&mut self, operation: Operation) {
        self.announce(operation, Bulk::begin);
        let index = self.operations.insert(operation);
        if index == self.contexts.len() {
            self.contexts.push(Context::new(index));
        }
        if self.backlog.contains_key(&operation.route) || !self.post(index) {
            self.retries += 1;
            let waiting = self.backlog.entry(operation.route).or_insert_with(|| {
                self.turns.push_back(operation.route);
                VecDeque::new()
            });
            waiting.push_back(index);
        }
    }

    /// Tells the peer, if need be, that a long operation begins or has ended.
    #[inline]
    fn announce(&mut self, operation: Operation, count: fn(&mut Bulk, PeerId) -> Option<Local>) {
        if let (Some(bulk), Some(peer)) = (&mut self.bulk, operation.route.peer)
            && bulk.is_long(operation.request, operation.local.span.len())
            && let Some(local) = count(bulk, peer)
        {
            let (route, owner) = (Route { rail: 0, ..operation.route }, Owner::Nobody);
            // SAFETY: a notice never changes, and outlives the endpoints.
            unsafe { self.submit(Operation { route, request: Request::Send, local, owner }) };
        }
    }

    /// Returns false if the operation has to wait.
    fn post(&mut self, index: usize) -> bool {
        let Operation { route, request, local, .. } = self.operations[index];
        let (address, needs) = (self.address(route), usize::from(route.peer.is_some()));
        if self.room[route.rail] < needs {
            return false;
        }
        // SAFETY: `submit`'s caller vouches for the operand, and the context is this operation's alone.
        match unsafe { self.rails[route.rail].post(request, local, address, &self.contexts[index]) }
        {
            Ok(true) => self.room[route.rail] -= needs,
            Ok(false) => return false,
            Err(fault) => self.ended.push_back((Some(self.operations.remove(index)), Err(fault))),
        }
        true
    }

    /// Polls each completion queue once, then gives each waiting route a turn.
    pub fn progress(&mut self) {
        for (rail, room) in self.rails.iter_mut().zip(&mut self.room) {
            rail.poll(|Completion { index, outcome }| {
                let operation = index.and_then(|index| self.operations.try_remove(index));
                *room += usize::from(operation.is_some_and(|ended| ended.route.peer.is_some()));
                self.ended.push_back((operation, outcome));
            });
        }
        if self.has_backlog() {
            self.retry();
        }
    }

    fn retry(&mut self) {
        for _ in 0..self.turns.len() {
            let Some(route) = self.turns.pop_front() else { break };
            let mut waiting = self.backlog.remove(&route).unwrap_or_default();
            while waiting.front().is_some_and(|&index| self.post(index)) {
                waiting.pop_front();
            }
            if !waiting.is_empty() {
                self.backlog.insert(route, waiting);
                self.turns.push_back(route);
            }
        }
        // The first route may have filled the transmit queue, so another one starts the next round.
        self.turns.rotate_left(self.turns.len().min(1));
    }

    /// The next operation that is over.
    pub fn next_ended(&mut self) -> Option<Ended> {
        let ended = self.ended.pop_front()?;
        if let Some(operation) = ended.0 {
            self.announce(operation, Bulk::end);
        }
        Some(ended)
    }

    /// Whether [`next_ended`](Self::next_ended) has something.
    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Whether any operation waits for room.
    pub fn has_backlog(&self) -> bool {
        !self.turns.is_empty()
    }

    /// How many operations have had to wait for room.
    pub fn retries(&self) -> u64 {
        self.retries
    }
}
