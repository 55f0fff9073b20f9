//! Nothing waits without need: neither a small operation for a large one, nor a request call for its target.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use osc_rdma::{
    Call, CallOptions, RequestId, Result, Target,
    btl::{Capabilities, Posted},
    layout::Buffer,
    reduce::Op,
};
use osc_testkit::{
    Flavor, Job, Rank, TestWindow,
    program::seeds,
    sim::{Behavior, Fault, Simulation, Topology},
};

use crate::each_seeded_path;

const STEP: usize = 64;
const STEPS: usize = 4096;
const WORDS: usize = STEPS * STEP / 8;

/// A host for each rank. `immediate` is as in [`Behavior`].
fn with_steps(rdma_step: usize, seed: u64, immediate: u8) -> Simulation {
    let capabilities = Capabilities { rdma_step, ..Behavior::CALM.capabilities };
    let behavior = Behavior { capabilities, immediate, ..Behavior::CALM };
    Simulation::seeded(Topology::RanksPerHost(1), [behavior; 2], seed)
}

/// Makes a request call, and adds its request to `pending` unless it is complete already.
///
/// # Safety
/// As for `Window::issue`.
unsafe fn request(
    window: &TestWindow,
    call: Call<'_>,
    target: Target<'_>,
    pending: &mut HashSet<u64>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        window.issue(call, target, CallOptions { is_request: true, ..CallOptions::default() })
    }?;
    let id = pending.len() as u64;
    if window.watch(target.rank, Some(RequestId(id)))? == Posted::Pending {
        pending.insert(id);
    }
    Ok(())
}

fn wait_all(rank: &Rank, mut pending: HashSet<u64>) {
    rank.poll_until(|| {
        while let Some((RequestId(id), outcome)) = rank.engine.finished_request() {
            assert!(outcome.is_ok() && pending.remove(&id), "request {id}: {outcome:?}");
        }
        pending.is_empty()
    });
}

/// Rank 0 has no progress thread, and is inside its put for as long as that lasts. Where transfers are
/// immediate, as with cross-memory attach, it does the copying too.
#[test]
fn a_rank_serves_small_operations_between_the_steps_of_a_large_put() {
    for (seed, immediate) in seeds(3).flat_map(|seed| [(seed, 0), (seed, 100)]) {
        let simulation = with_steps(STEP, seed, immediate);
        let steps = || simulation.far.counts(0).transfers;
        let job = Job::new(&simulation, 3).configure(|_, config| config.helper_thread = false);
        job.run_seeded(seed, |rank| {
            let window = rank.window(Flavor::Private, WORDS)?;
            window.passive().lock_all(true)?;
            if rank.index == 0 {
                window.write(1, 0, &vec![1; WORDS])?;
            } else if rank.index == 2 {
                rank.compute_until(|| steps() > 0);
                assert_eq!(window.flushed(0, window.fetch(0, 0, Op::Sum, &[1])?)?, 0);
                assert!(
                    steps() < STEPS,
                    "RSRDMA_TEST_SEED={seed}: the fetch waited for the whole put"
                );
            }
            window.passive().unlock_all()?;
            rank.barrier();
            assert_eq!((steps(), simulation.far.counts(0).longest_transfer), (STEPS, STEP));
            assert!(rank.index != 1 || window.local() == vec![1; WORDS]);
            window.free()
        });
    }
}

/// Whatever is posted is ahead of every other peer's traffic, in the NIC and on the target's link.
#[test]
fn only_a_few_steps_of_a_large_put_are_posted_at_a_time() {
    let simulation = with_steps(STEP, 0, 0);
    simulation.far.inject(0, Fault::Congestion);
    Job::new(&simulation, 3).run_seeded(0, |rank| {
        let window = rank.window(Flavor::Private, WORDS)?;
        window.passive().lock_all(true)?;
        if rank.index == 0 {
            let (origin, mut pending) = (rank.words(&vec![1; WORDS]).buffer(), HashSet::new());
            // SAFETY: the origin lives as long as the job.
            unsafe {
                request(&window, Call::Put { origin }, window.target(1, 0, WORDS), &mut pending)
            }?;
            for count in 0..20 {
                assert_eq!(window.flushed(2, window.fetch(2, 0, Op::Sum, &[1])?)?, count);
            }
            let posted = simulation.far.counts(0).transfers;
            assert!((1..=4).contains(&posted), "{posted} steps are posted");
            simulation.far.mend(0, Fault::Congestion);
            wait_all(rank, pending);
        }
        window.passive().unlock_all()?;
        rank.barrier();
        assert!(rank.index != 1 || window.local() == vec![1; WORDS]);
        window.free()
    });
}

