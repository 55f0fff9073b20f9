//! What is particular to this transport. `conformance.rs` checks what all transports promise.

mod support;

use std::{
    collections::HashSet,
    process::{self, Stdio},
    ptr, slice, thread,
    time::{Duration, Instant},
};

use btl_sm::{Config, Heap, HeapConfig, Sharing, SmDriver, probe_cma};
use memmap2::MmapMut;
use osc_rdma::{
    btl::{Armed, Btl, Driver, Event, PeerId, Posted, RemoteRegion, RemoteSlice, Token},
    memory::Span,
};
use osc_testkit::{Watchdog, time_limit};
use proptest::{collection::vec, prelude::*};
use support::{alone, message_from_parent, this_test_again};

fn open(config: Config) -> Box<dyn Btl> {
    let mut driver = SmDriver::new(Heap::new(HeapConfig::default()), config);
    let offers = driver.offers();
    driver.open(&offers.usable[0]).unwrap()
}

fn looped(config: Config) -> (Box<dyn Btl>, PeerId) {
    let mut btl = open(config);
    let address = btl.address().to_vec();
    let own = btl.add_peer(&address).unwrap();
    (btl, own)
}

fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < time_limit(), "no progress");
        thread::yield_now();
    }
}

fn send(btl: &mut dyn Btl, to: PeerId, message: &[u8]) {
    retry(|| btl.reserve(to, message.len()).unwrap().map(|room| room.copy_from_slice(message)));
    btl.send(to).unwrap();
}

fn receive(btl: &mut dyn Btl) -> Vec<u8> {
    let Event::Message(message) = retry(|| btl.poll()) else { panic!("not a message") };
    // SAFETY: a message is readable until the next poll.
    unsafe { slice::from_raw_parts(message.start(), message.len()) }.to_vec()
}

fn span(bytes: &mut [u8]) -> Span {
    Span::new(bytes.as_mut_ptr(), bytes.len())
}

fn expose(btl: &mut dyn Btl, own: PeerId, memory: Span) -> RemoteSlice {
    // SAFETY: each test keeps its memory for as long as it transfers.
    let registration = unsafe { btl.register(memory) }.unwrap();
    RemoteRegion::parse(own, &registration.publish()).unwrap().slice(0, memory.len()).unwrap()
}

#[test]
fn processes_that_flood_one_ring_lose_and_tear_nothing() {
    let _watchdog = Watchdog::start();
    const SENDERS: u8 = 4;
    const MESSAGES: usize = 2000;
    let mut btl = open(Config::default());
    let lens = [3, 56, 57, 13, 512, 513, btl.capabilities().max_message];
    let message = |sender: u8, number: usize| {
        let name = [sender, (number >> 8) as u8, number as u8];
        Vec::from_iter(name.into_iter().cycle().take(lens[number % lens.len()]))
    };

    if let Some(words) = message_from_parent() {
        let bytes: Vec<u8> = words.split(' ').map(|word| word.parse().unwrap()).collect();
        let parent = btl.add_peer(&bytes[1..]).unwrap();
        return (0..MESSAGES)
            .for_each(|number| send(&mut *btl, parent, &message(bytes[0], number)));
    }
    let start = |sender| {
        let words: Vec<_> = [sender].iter().chain(btl.address()).map(u8::to_string).collect();
        this_test_again(&words.join(" ")).stdout(Stdio::null()).spawn().unwrap()
    };
    let children: Vec<_> = (0..SENDERS).map(start).collect();
    let mut seen = HashSet::new();
    while seen.len() < usize::from(SENDERS) * MESSAGES {
        let received = receive(&mut *btl);
        let (sender, number) = (received[0], u16::from_be_bytes([received[1], received[2]]));
        assert!(received == message(sender, number.into()), "message {number} is damaged");
        assert!(seen.insert((sender, number)), "message {number} came twice");
    }
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    assert!(btl.poll().is_none() && !btl.wait_object().may_have_events());
}

/// A new BTL, and its name for `receiver`.
fn sender_to(receiver: &dyn Btl) -> (Box<dyn Btl>, PeerId) {
    let mut btl = open(Config::default());
    let peer = btl.add_peer(receiver.address()).unwrap();
    (btl, peer)
}

/// Polls as the engine does, only while the wait object says that there may be something.
fn drain(btl: &mut dyn Btl) -> Vec<Vec<u8>> {
    let (wait_object, mut messages) = (btl.wait_object(), Vec::new());
    while wait_object.may_have_events()
        && let Some(event) = btl.poll()
    {
        let Event::Message(message) = event else { panic!("{event:?}") };
        // SAFETY: a message is readable until the next poll.
        messages.push(unsafe { slice::from_raw_parts(message.start(), message.len()) }.to_vec());
    }
    messages
}

/// How many of the longest messages fit at once.
fn capacity(sender: &mut dyn Btl, to: PeerId, receiver: &mut dyn Btl) -> usize {
    let len = sender.capabilities().max_message;
    while sender.reserve(to, len).unwrap().is_some() {
        sender.send(to).unwrap();
    }
    drain(receiver).len()
}

