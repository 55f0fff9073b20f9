//! What [`Btl`] promises, checked on two processes that one thread drives.

#![allow(missing_docs, reason = "each check is named by what it shows")]

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use osc_rdma::{
    btl::{
        Atomic, AtomicKind, Btl, Capabilities, Event, Offload, PeerId, Posted, Registration,
        RemoteRegion, Token, Wakeup,
    },
    memory::Span,
    reduce::{Element, Op},
};

use crate::{Equipment, Subject, Watchdog, time_limit};

struct End {
    btl: Box<dyn Btl>,
    /// Both processes, as this one names them.
    peers: Vec<PeerId>,
    received: Vec<Vec<u8>>,
    under_way: HashSet<Token>,
    equipment: Equipment,
}

struct Pair {
    ends: [End; 2],
    deadline: Instant,
    /// Dropped after the BTLs.
    memory: Vec<Vec<u64>>,
    _watchdog: Watchdog,
}

/// Each process to the other, and one to itself.
const ROUTES: [(usize, usize); 3] = [(0, 1), (1, 0), (0, 0)];

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|i| ((seed >> (i % 3 * 8)) + i) as u8).collect();
    period.repeat(len / period.len() + 1)[..len].to_vec()
}

fn contents(span: Span) -> Vec<u8> {
    // SAFETY: spans come from `Pair::memory`, and no transfer is under way.
    unsafe { std::slice::from_raw_parts(span.start(), span.len()) }.to_vec()
}

fn fill(span: Span, bytes: &[u8]) {
    assert_eq!(span.len(), bytes.len());
    // SAFETY: spans come from `Pair::memory`, and no transfer needs this one any more.
    unsafe { span.start().copy_from(bytes.as_ptr(), bytes.len()) };
}

impl Pair {
    fn open(subject: &dyn Subject) -> Self {
        let _watchdog = Watchdog::start();
        let mut ends = [0, 1].map(|rank| {
            let mut equipment = subject.equip(rank);
            let offers = equipment.drivers[0].offers();
            let choice =
                offers.usable.first().unwrap_or_else(|| panic!("nothing usable: {offers:?}"));
            let btl = equipment.drivers[0].open(choice).unwrap();
            let (peers, received, under_way) = Default::default();
            End { btl, peers, received, under_way, equipment }
        });
        let addresses = ends.each_ref().map(|end| end.btl.address().to_vec());
        for end in &mut ends {
            end.peers =
                addresses.iter().map(|address| end.btl.add_peer(address).unwrap()).collect();
        }
        Self { ends, deadline: Instant::now() + time_limit(), memory: Vec::new(), _watchdog }
    }

    fn has_transfers(&self) -> bool {
        let is_offered = self.capabilities().rdma_threshold < usize::MAX;
        assert_eq!(is_offered, self.ends[0].equipment.has_transfers);
        is_offered
    }

    fn capabilities(&self) -> Capabilities {
        self.ends[0].btl.capabilities()
    }

    fn memory(&mut self, bytes: &[u8]) -> Span {
        let mut words = vec![0; bytes.len().div_ceil(8)];
        let span = Span::new(words.as_mut_ptr().cast(), bytes.len());
        self.memory.push(words);
        fill(span, bytes);
        span
    }

    /// Registers `memory` at `owner`, and returns it as `user` sees it.
    fn expose(&mut self, memory: Span, owner: usize, user: usize) -> (Registration, RemoteRegion) {
        // SAFETY: the memory outlives the BTL.
        let registration = unsafe { self.ends[owner].btl.register(memory) }.unwrap();
        assert_eq!(registration.len, memory.len() as u64);
        let region = RemoteRegion::parse(self.ends[user].peers[owner], &registration.publish());
        (registration, region.unwrap())
    }

    /// Polls each end, if it says that there may be something.
    fn poll(&mut self) {
        assert!(Instant::now() < self.deadline, "the BTL hangs");
        let mut is_idle = true;
        for end in self.ends.iter_mut() {
            let is_due = end.btl.wait_object().may_have_events() || !end.btl.is_drained();
            let Some(event) = is_due.then(|| end.btl.poll()).flatten() else { continue };
            is_idle = false;
            match event {
                Event::Message(span) => end.received.push(contents(span)),
                Event::Transferred(token, outcome) => {
                    outcome.unwrap();
                    assert!(
                        end.under_way.remove(&token),
                        "an event for {token:?}, which is not under way"
                    );
                }
                Event::Failed(peer, cause) => panic!("{peer:?} failed: {cause}"),
            }
        }
        if is_idle {
            thread::yield_now();
        }
    }

