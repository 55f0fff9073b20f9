//! What a rank pays for the size of its job.
//!
//! `make test-scale` counts it among 16,384 ranks. Among a few hundred the fixed costs would hide it, so the
//! other tests count what each further rank adds.

mod counting;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use counting::{HEAP, job, traffic};
use osc_rdma::{
    Call, CallOptions, Hints, LockKind, Memory, Result, Target, Window,
    btl::{Capabilities, Posted},
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};
use osc_testkit::{
    Rank,
    sim::{Behavior, Simulation, Topology},
};

const MOST_RECEIVED: f64 = 32.0;
const MOST_HELD: f64 = 16.0;
const MOST_KEPT: f64 = 1024.0;
const MOST_AIMED: usize = 64 << 20;

const RANKS_PER_HOST: usize = 8;
const HOSTS: Topology = Topology::RanksPerHost(RANKS_PER_HOST);
const REQUEST: CallOptions = CallOptions { notify: None, is_request: true, on_device: None };

/// Hosts with one rail of verbs, whose messages may be this long.
fn cluster(topology: Topology, max_message: usize) -> Simulation {
    let capabilities =
        Capabilities { max_message, max_in_flight: 8 * max_message, ..Behavior::CALM.capabilities };
    let simulation = Simulation::new(topology, Behavior { capabilities, ..Behavior::CALM });
    simulation.far.register_as_verbs(1);
    simulation
}

fn run(simulation: &Simulation, ranks: usize, main: impl Fn(&Rank) -> Result<()> + Sync) {
    job(simulation, ranks).in_turns().run(main);
}

/// What each further rank adds to the highest `count` of any rank, from a job of so many to twice that.
fn for_each_further(
    ranks: usize,
    cluster: impl Fn(usize) -> Simulation,
    count: impl Fn(&Rank) -> Result<usize> + Sync,
) -> f64 {
    let [fewer, more] = [ranks, 2 * ranks].map(|ranks| {
        let most = AtomicUsize::new(0);
        run(&cluster(ranks), ranks, |rank| count(rank).map(|own| _ = most.fetch_max(own, SeqCst)));
        most.into_inner() as f64
    });
    let for_each = (more - fewer) / ranks as f64;
    println!("{for_each:.1} B for each further rank");
    for_each
}

/// The bytes that making a window has brought to this rank, and those that it holds for it.
#[derive(Clone, Copy)]
struct Costs {
    received: usize,
    held: usize,
}

/// A window with so many zeroed words here.
fn make(rank: &Rank, words: usize) -> Result<(Window, Costs)> {
    let memory = Memory::Given(rank.words(&vec![0; words]).span());
    let (received, held) = (rank.received_in_set_up(), HEAP.get().held);
    // SAFETY: the memory lives as long as the job.
    let window = unsafe { Window::new(&rank.engine, &rank.world(), memory, 8, Hints::default()) }?;
    let (received, held) = (rank.received_in_set_up() - received, HEAP.get().held - held);
    // Nobody sends before all have counted.
    rank.barrier();
    Ok((window, Costs { received, held: held as usize }))
}

/// The costs of a window that is not the first.
fn another_window(rank: &Rank, words: usize) -> Result<Costs> {
    let (_first, _) = make(rank, 1)?;
    Ok(make(rank, words)?.1)
}

fn words(rank: usize, index: usize, count: usize) -> Target<'static> {
    Target { rank, displacement: index as isize, count, layout: Layout::of(Element::U64) }
}

fn local(window: &Window, index: usize) -> u64 {
    assert!(8 * index < window.memory().len());
    // SAFETY: the word is in the window, and no peer is writing it.
    unsafe { window.memory().start().cast::<u64>().add(index).read() }
}

/// Starts an addition that does not wait for credit.
fn add(window: &Window, origin: Buffer<'static>, target: Target<'_>) -> Result<()> {
    // SAFETY: the tests' buffers live as long as the job.
    unsafe { window.issue(Call::Accumulate { origin, op: Op::Sum }, target, REQUEST) }
}

/// Takes in all that has come in each turn, as the target of thousands must.
fn serve_until(rank: &Rank, mut is_over: impl FnMut() -> bool) {
    rank.compute_until(|| {
        while rank.engine.progress() > 0 {}
        is_over()
    });
}

