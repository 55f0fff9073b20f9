//! What is particular to this transport. `conformance.rs` checks what all transports promise.

mod support;

use std::{
    process::Stdio,
    ptr, slice, thread,
    time::{Duration, Instant},
};

use btl_sm::{Config, Heap, HeapConfig, SmDriver, probe_cma};
use memmap2::MmapMut;
use osc_rdma::{
    btl::{Btl, Driver, Event, PeerId, Posted, RemoteRegion, RemoteSlice, Token},
    memory::Span,
};
use support::{alone, message_from_parent, this_test_again};

const PATIENCE: Duration = Duration::from_secs(60);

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
        assert!(start.elapsed() < PATIENCE, "no progress");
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
    const SENDERS: u8 = 4;
    const MESSAGES: usize = 2000;
    const SOURCE: usize = 0;
    let mut btl = open(Config::default());
    let lens = [1, 56, 57, 13, 512, 513, btl.capabilities().max_message];
    let message = |sender: u8, number: usize| {
        let mut bytes = vec![number as u8; lens[number % lens.len()]];
        bytes[SOURCE] = sender;
        bytes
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
    let mut counts = [0; SENDERS as usize];
    while counts != [MESSAGES; SENDERS as usize] {
        let received = receive(&mut *btl);
        let count = &mut counts[usize::from(received[SOURCE])];
        assert!(received == message(received[SOURCE], *count), "message {count} is damaged");
        *count += 1;
    }
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    assert!(btl.poll().is_none() && !btl.wait_object().may_have_events());
}

#[test]
fn an_impossible_length_in_the_ring_is_one_failure_and_no_message() {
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
    let heap = Heap::new(HeapConfig::default());
    let mut driver = SmDriver::new(heap.clone(), Config::default());
    let offers = driver.offers();
    let closing = driver.open(&offers.usable[0]).unwrap();
    let mut late = open(Config::default());
    let peer = late.add_peer(closing.address()).unwrap();
    drop(closing);

    // A failure empties the heap's cache, so all freed memory would be handed out again.
    assert!(heap.alloc(1 << 60, 1).is_err());
    let blocks: Vec<_> =
        (0..1024).map(|_| heap.alloc(1024, 1).unwrap().cast::<[u8; 1024]>()).collect();
    // SAFETY: the blocks are allocated.
    blocks.iter().for_each(|block| unsafe { block.write([0; 1024]) });
    send(&mut *late, peer, &[1; 2000]);
    // SAFETY: as above.
    assert!(blocks.iter().all(|block| unsafe { block.read() } == [0; 1024]));
}

#[test]
fn without_cma_transfers_are_refused_and_never_advised() {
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
fn arming_forgets_a_spent_nudge_but_not_a_wake() {
    let (mut btl, own) = looped(Config::default());
    let watch = btl.wait_object();
    let sleeps_out = |timeout| {
        let start = Instant::now();
        watch.sleep(timeout);
        start.elapsed() >= timeout
    };
    btl.ring_doorbell(own);
    assert!(btl.arm() == osc_rdma::btl::Armed::Yes && sleeps_out(Duration::from_millis(20)));
    watch.wake();
    assert!(btl.arm() == osc_rdma::btl::Armed::Yes && !sleeps_out(PATIENCE));
}