    fn poll_until(&mut self, is_over: impl Fn(&[End; 2]) -> bool) {
        while !is_over(&self.ends) {
            self.poll();
        }
    }

    fn try_send(&mut self, (from, to): (usize, usize), message: &[u8]) -> bool {
        let End { btl, peers, .. } = &mut self.ends[from];
        let buffer = btl.reserve(peers[to], message.len()).unwrap();
        buffer
            .map(|buffer| buffer.copy_from_slice(message))
            .inspect(|()| btl.send(peers[to]).unwrap())
            .is_some()
    }

    fn send(&mut self, route: (usize, usize), message: &[u8]) {
        while !self.try_send(route, message) {
            self.poll();
        }
    }

    /// Waits for these messages, in any order, and for no others.
    fn expect(&mut self, to: usize, mut messages: Vec<Vec<u8>>) {
        self.poll_until(|ends| {
            ends[to].received.len() >= messages.len() && ends.iter().all(|end| end.btl.is_drained())
        });
        (0..100).for_each(|_| self.poll());
        let mut received = std::mem::take(&mut self.ends[to].received);
        received.sort();
        messages.sort();
        assert!(
            received == messages,
            "{} messages came, not quite the {} sent",
            received.len(),
            messages.len()
        );
    }

    /// Starts a transfer, and tries again if the BTL refuses.
    fn post<E: std::fmt::Debug>(
        &mut self,
        from: usize,
        mut start: impl FnMut(&mut dyn Btl, Token) -> Result<Posted, E>,
    ) {
        let end = &mut self.ends[from];
        let token = (0..)
            .map(|n| Token(u64::MAX - n))
            .find(|token| !end.under_way.contains(token))
            .unwrap();
        let posted = (0..50).find_map(|_| start(&mut *end.btl, token).ok());
        if posted.unwrap_or_else(|| start(&mut *end.btl, token).unwrap()) == Posted::Pending {
            end.under_way.insert(token);
        }
    }

    fn finish_transfers(&mut self) {
        self.poll_until(|ends| ends.iter().all(|end| end.under_way.is_empty()));
    }
}

pub fn messages_of_every_size_arrive_once_and_whole(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    let longest = pair.capabilities().max_message;
    assert!(
        longest >= Capabilities::MIN_MESSAGE
            && pair.capabilities() == pair.ends[1].btl.capabilities()
    );
    let powers =
        (7..=longest.ilog2()).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let lens = (1..100).chain(powers).chain([longest - 1, longest]).filter(|&len| len <= longest);
    let messages: Vec<_> = lens.map(|len| pattern(len, len)).collect();
    for route in ROUTES {
        messages.iter().for_each(|message| pair.send(route, message));
        pair.expect(route.1, messages.clone());
    }
}

pub fn a_flood_meets_back_pressure_and_loses_nothing(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    let Capabilities { max_message, max_in_flight, .. } = pair.capabilities();
    for len in [24, max_message] {
        let count = (3 * max_in_flight / len).clamp(20, 5000);
        let messages: Vec<_> = (0..count).map(|index| pattern(index, len)).collect();
        // Nobody polls before it has to.
        for message in &messages {
            pair.send((0, 1), message);
            pair.send((1, 0), message);
        }
        pair.expect(0, messages.clone());
        pair.expect(1, messages);
    }
}

pub fn transfers_move_exactly_their_bytes(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    if !pair.has_transfers() {
        return;
    }
    let lens = [1, 7, 64, 4095, 4097, 70_000, (1 << 20) + 3];
    let total = lens.iter().map(|len| len + 3).sum();
    for (from, to) in ROUTES {
        let (data, mut expected) = (pattern(from, total), vec![0; total]);
        let [source, remote, copy] = [&data, &expected, &expected].map(|bytes| pair.memory(bytes));
        let (registration, region) = pair.expose(remote, to, from);
        for writes in [true, false] {
            let mut offset = 3;
            for len in lens {
                let remote = region.slice(offset as u64, len).unwrap();
                let local = if writes { source } else { copy }.slice(offset, len).unwrap();
                // SAFETY: the memory outlives the BTL.
                pair.post(from, |btl, token| unsafe {
                    if writes {
                        btl.write(local, remote, token)
                    } else {
                        btl.read(remote, local, token)
                    }
                });
                expected[offset..][..len].copy_from_slice(&data[offset..][..len]);
                offset += len + 3;
            }
            pair.finish_transfers();
            assert!(
                contents(if writes { remote } else { copy }) == expected,
                "{from} to {to}, writes: {writes}"
            );
        }
        pair.ends[to].btl.deregister(registration);
    }
}