/// Counts the messages of epochs on a window that no rank has used yet. They use its first word.
fn check_messages(simulation: &Simulation, rank: &Rank, window: &Window) -> Result<()> {
    let (far, origin) = (&simulation.far, rank.words(&[1]).buffer());
    let (passive, active) = (window.passive(), window.active());
    let add = || add(window, origin, words(rank.after(3 * RANKS_PER_HOST), 0, 1));
    let epoch = |work: &dyn Fn() -> Result<()>| {
        traffic(far, rank, || passive.lock_all(false).and(work()).and(passive.unlock_all()))
    };
    // Without a progress thread, a rank of another host gives the window's lock back to rank 0 each time.
    let for_lock = match rank.index {
        0 => rank.ranks() - RANKS_PER_HOST,
        1..RANKS_PER_HOST => 0,
        _ => 2,
    };
    let (idle, connections) = (epoch(&|| window.flush_all())?, far.counts(rank.index).connections);
    let used = epoch(&add)?;
    assert_eq!((idle.0, used.0), (for_lock, for_lock + 2));
    assert!(far.counts(rank.index).connections <= connections + 2);

    let empty = traffic(far, rank, || active.fence(false))?;
    let busy = traffic(far, rank, || add().and(active.fence(true)))?;
    let is_leader = rank.index.is_multiple_of(RANKS_PER_HOST);
    let rounds = if is_leader { (rank.ranks() / RANKS_PER_HOST).ilog2() as usize } else { 0 };
    assert_eq!((empty.0, busy.0, local(window, 0)), (rounds, rounds + 2, 2));
    if rank.index == 0 {
        println!("(messages, bytes) of lock_all: unused {idle:?}, with one peer {used:?}");
        println!("of a leader's fence: empty {empty:?}, with one peer {busy:?}");
    }
    Ok(())
}

/// The memory that this rank keeps after a long and a short epoch with each of its `peers` on other hosts,
/// which do the same. They use 64 words from the second on.
fn kept_after_epochs(rank: &Rank, window: &Window, peers: &[usize]) -> Result<usize> {
    let (ones, result) = (rank.words(&[1; 32]).buffer(), rank.words(&[0]).buffer());
    let strided = ones.layout.resized(16);
    let mut peers = peers.to_vec();
    peers.retain(|&peer| peer / RANKS_PER_HOST != rank.index / RANKS_PER_HOST);
    let before = HEAP.get().held;
    for burst in [16, 3] {
        rank.barrier();
        window.active().post(&peers, false)?;
        window.active().start(&peers, false)?;
        for &peer in peers.iter().flat_map(|peer| std::iter::repeat_n(peer, burst)) {
            let scattered = Target { layout: &strided, ..words(peer, 1, 2) };
            add(window, ones, words(peer, 33, 32))?;
            add(window, Buffer { count: 2, ..ones }, scattered)?;
            // SAFETY: the result lives as long as the job.
            unsafe { window.issue(Call::Get { result }, words(peer, 0, 1), REQUEST) }?;
        }
        for _ in 0..2 {
            while rank.engine.progress() > 0 {}
            rank.barrier();
        }
        let is_done = |&peer: &usize| window.watch(peer, None).unwrap() == Posted::Done;
        serve_until(rank, || peers.iter().all(is_done));
        window.active().complete()?;
        serve_until(rank, || window.active().test().unwrap());
    }
    assert_eq!(local(window, 33), 19 * peers.len() as u64);
    rank.barrier();
    Ok((HEAP.get().held - before) as usize)
}

/// All ranks add `ones` to rank 0's words from `start` on, each as fast as its credit lets it.
fn check_flood(
    simulation: &Simulation,
    rank: &Rank,
    window: &Window,
    (start, ones): (usize, &[u64]),
    finished: &AtomicUsize,
) -> Result<()> {
    let target = words(0, start, ones.len());
    let origin =
        Buffer { base: ones.as_ptr().cast_mut().cast(), count: ones.len(), layout: target.layout };
    rank.barrier();
    if rank.index > 0 {
        window.passive().lock(0, LockKind::Shared, true)?;
        add(window, origin, target).and(window.passive().unlock(0))?;
        finished.fetch_add(1, SeqCst);
        return Ok(());
    }
    let senders = rank.ranks() - 1;
    serve_until(rank, || finished.load(SeqCst) == senders);
    assert!((0..ones.len()).all(|index| local(window, start + index) == senders as u64));
    let aimed = simulation.far.counts(0).most_arrived + simulation.near.counts(0).most_arrived;
    let sent = size_of_val(ones) * senders;
    println!("of a flood of {} MiB, at most {} MiB waited at once", sent >> 20, aimed >> 20);
    assert!(aimed <= MOST_AIMED && MOST_AIMED < sent);
    Ok(())
}

#[test]
fn another_window_brings_at_most_32_bytes_for_each_peer() {
    let received = |rank: &Rank| Ok(another_window(rank, 1)?.received);
    assert!(for_each_further(256, |_| cluster(HOSTS, 8192), received) <= MOST_RECEIVED);
}

#[test]
fn an_untouched_peer_holds_at_most_16_bytes() {
    let held = |rank: &Rank| Ok(another_window(rank, 1)?.held);
    let scattered = |ranks| cluster(Topology::RoundRobin(ranks / RANKS_PER_HOST), 8192);
    assert!(for_each_further(256, |_| cluster(HOSTS, 8192), held) <= MOST_HELD);
    assert!(for_each_further(256, scattered, held) <= MOST_HELD);
}

