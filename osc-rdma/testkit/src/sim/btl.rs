//! One worker's end of a simulated BTL.

use std::{ptr::NonNull, sync::Arc};

use osc_rdma::{
    btl::{
        Armed, Atomic, AtomicKind, Btl, BtlError, Capabilities, Driver, Event, Offers, Offload,
        PeerId, Posted, Reach, Registration, RemoteSlice, Token, WaitObject, Wakeup,
    },
    cpu,
    memory::Span,
    range_lock::RangeLocks,
    reduce::{Element, Op, Reduction},
};

use crate::Scaffolding;

use super::{
    Fault, Network,
    doorbell::Doorbell,
    network::{Action, Interface, Item, Locked, Region, State, Transfer},
    scheduler::record,
};

const OFFERS: [&str; 2] = ["first", "second"];

/// What fills memory that nobody may count on.
const SPOILED: u8 = 0xdb;

pub(super) struct SimDriver {
    pub network: Network,
    pub rank: usize,
    pub host: u64,
}

impl Driver for SimDriver {
    fn name(&self) -> &'static str {
        self.network.name
    }

    fn reach(&self) -> Reach {
        self.network.reach
    }

    fn offers(&mut self) -> Offers {
        match self.network.lock().check(self.rank, Fault::NoOffer) {
            Ok(()) => Offers { usable: OFFERS.map(String::from).into(), refused: Vec::new() },
            Err(cause) => Offers { usable: Vec::new(), refused: vec![cause.to_string()] },
        }
    }

    fn open(&mut self, choice: &str) -> Result<Box<dyn Btl>, BtlError> {
        let offer = OFFERS.into_iter().find(|&offer| offer == choice).expect("it was offered");
        let (mut state, rank, host) = (self.network.lock(), self.rank, self.host);
        state.check(rank, Fault::Open)?;
        if offer == OFFERS[0] {
            state.check(rank, Fault::FirstOffer)?;
        }
        let (index, bell) =
            (state.interfaces.len(), Arc::new(Doorbell::new(state.behavior.wakeup)));
        let (queue, known, connected, regions) = Default::default();
        state.interfaces.push(Interface {
            rank,
            host,
            offer,
            is_open: true,
            bell: bell.clone(),
            queue,
            known,
            connected,
            regions,
        });
        Ok(Box::new(SimBtl {
            network: self.network.clone(),
            rank,
            index,
            address: format!("{}:{index}", self.network.name),
            // Without these bits, the peers' numbers differ in two bytes at most. A real BTL counts them up.
            salt: state.rng.u32(..) & !0xc000,
            bell,
            reserved: None,
            delivered: Vec::new(),
        }))
    }
}

struct SimBtl {
    network: Network,
    rank: usize,
    /// Its place among the network's interfaces.
    index: usize,
    address: String,
    /// Makes its peer numbers useless to any other.
    salt: u32,
    bell: Arc<Doorbell>,
    reserved: Option<(usize, Vec<u8>)>,
    delivered: Vec<u8>,
}

/// The bytes of some spans.
///
/// # Safety
/// They must be readable.
unsafe fn gather(spans: &[Span]) -> Vec<u8> {
    let _scaffolding = Scaffolding::enter();
    let mut bytes = Vec::<u8>::with_capacity(spans.iter().map(|span| span.len()).sum());
    for span in spans {
        // SAFETY: the caller's promise, and there is room.
        unsafe {
            bytes.as_mut_ptr().add(bytes.len()).copy_from(span.start(), span.len());
            bytes.set_len(bytes.len() + span.len());
        }
    }
    bytes
}

/// Fills some spans with as many bytes.
///
/// # Safety
/// They must be writable.
unsafe fn scatter(mut bytes: &[u8], spans: &[Span]) {
    for span in spans {
        let part = bytes.split_off(..span.len()).expect("the lengths were checked");
        // SAFETY: the caller's promise.
        unsafe { span.start().copy_from(part.as_ptr(), part.len()) };
    }
}