pub fn an_offloading_btl_has_copied_a_short_write_when_it_returns(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    assert_eq!(pair.ends[0].btl.offload(), pair.ends[1].btl.offload());
    let Some(Offload { max_buffered, .. }) = pair.ends[0].btl.offload() else { return };
    // More than the first few buffers hold, and all from one source that changes at once.
    let lens = [1, max_buffered.div_ceil(2), max_buffered].repeat(20);
    for (from, to) in ROUTES {
        let (source, mut expected) = (pair.memory(&vec![0; max_buffered]), Vec::new());
        let remote = pair.memory(&vec![0; lens.iter().sum()]);
        let (registration, region) = pair.expose(remote, to, from);
        for (index, &len) in lens.iter().enumerate() {
            let local = source.slice(0, len).unwrap();
            let target = region.slice(expected.len() as u64, len).unwrap();
            fill(local, &pattern(index, len));
            expected.extend(contents(local));
            // SAFETY: the memory outlives the BTL.
            pair.post(from, |btl, token| unsafe { btl.write(local, target, token) });
            fill(local, &vec![0xee; len]);
        }
        pair.finish_transfers();
        assert!(contents(remote) == expected, "{from} to {to}");
        pair.ends[to].btl.deregister(registration);
    }
}

pub fn an_offloading_btl_moves_exactly_the_bytes_of_a_vector(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    let Some(Offload { max_vector, .. }) = pair.ends[0].btl.offload() else { return };
    // The two sides are cut differently, with three bytes before each block.
    let blocks = |total: usize, block: usize| {
        let starts = (0..total).step_by(block).enumerate();
        starts.map(move |(index, start)| (start + 3 * (index + 1), block.min(total - start)))
    };
    let shapes =
        [(1, 1, 1), (100, 7, 100), (max_vector / 2, max_vector, 1000), (max_vector, 500, 333)];
    for ((from, to), (total, near, far)) in
        ROUTES.into_iter().flat_map(|route| shapes.map(|shape| (route, shape)))
    {
        let data = pattern(total + from, total);
        let spread = |block| {
            let chunks = data.chunks(block).flat_map(|chunk| [&[0; 3], chunk].concat());
            chunks.chain([0; 3]).collect::<Vec<u8>>()
        };
        let (local_image, remote_image) = (spread(near), spread(far));
        let [local, remote] =
            [&local_image, &vec![0; remote_image.len()]].map(|bytes| pair.memory(bytes));
        let (registration, region) = pair.expose(remote, to, from);
        let spans: Vec<_> =
            blocks(total, near).map(|(at, len)| local.slice(at, len).unwrap()).collect();
        let ranges: Vec<_> =
            blocks(total, far).map(|(at, len)| region.slice(at as u64, len).unwrap()).collect();

        // SAFETY: the memory outlives the BTL.
        pair.post(from, |btl, token| unsafe { btl.write_vector(&spans, &ranges, token) });
        fill(local, &vec![0; local.len()]);
        pair.finish_transfers();
        assert!(contents(remote) == remote_image, "{from} wrote {total} bytes to {to}");

        // SAFETY: the memory outlives the BTL.
        pair.post(from, |btl, token| unsafe { btl.read_vector(&ranges, &spans, token) });
        pair.finish_transfers();
        assert!(contents(local) == local_image, "{from} read {total} bytes from {to}");
        pair.ends[to].btl.deregister(registration);
    }
}

pub fn overlapping_registrations_are_independent(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    let (memory, source) = (pair.memory(&[0; 9000]), pair.memory(&[7; 10]));
    let [whole, inner, twin] = [(0, 9000), (4001, 200), (4001, 200)]
        .map(|(at, len)| pair.expose(memory.slice(at, len).unwrap(), 1, 0));
    pair.ends[1].btl.deregister(whole.0);
    pair.ends[1].btl.deregister(twin.0);
    if !pair.has_transfers() {
        return;
    }
    // SAFETY: the memory outlives the BTL.
    pair.post(0, |btl, token| unsafe { btl.write(source, inner.1.slice(190, 10).unwrap(), token) });
    pair.finish_transfers();
    assert!(contents(memory) == [&[0; 4191][..], &[7; 10], &[0; 4799]].concat());
}

