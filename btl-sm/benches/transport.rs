//! The figures behind the transport's limits: `cargo bench -p btl-sm`, on two idle cores.

use std::{
    hint::{black_box, spin_loop},
    slice,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Instant,
};

use btl_sm::{Config, Heap, HeapConfig, Sharing, SmDriver};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use osc_rdma::{
    btl::{Btl, Driver, Event, PeerId, RemoteRegion, Token},
    memory::Span,
};

const PEER: PeerId = PeerId(0);
const LARGEST: usize = 64 << 20;
const SIZES: [usize; 9] = [8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 4 << 20, 16 << 20, LARGEST];
const BATCHES: usize = 9;

fn repeats(size: usize) -> usize {
    (16usize << 20).div_ceil(size.max(2048))
}

/// The median time of a call, in microseconds.
fn time(repeats: usize, mut call: impl FnMut()) -> f64 {
    let mut batches = [0.0; BATCHES].map(|_| {
        let start = Instant::now();
        (0..repeats).for_each(|_| call());
        start.elapsed().as_secs_f64() * 1e6 / repeats as f64
    });
    batches.sort_by(f64::total_cmp);
    batches[BATCHES / 2]
}

/// Times `ask` on one core while `answer` runs as often on another.
fn time_pair(repeats: usize, ask: impl FnMut() + Send, answer: impl FnMut() + Send) -> f64 {
    fn on_core(nth: usize, repeats: usize, call: impl FnMut()) -> f64 {
        let allowed = sched_getaffinity(Pid::this()).unwrap();
        let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap());
        let mut only = CpuSet::new();
        only.set(cores.nth(nth).expect("two cores")).unwrap();
        sched_setaffinity(Pid::from_raw(0), &only).unwrap();
        time(repeats, call)
    }
    thread::scope(|scope| {
        scope.spawn(|| on_core(1, repeats, answer));
        scope.spawn(|| on_core(0, repeats, ask)).join().unwrap()
    })
}

fn send(btl: &mut dyn Btl, data: &[u8]) {
    for piece in data.chunks(btl.capabilities().max_message - 128) {
        loop {
            if let Some(room) = btl.reserve(PEER, piece.len()).unwrap() {
                break room.copy_from_slice(piece);
            }
            spin_loop();
        }
        btl.send(PEER).unwrap();
    }
}

fn receive(btl: &mut dyn Btl, mut data: &mut [u8]) {
    while !data.is_empty() {
        if let Some(Event::Message(message)) = btl.poll() {
            // SAFETY: a message is readable until the next poll.
            let message = unsafe { slice::from_raw_parts(message.start(), message.len()) };
            data.split_off_mut(..message.len()).unwrap().copy_from_slice(message);
        }
    }
}

fn cache_line_round_trip() -> f64 {
    let word = AtomicU64::new(0);
    let play = |parity| {
        while word.load(Ordering::Acquire) % 2 != parity {}
        word.store(1 - parity, Ordering::Release);
    };
    time_pair(10_000, || play(0), || play(1))
}

fn main() {
    let heaps = [(); 2].map(|()| Heap::new(HeapConfig::default()));
    let [mut origin, mut target] = heaps.clone().map(|heap| {
        let mut driver = SmDriver::new(heap, Config::default());
        let offers = driver.offers();
        driver.open(&offers.usable[0]).unwrap()
    });
    origin.add_peer(target.address()).unwrap();
    target.add_peer(origin.address()).unwrap();

    let (source, mut window) = (vec![1; LARGEST], vec![2; LARGEST]);
    // SAFETY: the window outlives every transfer.
    let registration = unsafe { target.register(Span::new(window.as_mut_ptr(), LARGEST)) }.unwrap();
    let region = RemoteRegion::parse(PEER, &registration.publish()).unwrap();

    println!("microseconds\n{:>8} {:>14} {:>10}", "bytes", "ring and reply", "CMA write");
    for size in SIZES {
        let put = || {
            send(&mut *origin, &source[..size]);
            receive(&mut *origin, &mut [0; 8]);
        };
        let serve = || {
            receive(&mut *target, &mut window[..size]);
            send(&mut *target, &[0; 8]);
        };
        let ring = time_pair(repeats(size), put, serve);
        let (from, to) =
            (Span::new(source.as_ptr().cast_mut(), size), region.slice(0, size).unwrap());
        // SAFETY: the source is readable.
        let cma = time(repeats(size), || _ = unsafe { origin.write(from, to, Token(0)) }.unwrap());
        println!("{size:>8} {ring:>14.3} {cma:>10.3}");
    }

    println!("cache line there and back {:.3}", cache_line_round_trip());
    let wait_object = origin.wait_object();
    println!("idle look {:.4}", time(100_000, || _ = black_box(wait_object.may_have_events())));
    let cycle = || {
        let block = heaps[0].alloc(4096, 8, Sharing::Shared).unwrap();
        // SAFETY: nobody uses the block.
        assert!(unsafe { heaps[0].free(block) });
    };
    println!("alloc and free {:.3}", time(100_000, cycle));
}