/// The target polls only while it waits for a fetch, so what arrives meanwhile was ahead of the answer.
#[test]
fn little_of_a_large_accumulate_is_ahead_of_the_answers_to_its_target() {
    const MIB: usize = 1 << 20;
    const WORDS: usize = 6 * MIB / 8;
    let capabilities = Capabilities { max_in_flight: 2 * MIB, ..Behavior::CALM.capabilities };
    for seed in seeds(2) {
        let behavior = Behavior { capabilities, ..Behavior::CALM };
        let simulation = Simulation::seeded(Topology::RanksPerHost(1), [behavior; 2], seed);
        let job = Job::new(&simulation, 2).configure(|_, config| config.helper_thread = false);
        job.run_seeded(seed, |rank| {
            let window = rank.window(Flavor::Private, WORDS)?;
            window.passive().lock_all(true)?;
            if rank.index == 0 {
                window.update(1, 0, Op::Sum, &vec![1; WORDS])?;
            } else {
                rank.compute_until(|| simulation.far.counts(0).bytes > 3 * MIB / 2);
                let arrived_by_an_answer = || -> Result<usize> {
                    window.flushed(0, window.fetch(0, 0, Op::Sum, &[1])?)?;
                    Ok(8 * window.local().partition_point(|&word| word == 1))
                };
                let mut arrived = arrived_by_an_answer()?;
                assert!(arrived < 3 * MIB, "RSRDMA_TEST_SEED={seed}: {arrived} bytes");
                while arrived < 8 * WORDS {
                    let ahead = arrived_by_an_answer()? - arrived;
                    assert!(ahead <= MIB / 2, "RSRDMA_TEST_SEED={seed}: {ahead} bytes were ahead");
                    arrived += ahead;
                }
            }
            window.passive().unlock_all()?;
            rank.barrier();
            assert!(rank.index == 0 || window.local() == vec![1; WORDS]);
            window.free()
        });
    }
}

#[test]
fn a_large_put_takes_shorter_steps_once_another_window_has_waited_behind_it() {
    let step = Behavior::CALM.capabilities.rdma_step;
    let (steps, words) = (16, 16 * step / 8);
    for fetches in [false, true] {
        let simulation = with_steps(step, 0, 0);
        Job::new(&simulation, 2).run_seeded(0, |rank| {
            let table = rank.window(Flavor::Private, words)?;
            let counter = rank.window(Flavor::Private, 1)?;
            table.passive().lock_all(true).and(counter.passive().lock_all(true))?;
            if rank.index == 0 {
                let (origin, mut pending) = (rank.words(&vec![1; words]).buffer(), HashSet::new());
                simulation.far.inject(0, Fault::Congestion);
                // SAFETY: the origin lives as long as the job.
                unsafe {
                    request(&table, Call::Put { origin }, table.target(1, 0, words), &mut pending)
                }?;
                if fetches {
                    counter.flushed(1, counter.fetch(1, 0, Op::Sum, &[1])?)?;
                }
                simulation.far.mend(0, Fault::Congestion);
                wait_all(rank, pending);
                assert_eq!(simulation.far.counts(0).transfers > steps, fetches);
            }
            table.passive().unlock_all().and(counter.passive().unlock_all())?;
            rank.barrier();
            assert!(rank.index == 0 || table.local() == vec![1; words]);
            table.free().and(counter.free())
        });
    }
}

/// Nothing reaches the target until all calls have returned, so one that waited would stall. Each has far
/// more data than credit, and on another host the lock is not yet granted either.
#[test]
fn no_request_call_waits_for_its_target() {
    const LEN: usize = 2000;
    let flavors = [Flavor::Private, Flavor::Dynamic, Flavor::Device];
    for (flavor, is_on_device) in
        flavors.into_iter().flat_map(|flavor| [(flavor, false), (flavor, true)])
    {
        for (seed, simulation) in seeds(1).flat_map(each_seeded_path) {
            let has_issued = AtomicBool::new(false);
            let job = Job::new(&simulation, 2).devices(0b11).configure(|_, config| {
                (config.stall_after, config.stall_is_error) = (Duration::from_secs(1), true);
            });
            job.run_seeded(seed, |rank| {
                let window = rank.window(flavor, 4 * LEN)?;
                window.passive().lock_all(false)?;
                rank.barrier();
                let networks = [&simulation.near, &simulation.far];
                if rank.index == 0 {
                    networks.iter().for_each(|network| network.inject(1, Fault::Pause));
                    let spans = [3u64, 9, 9]
                        .map(|word| rank.lend(&word.to_ne_bytes().repeat(LEN), is_on_device));
                    let layout = window.target(1, 0, LEN).layout;
                    let [origin, got, result] =
                        spans.map(|span| Buffer { base: span.start(), count: LEN, layout });
                    let calls = [
                        Call::Put { origin },
                        Call::Get { result: got },
                        Call::Accumulate { origin, op: Op::Sum },
                        Call::GetAccumulate { origin, result, op: Op::Sum },
                    ];
                    let mut pending = HashSet::new();
                    for (part, call) in calls.into_iter().enumerate() {
                        // SAFETY: the buffers live as long as the job.
                        unsafe {
                            request(&window, call, window.target(1, part * LEN, LEN), &mut pending)
                        }?;
                    }
                    assert!(
                        pending.len() >= 2,
                        "operations that need the target were complete without it"
                    );
                    has_issued.store(true, SeqCst);
                    networks.iter().for_each(|network| network.mend(1, Fault::Pause));
                    wait_all(rank, pending);
                    for span in [spans[1], spans[2]].map(|span| rank.view(span)) {
                        // SAFETY: its request is complete.
                        let found = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
                        assert!(found == [0; 8 * LEN]);
                    }
                }
                rank.compute_until(|| has_issued.load(SeqCst));
                window.passive().unlock_all()?;
                rank.barrier();
                assert!(
                    rank.index == 0
                        || window.local() == [3, 0, 3, 3].map(|word| [word; LEN]).concat()
                );
                window.free()
            });
        }
    }
}