/// For each turn a sender, a message's length, and whether it stops once it has written the message.
fn turns() -> impl Strategy<Value = Vec<(usize, usize, bool)>> {
    let len = prop_oneof![1..=56usize, 57..=2000usize, 16_000..=16_512usize];
    vec((0..STOPPING_SENDERS, len, prop::bool::weighted(0.3)), 1..300)
}

const STOPPING_SENDERS: usize = 5;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    /// On its turn, a sender that was stopped in mid-message resumes, and any other writes a new one.
    /// One more sender stays stopped throughout, while the others go round the ring several times.
    #[test]
    fn stopped_senders_hold_up_nobody_and_lose_nothing(turns in turns(), first_len in 1..=16_512usize) {
        let _watchdog = Watchdog::start();
        let mut receiver = open(Config::default());
        let (mut first, first_to) = sender_to(&*receiver);
        first.reserve(first_to, first_len).unwrap().unwrap().fill(0);
        let mut senders = [(); STOPPING_SENDERS].map(|()| (sender_to(&*receiver), None));
        for (turn, (index, len, stops)) in turns.into_iter().enumerate() {
            let ((btl, to), unsent) = &mut senders[index];
            let resumes = unsent.is_some();
            if !resumes {
                let message = vec![turn as u8 | 1; len];
                btl.reserve(*to, len).unwrap().expect("there is room").copy_from_slice(&message);
                *unsent = Some(message);
            }
            let sent = unsent.take_if(|_| resumes || !stops).inspect(|_| btl.send(*to).unwrap());
            prop_assert!(drain(&mut *receiver) == Vec::from_iter(sent), "turn {turn}");
            prop_assert_eq!(receiver.arm(), Armed::Yes);
        }
        first.send(first_to).unwrap();
        prop_assert_eq!(receiver.arm(), Armed::No);
        prop_assert!(drain(&mut *receiver) == [vec![0; first_len]]);
    }
}

#[test]
fn a_sender_that_is_dropped_in_mid_message_gives_its_room_back() {
    let _watchdog = Watchdog::start();
    let mut receiver = open(Config::default());
    let (mut sender, to) = sender_to(&*receiver);
    let whole = capacity(&mut *sender, to, &mut *receiver);
    let (mut stopped, stopped_to) = sender_to(&*receiver);
    stopped.reserve(stopped_to, sender.capabilities().max_message).unwrap().unwrap();
    for _ in 0..100 {
        assert!((whole - 2..whole).contains(&capacity(&mut *sender, to, &mut *receiver)));
    }
    drop(stopped);
    assert!(drain(&mut *receiver).is_empty());
    let laps = [(); 3].map(|()| capacity(&mut *sender, to, &mut *receiver));
    assert_eq!(laps[2], whole);
    assert!(!receiver.wait_object().may_have_events());
}

#[test]
fn a_peer_that_has_closed_is_let_go() {
    let _watchdog = Watchdog::start();
    let (mut btl, own) = looped(Config::default());
    let [first, _] = [(); 2].map(|()| btl.add_peer(open(Config::default()).address()).unwrap());
    assert!(btl.reserve(first, 1).unwrap_err().to_string().contains("has closed"));
    send(&mut *btl, own, b"still open");
    assert_eq!(receive(&mut *btl), b"still open");
}

#[test]
fn a_peer_that_ends_without_closing_is_let_go() {
    let _watchdog = Watchdog::start();
    let mut btl = open(Config::default());
    let words = |btl: &dyn Btl| Vec::from_iter(btl.address().iter().map(u8::to_string)).join(" ");
    if let Some(words) = message_from_parent() {
        let address: Vec<u8> = words.split(' ').map(|word| word.parse().unwrap()).collect();
        let (parent, own_address) = (btl.add_peer(&address).unwrap(), btl.address().to_vec());
        send(&mut *btl, parent, &own_address);
        receive(&mut *btl);
        process::exit(0);
    }
    let mut child = this_test_again(&words(&*btl)).stdout(Stdio::null()).spawn().unwrap();
    let address = receive(&mut *btl);
    let peer = btl.add_peer(&address).unwrap();
    btl.add_peer(open(Config::default()).address()).unwrap();
    send(&mut *btl, peer, b"exit");
    assert!(child.wait().unwrap().success());
    btl.add_peer(open(Config::default()).address()).unwrap();
    assert!(btl.reserve(peer, 1).unwrap_err().to_string().contains("ended"));
}

#[test]
fn an_impossible_length_in_the_ring_is_one_failure_and_no_message() {
    let _watchdog = Watchdog::start();
    let (mut btl, own) = looped(Config::default());
    let room = btl.reserve(own, 1).unwrap().unwrap().as_mut_ptr();
    btl.send(own).unwrap();
    // SAFETY: a short message follows its header, which has the length in its low 16 bits.
    unsafe { *ptr::with_exposed_provenance_mut::<u64>(room.addr() - 8) |= 0xffff };
    assert!(
        matches!(btl.poll(), Some(Event::Failed(None, error)) if error.to_string().contains("65535"))
    );
    assert!(btl.poll().is_none());
}