impl Transfer {
    /// The memory behind the remote operands, or `None` if its owner has shut down.
    fn resolve(&self, state: &mut State) -> Option<Vec<Span>> {
        let Interface { rank: owner, is_open, regions, .. } = &state.interfaces[self.owner];
        let resolve = |remote: &RemoteSlice| {
            let region = regions.get(&remote.key());
            let region = region.unwrap_or_else(|| panic!("rank {owner} has no key for {remote:?}"));
            let memory = region
                .memory
                .slice(remote.address().wrapping_sub(region.base) as usize, remote.len());
            memory
                .unwrap_or_else(|| panic!("{remote:?} is outside its registration at rank {owner}"))
        };
        is_open.then(|| self.remote.iter().map(resolve).collect())
    }

    fn len(&self) -> usize {
        self.remote.iter().map(RemoteSlice::len).sum()
    }

    fn carry_out(self, state: &mut State, rank: usize) -> Result<(), BtlError> {
        state.check(rank, Fault::Transfer)?;
        let there =
            self.resolve(state).ok_or_else(|| BtlError::Failed("the peer is gone".into()))?;
        let (remote, local, len) = (there[0].start(), self.local[0].start(), self.len());
        record("transfer", len);
        // The fabric knows nothing of a window's locks.
        let locks = RangeLocks::default();
        // SAFETY: the remote memory is registered, the local memory is lent until the transfer's event,
        // and `start` and `atomic` have checked the lengths of the operands.
        unsafe {
            match self.action {
                Action::Write => scatter(&gather(&self.local), &there),
                Action::BufferedWrite(bytes) => scatter(&bytes, &there),
                Action::Read => scatter(&gather(&there), &self.local),
                Action::Atomic { kind: AtomicKind::CompareSwap, operand, compare, .. } => {
                    cpu::compare_and_swap(
                        remote,
                        0,
                        &locks,
                        operand.as_ptr(),
                        compare.as_ptr(),
                        local,
                        len,
                    );
                }
                Action::Atomic {
                    kind: AtomicKind::Update(op) | AtomicKind::Fetch(op),
                    element,
                    operand,
                    ..
                } => {
                    let reduction = Reduction::new(op, Some(element)).expect("a legal operation");
                    let result = NonNull::new(local).filter(|_| !self.local[0].is_empty());
                    cpu::accumulate_contiguous(
                        remote,
                        0,
                        &locks,
                        operand.as_ptr(),
                        result,
                        len,
                        reduction,
                    );
                }
            }
        }
        Ok(())
    }
}

impl SimBtl {
    fn enter(&self) -> Locked<'_> {
        assert!(self.reserved.is_none(), "a reserved message was not sent next");
        self.network.lock()
    }

    fn peer(&self, state: &mut State, endpoint: PeerId) -> usize {
        let (rank, peer) = (self.rank, (endpoint.0 ^ self.salt) as usize);
        assert!(
            state.interfaces[self.index].knows(peer),
            "{endpoint:?} is not one of rank {rank}'s"
        );
        let other = &state.interfaces[peer];
        assert!(other.knows(self.index), "rank {} has not added rank {rank} yet", other.rank);
        state.interfaces[self.index].connected.insert(peer);
        peer
    }

    fn check_vector(&self, spans: &[Span]) {
        let len: usize = spans.iter().map(|span| span.len()).sum();
        assert!(self.offload().is_some_and(|nic| len <= nic.max_vector), "a vector of {len} bytes");
    }

    fn start(
        &self,
        remote: &[RemoteSlice],
        local: &[Span],
        token: Token,
        action: impl FnOnce() -> Action,
    ) -> Result<Posted, BtlError> {
        let mut state = self.enter();
        assert!(remote.iter().all(|other| other.peer() == remote[0].peer()), "several peers");
        let transfer = Transfer {
            owner: self.peer(&mut state, remote[0].peer()),
            remote: remote.into(),
            local: local.into(),
            action: action(),
        };
        transfer.resolve(&mut state);
        let queue = &state.interfaces[self.index].queue;
        let is_in_use = |(_, item): &(u16, Item)| matches!(item, Item::Start(t, _) | Item::End(t, _) if *t == token);
        assert!(!queue.iter().any(is_in_use), "{token:?} is in use");
        if matches!(transfer.action, Action::Atomic { .. }) {
            let is_atomic = |(_, item): &&(u16, Item)| {
                matches!(item, Item::Start(_, Transfer { action: Action::Atomic { .. }, .. }))
            };
            let overlapping = 1 + queue.iter().filter(is_atomic).count();
            let counts = state.counts(self.rank);
            counts.atomics += 1;
            counts.overlapping_atomics = counts.overlapping_atomics.max(overlapping);
        } else {
            let len = local.iter().map(|span| span.len()).sum();
            assert_eq!(len, transfer.len(), "the operands of a transfer differ in length");
            if !matches!(transfer.action, Action::BufferedWrite(_)) {
                state.check(self.rank, Fault::LockedMemory)?;
                if state.refuses() {
                    return Err(BtlError::Failed("a simulated refusal".into()));
                }
            }
            let counts = state.counts(self.rank);
            counts.transfers += 1;
            counts.longest_transfer = counts.longest_transfer.max(len);
        }
        if state.rng.u8(..100) < state.behavior.immediate && state.faults.is_empty() {
            return transfer.carry_out(&mut state, self.rank).map(|()| Posted::Done);
        }
        state.enqueue(self.index, Item::Start(token, transfer));
        Ok(Posted::Pending)
    }
}