#[test]
fn unequal_sizes_and_further_rails_cost_only_the_bytes_that_differ() {
    let four_rails = |_| {
        let simulation = cluster(HOSTS, 8192);
        simulation.far.register_as_verbs(4);
        simulation
    };
    let (costs, differing) = (|rank: &Rank| another_window(rank, 1 + rank.index), 2.0 + 3.0 * 4.0);
    let received = for_each_further(64, four_rails, |rank| Ok(costs(rank)?.received));
    let held = for_each_further(64, four_rails, |rank| Ok(costs(rank)?.held));
    // Among so few, one more round of the reductions shows.
    assert!(received <= MOST_RECEIVED + differing + 4.0 && held <= MOST_HELD + differing);
}

#[test]
fn a_peer_keeps_at_most_a_kib_after_an_all_to_all() {
    let kept =
        |rank: &Rank| kept_after_epochs(rank, &make(rank, 65)?.0, &Vec::from_iter(0..rank.ranks()));
    assert!(for_each_further(48, |_| cluster(HOSTS, 8192), kept) <= MOST_KEPT);
}

#[test]
fn all_ranks_together_aim_at_most_64_mib_at_one() {
    let (simulation, finished) = (cluster(HOSTS, 512 << 10), AtomicUsize::new(0));
    let ones = vec![1; 1 << 17];
    run(&simulation, 128, |rank| {
        let (window, _) = make(rank, if rank.index == 0 { ones.len() } else { 0 })?;
        check_flood(&simulation, rank, &window, (0, &ones), &finished).and(window.close())
    });
}

/// There is room for a few loans only, so each sender needs those before it to have given theirs back.
#[test]
fn a_lone_sender_among_many_borrows_credit_for_whole_messages() {
    const WORDS: usize = 1 << 15;
    let simulation = cluster(Topology::RanksPerHost(1), 8192);
    let job = job(&simulation, 64).in_turns().configure(|_, config| {
        (config.helper_thread, config.credit) = (false, 192 << 10);
    });
    job.run(|rank| {
        let ((window, _), origin) = (make(rank, WORDS)?, rank.words(&[1; WORDS]).buffer());
        window.passive().lock_all(true)?;
        for sender in 1..rank.ranks() {
            let (sent, _) = traffic(&simulation.far, rank, || match rank.index == sender {
                true => add(&window, origin, words(0, 0, WORDS)).and(window.flush(0)),
                false => Ok(()),
            })?;
            // With its floor alone it would take over 500.
            assert!(rank.index != sender || sent <= 3 * 8 * WORDS / 8192, "{sent} messages");
        }
        window.passive().unlock_all().and(window.close())
    });
}

#[test]
fn only_leaders_send_in_a_fence_and_lock_all_asks_one_rank() {
    let simulation = cluster(HOSTS, 8192);
    run(&simulation, 128, |rank| {
        let (window, _) = make(rank, 1)?;
        check_messages(&simulation, rank, &window).and(window.close())
    });
}

/// An all-to-all would take over 200 GiB here, so only rank 0 has epochs with all others.
#[test]
#[ignore = "needs 21 GiB and an optimised build: make test-scale"]
fn every_cost_holds_among_16384_ranks() {
    const RANKS: usize = 16_384;
    let (simulation, finished) = (cluster(HOSTS, 8192), AtomicUsize::new(0));
    let (everybody, ones) = (Vec::from_iter(0..RANKS), vec![1; (16 << 20) / RANKS]);
    let for_each = |bytes: usize| bytes as f64 / RANKS as f64;
    run(&simulation, RANKS, |rank| {
        let (_, first) = make(rank, 1)?;
        rank.barrier();
        let (window, another) = make(rank, 65 + ones.len())?;
        for (which, Costs { received, held }) in [("first", first), ("another", another)] {
            let [received, held] = [received, held].map(for_each);
            if rank.index == 0 {
                println!(
                    "{which} window: {received:.1} B received, {held:.1} B held for each peer"
                );
            }
        }
        let [received, held] = [another.received, another.held].map(for_each);
        assert!(received <= MOST_RECEIVED && held <= MOST_HELD, "{received} B and {held} B");
        check_messages(&simulation, rank, &window)?;
        let kept =
            kept_after_epochs(rank, &window, if rank.index == 0 { &everybody } else { &[0] })?;
        if rank.index == 0 {
            println!("after epochs with all: {:.0} B kept for each peer", for_each(kept));
            assert!(for_each(kept) <= MOST_KEPT);
        }
        check_flood(&simulation, rank, &window, (65, &ones), &finished).and(window.close())
    });
}