#[test]
fn misuse_is_an_error_that_leaves_the_ring_working() {
    let _watchdog = Watchdog::start();
    let (mut btl, own) = looped(Config::default());
    assert!(btl.add_peer(&[1, 2, 3]).is_err());
    assert!(btl.reserve(PeerId(1), 1).is_err());
    assert!(btl.reserve(own, 0).is_err());
    assert!(btl.reserve(own, btl.capabilities().max_message + 1).is_err());
    assert!(btl.send(own).is_err());
    send(&mut *btl, own, b"still fine");
    assert_eq!(receive(&mut *btl), b"still fine");
}

#[test]
fn a_late_message_to_a_closed_transport_touches_no_allocation() {
    let _watchdog = Watchdog::start();
    let heap = Heap::new(HeapConfig::default());
    let mut driver = SmDriver::new(heap.clone(), Config::default());
    let offers = driver.offers();
    let closing = driver.open(&offers.usable[0]).unwrap();
    let mut late = open(Config::default());
    let peer = late.add_peer(closing.address()).unwrap();
    drop(closing);

    // A failure empties the heap's cache, so all freed memory would be handed out again.
    assert!(heap.alloc(1 << 60, 1, Sharing::Shared).is_err());
    let blocks: Vec<_> = (0..1024)
        .map(|_| heap.alloc(1024, 1, Sharing::Shared).unwrap().cast::<[u8; 1024]>())
        .collect();
    // SAFETY: the blocks are allocated.
    blocks.iter().for_each(|block| unsafe { block.write([0; 1024]) });
    send(&mut *late, peer, &[1; 2000]);
    // SAFETY: as above.
    assert!(blocks.iter().all(|block| unsafe { block.read() } == [0; 1024]));
}

#[test]
fn without_cma_transfers_are_refused_and_never_advised() {
    let _watchdog = Watchdog::start();
    let (mut btl, own) = looped(Config { cma: false });
    assert_eq!(btl.capabilities().rdma_threshold, usize::MAX);
    let mut window = [0; 8];
    let to = expose(&mut *btl, own, span(&mut window));
    // SAFETY: the source is a live array.
    let error = unsafe { btl.write(span(&mut [1; 8]), to, Token(0)) }.unwrap_err();
    assert!(error.to_string().contains("switched off"), "{error}");
    assert_eq!(window, [0; 8]);
}

#[test]
fn a_transfer_that_stops_at_a_bad_page_is_an_error() {
    alone(|| {
        const HALF: usize = 64 << 10;
        probe_cma().unwrap();
        let (mut btl, own) = looped(Config::default());
        let mut window = MmapMut::map_anon(2 * HALF).unwrap();
        let to = expose(&mut *btl, own, span(&mut window));
        // SAFETY: the pages are this test's, and it does not write them itself.
        unsafe { libc::mprotect(window[HALF..].as_mut_ptr().cast(), HALF, libc::PROT_READ) };
        // SAFETY: the source is a live vector.
        let error = unsafe { btl.write(span(&mut vec![1; 2 * HALF]), to, Token(0)) }.unwrap_err();
        assert!(error.to_string().contains("Bad address"), "{error}");
    });
}

#[test]
#[ignore = "takes 4 GiB of memory"]
fn a_transfer_may_exceed_4_gib() {
    let _watchdog = Watchdog::start();
    const LEN: usize = (4 << 30) + 4097;
    const MARKS: [usize; 5] = [0, (2 << 30) - 4096, 2 << 30, 4 << 30, LEN - 1];
    let (mut btl, own) = looped(Config::default());
    let [mut window, mut copy] = [(); 2].map(|()| MmapMut::map_anon(LEN).unwrap());
    MARKS.iter().zip(1..).for_each(|(&at, mark)| window[at] = mark);
    let from = expose(&mut *btl, own, span(&mut window));
    // SAFETY: the destination is a live mapping.
    assert_eq!(unsafe { btl.read(from, span(&mut copy), Token(0)) }, Ok(Posted::Done));
    assert_eq!(MARKS.map(|at| copy[at]), [1, 2, 3, 4, 5]);
}

#[test]
fn arming_forgets_an_old_doorbell_but_not_a_wake() {
    let _watchdog = Watchdog::start();
    let (mut btl, own) = looped(Config::default());
    let wait_object = btl.wait_object();
    let sleeps_out = |timeout| {
        let start = Instant::now();
        wait_object.sleep(timeout);
        start.elapsed() >= timeout
    };
    btl.ring_doorbell(own);
    assert!(btl.arm() == Armed::Yes && sleeps_out(Duration::from_millis(20)));
    wait_object.wake();
    assert!(btl.arm() == Armed::Yes && !sleeps_out(time_limit()));
}