// SAFETY: `delivered` changes only in `poll` and `arm`. A transfer is carried out before its event, by
// this interface's own `poll`.
unsafe impl Btl for SimBtl {
    fn capabilities(&self) -> Capabilities {
        self.network.behavior.capabilities
    }

    fn address(&self) -> &[u8] {
        self.address.as_bytes()
    }

    fn add_peer(&mut self, address: &[u8]) -> Result<PeerId, BtlError> {
        let peer =
            str::from_utf8(address).ok().and_then(|text| text.strip_prefix(self.network.name));
        let peer = peer.and_then(|rest| rest.strip_prefix(':')?.parse::<usize>().ok());
        let peer = peer.ok_or_else(|| BtlError::Failed("not an address of this BTL".into()))?;
        let mut state = self.enter();
        let Interface { rank, host, offer, .. } = state.interfaces[peer];
        let own = &mut state.interfaces[self.index];
        assert!(
            self.network.reach == Reach::Anywhere || host == own.host,
            "rank {rank} is out of reach"
        );
        assert_eq!(offer, own.offer, "rank {rank} has opened another provider");
        assert!(!own.knows(peer), "rank {rank} was added twice");
        own.known.resize(own.known.len().max(peer / 64 + 1), 0);
        own.known[peer / 64] |= 1 << (peer % 64);
        Ok(PeerId(peer as u32 ^ self.salt))
    }

    unsafe fn register(&mut self, memory: Span) -> Result<Registration, BtlError> {
        assert!(!memory.is_empty(), "an empty registration");
        let mut state = self.enter();
        state.check(self.rank, Fault::Registration)?;
        state.check(self.rank, Fault::LockedMemory)?;
        let (base, key) = state.new_base_and_key();
        state.interfaces[self.index].regions.insert(key, Region { base, memory });
        Ok(Registration { id: !base, base, len: memory.len() as u64, key })
    }

    fn deregister(&mut self, registration: Registration) {
        let region = self.enter().interfaces[self.index].regions.remove(&registration.key);
        assert!(
            region.is_some_and(|region| registration.id == !region.base),
            "unknown {registration:?}"
        );
    }