pub fn atomics_do_what_they_offer(subject: &dyn Subject) {
    use AtomicKind::*;
    let mut pair = Pair::open(subject);
    // Each starts from 12, and has 10 as its operand.
    let cases = [
        (Update(Op::Sum), None, 22),
        (Update(Op::Prod), None, 120),
        (Update(Op::BitAnd), None, 8),
        (Fetch(Op::BitXor), None, 6),
        (Fetch(Op::LogicalOr), None, 1),
        (Fetch(Op::Min), None, 10),
        (Fetch(Op::Replace), None, 10),
        (Fetch(Op::NoOp), None, 12),
        (CompareSwap, Some(12), 10),
        (CompareSwap, Some(11), 12),
    ];
    let element = Element::U64;
    for ((from, to), (kind, compare, expected)) in
        ROUTES.into_iter().flat_map(|route| cases.map(|case| (route, case)))
    {
        let count = pair.ends[from].btl.atomic_limit(kind, element).min(3);
        // A NIC with atomics may lack the product, as Slingshot's does.
        let is_optional = kind == Update(Op::Prod) && count == 0;
        assert!(is_optional || (count > 0) == pair.ends[from].equipment.has_atomics, "{kind:?}");
        if count == 0 {
            continue;
        }
        let words = |value: u64| value.to_ne_bytes().repeat(count);
        let fetched = if matches!(kind, Update(_)) { Vec::new() } else { words(12) };
        let (memory, result) =
            (pair.memory(&words(12).repeat(3)), pair.memory(&vec![0; fetched.len()]));
        let (registration, region) = pair.expose(memory, to, from);
        let target = region.slice(8 * count as u64, 8 * count).unwrap();
        pair.post(from, |btl, token| {
            let operand = if kind == Fetch(Op::NoOp) { Vec::new() } else { words(10) };
            let compare = compare.map_or_else(Vec::new, words);
            // SAFETY: the result outlives the BTL.
            unsafe {
                btl.atomic(
                    Atomic { kind, element, target, operand: &operand, compare: &compare, result },
                    token,
                )
            }
        });
        pair.finish_transfers();
        assert_eq!(contents(memory), [12, expected, 12].map(words).concat(), "{kind:?}");
        assert_eq!(contents(result), fetched, "{kind:?}");
        pair.ends[to].btl.deregister(registration);
    }
}

pub fn atomics_keep_the_order_that_is_promised(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    if !pair.ends[0].btl.orders_atomics() {
        return;
    }
    const ROUNDS: u64 = 50;
    let (memory, results) = (pair.memory(&[0; 8]), pair.memory(&[0; 8 * ROUNDS as usize]));
    let (_registration, region) = pair.expose(memory, 1, 0);
    let (element, target) = (Element::U64, region.slice(0, 8).unwrap());
    for round in 0..ROUNDS {
        let (value, start) = ((round + 1).to_ne_bytes(), 8 * round as usize);
        for (kind, operand, len) in [
            (AtomicKind::Update(Op::Replace), &value[..], 0),
            (AtomicKind::Fetch(Op::NoOp), &[], 8),
        ] {
            let result = results.slice(start, len).unwrap();
            let atomic = Atomic { kind, element, target, operand, compare: &[], result };
            // SAFETY: the result outlives the BTL.
            pair.post(0, |btl, token| unsafe { btl.atomic(atomic, token) });
        }
    }
    pair.finish_transfers();
    assert_eq!(contents(results), (1..=ROUNDS).flat_map(u64::to_ne_bytes).collect::<Vec<_>>());
}

pub fn a_sleeper_is_woken(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    let wait_object = pair.ends[1].btl.wait_object();
    // A first message may need both ends to poll, to connect.
    pair.send((0, 1), b"hello");
    pair.expect(1, vec![b"hello".to_vec()]);
    for by_peer in [false, wait_object.wakeup() != Wakeup::Never] {
        while pair.ends[1].btl.arm() == osc_rdma::btl::Armed::No
            && wait_object.wakeup() != Wakeup::Never
        {
            pair.poll();
        }
        let (start, is_awake) = (Instant::now(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_object.sleep(time_limit());
                is_awake.store(true, SeqCst);
            });
            thread::sleep(Duration::from_millis(5));
            if !by_peer {
                return wait_object.wake();
            }
            while !pair.try_send((0, 1), b"wake up") {
                assert!(Instant::now() < pair.deadline, "the BTL has no room");
            }
            let End { btl, peers, .. } = &mut pair.ends[0];
            while !is_awake.load(SeqCst) {
                assert!(btl.poll().is_none());
                btl.ring_doorbell(peers[1]);
                thread::yield_now();
            }
        });
        assert!(start.elapsed() < time_limit(), "the sleep was not ended (by a peer: {by_peer})");
    }
}

pub fn a_bad_address_is_an_error(subject: &dyn Subject) {
    let mut pair = Pair::open(subject);
    for address in [&b""[..], b"\xff\x01\xfe"] {
        assert!(pair.ends[0].btl.add_peer(address).is_err(), "{address:?} was accepted");
    }
    pair.send((0, 1), b"still works");
    pair.expect(1, vec![b"still works".to_vec()]);
}