    fn reserve(&mut self, to: PeerId, len: usize) -> Result<Option<&mut [u8]>, BtlError> {
        assert!((1..=self.capabilities().max_message).contains(&len), "a message of {len} bytes");
        let mut state = self.enter();
        let to = self.peer(&mut state, to);
        let count = |interface: usize, is: fn(&Item) -> bool| {
            state.interfaces[interface].queue.iter().filter(|(_, item)| is(item)).count()
        };
        let waiting = || {
            count(to, |item| matches!(item, Item::Arrive(_)))
                + count(self.index, |item| {
                    matches!(item, Item::Depart { .. } | Item::Gather { .. })
                })
        };
        let has_room = state.behavior.queue == usize::MAX || waiting() < state.behavior.queue;
        let buffer = (has_room && !state.refuses()).then(|| vec![SPOILED; len]);
        drop(state);
        Ok(buffer.map(|buffer| &mut self.reserved.insert((to, buffer)).1[..]))
    }

    fn send(&mut self, endpoint: PeerId) -> Result<(), BtlError> {
        let (to, mut bytes) = self.reserved.take().expect("a send follows a reserve");
        let mut state = self.enter();
        assert_eq!(
            to,
            self.peer(&mut state, endpoint),
            "the message was reserved for another peer"
        );
        record("message sent", bytes.len());
        let counts = state.counts(self.rank);
        counts.messages += 1;
        counts.bytes += bytes.len();
        if let Some(tamper) = state.tampers.get_mut(&self.rank) {
            tamper(&mut bytes);
        }
        if state.check(self.rank, Fault::Link).is_err() {
            state.enqueue(self.index, Item::Lost(to));
        } else if state.behavior.delay > 0 && state.rng.bool() {
            state.enqueue(self.index, Item::Depart { to, bytes });
        } else {
            state.enqueue(to, Item::Arrive(bytes));
        }
        Ok(())
    }

    fn gathers(&self) -> bool {
        self.network.reach == Reach::Anywhere && self.offload().is_none()
    }

    unsafe fn send_with(&mut self, _: PeerId, tail: Span, token: Token) -> Result<(), BtlError> {
        let (to, bytes) = self.reserved.take().expect("a send follows a reserve");
        let (len, mut state) = (bytes.len() + tail.len(), self.enter());
        assert!(len <= self.capabilities().max_message, "a message of {len} bytes");
        let counts = state.counts(self.rank);
        counts.messages += 1;
        counts.bytes += len;
        counts.gathered += tail.len();
        state.enqueue(self.index, Item::Gather { to, bytes, tail, token });
        Ok(())
    }

    unsafe fn write(
        &mut self,
        from: Span,
        to: RemoteSlice,
        token: Token,
    ) -> Result<Posted, BtlError> {
        self.start(&[to], &[from], token, || match self.offload() {
            Some(nic) if from.len() <= nic.max_buffered => {
                // SAFETY: the caller's promise.
                Action::BufferedWrite(unsafe { gather(&[from]) })
            }
            _ => Action::Write,
        })
    }

    unsafe fn read(
        &mut self,
        from: RemoteSlice,
        to: Span,
        token: Token,
    ) -> Result<Posted, BtlError> {
        self.start(&[from], &[to], token, || Action::Read)
    }

    fn offload(&self) -> Option<Offload> {
        self.network.behavior.offload
    }

    unsafe fn write_vector(
        &mut self,
        from: &[Span],
        to: &[RemoteSlice],
        token: Token,
    ) -> Result<Posted, BtlError> {
        self.check_vector(from);
        // SAFETY: the caller's promise.
        self.start(to, from, token, || Action::BufferedWrite(unsafe { gather(from) }))
    }

    unsafe fn read_vector(
        &mut self,
        from: &[RemoteSlice],
        to: &[Span],
        token: Token,
    ) -> Result<Posted, BtlError> {
        self.check_vector(to);
        self.start(from, to, token, || Action::Read)
    }

    /// As on real NICs, only the scalars that fit a register.
    fn atomic_limit(&self, kind: AtomicKind, element: Element) -> usize {
        use Element::*;
        let limit = self.network.behavior.atomic_limit;
        match (kind, element) {
            (AtomicKind::Update(op) | AtomicKind::Fetch(op), _)
                if self.network.behavior.lacks == Some(op) =>
            {
                0
            }
            (AtomicKind::CompareSwap, I32 | I64 | U32 | U64) => limit.min(1),
            (AtomicKind::Update(op) | AtomicKind::Fetch(op), I32 | I64 | U32 | U64 | F32 | F64) => {
                Reduction::new(op, Some(element)).map_or(0, |_| limit)
            }
            _ => 0,
        }
    }

    unsafe fn atomic(&mut self, atomic: Atomic<'_>, token: Token) -> Result<Posted, BtlError> {
        let Atomic { kind, element, target, operand, compare, result } = atomic;
        let len = target.len();
        let most = self.atomic_limit(kind, element) * element.size();
        assert!(len <= most && len.is_multiple_of(element.size()), "beyond the limit: {atomic:?}");
        let lens = match kind {
            AtomicKind::Update(_) => [len, 0, 0],
            AtomicKind::Fetch(Op::NoOp) => [0, 0, len],
            AtomicKind::Fetch(_) => [len, 0, len],
            AtomicKind::CompareSwap => [len; 3],
        };
        assert_eq!([operand.len(), compare.len(), result.len()], lens, "{atomic:?}");
        self.start(&[target], &[result], token, || Action::Atomic {
            kind,
            element,
            operand: operand.into(),
            compare: compare.into(),
        })
    }

    fn poll(&mut self) -> Option<Event> {
        assert!(self.reserved.is_none(), "a reserved message was not sent next");
        self.delivered.fill(SPOILED);
        self.delivered.clear();
        if !self.bell.may_have_events() {
            return None;
        }
        let mut state = self.network.lock();
        loop {
            match state.next_due(self.index)? {
                Item::Depart { to, bytes } => state.enqueue(to, Item::Arrive(bytes)),
                Item::Gather { to, mut bytes, tail, token } => {
                    // SAFETY: the tail is lent until the transfer's event.
                    bytes.extend(unsafe { gather(&[tail]) });
                    state.enqueue(to, Item::Arrive(bytes));
                    state.enqueue(self.index, Item::End(token, Ok(())));
                }
                Item::Start(token, transfer) => {
                    let outcome = transfer.carry_out(&mut state, self.rank);
                    state.enqueue(self.index, Item::End(token, outcome));
                }
                Item::Arrive(bytes) => {
                    record("message received", bytes.len());
                    self.delivered = bytes;
                    return Some(Event::Message(Span::new(
                        self.delivered.as_mut_ptr(),
                        self.delivered.len(),
                    )));
                }
                Item::End(token, outcome) => return Some(Event::Transferred(token, outcome)),
                Item::Lost(peer) => {
                    return Some(Event::Failed(
                        Some(PeerId(peer as u32 ^ self.salt)),
                        Fault::Link.error(),
                    ));
                }
            }
        }
    }

    fn is_drained(&self) -> bool {
        let needs_polling = |(_, item): &(u16, Item)| {
            matches!(item, Item::Depart { .. } | Item::Gather { .. } | Item::Start(..))
        };
        !self.enter().interfaces[self.index].queue.iter().any(needs_polling)
    }

    fn retries(&self) -> u64 {
        0
    }

    fn ring_doorbell(&mut self, peer: PeerId) {
        let mut state = self.enter();
        let peer = self.peer(&mut state, peer);
        record("doorbell", 0);
        state.interfaces[peer].bell.ring(Wakeup::Doorbell);
    }

    fn arm(&mut self) -> Armed {
        self.delivered.fill(SPOILED);
        let state = self.enter();
        // Polling cannot end these, and a scheduled thread that only polls would keep its turn for ever.
        let is_held_up = [Fault::Pause, Fault::Congestion]
            .iter()
            .any(|&fault| state.check(self.rank, fault).is_err());
        match self.bell.arm() {
            true => Armed::Yes,
            false if is_held_up => Armed::Briefly,
            false => Armed::No,
        }
    }

    fn wait_object(&self) -> Arc<dyn WaitObject> {
        self.bell.clone()
    }
}

impl Drop for SimBtl {
    fn drop(&mut self) {
        self.network.lock().interfaces[self.index].is_open = false;
    }
}
