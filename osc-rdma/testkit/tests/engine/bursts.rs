//! The short operations of a burst on mapped memory wait for each other, and for nothing else.

use osc_rdma::{LockKind, Result, reduce::Op};
use osc_testkit::{Calls, Flavor, Job, TestWindow};

use crate::hosts_of;

/// The words that share a range lock.
const GRANULE: usize = osc_rdma::range_lock::GRANULE / 8;

/// A word that is far from the first, and the length of a window that has it.
const FAR: usize = 64;
const WORDS: usize = FAR + 1;

/// Adds one to a rank's first word, so many times, with a jump in between.
fn burst(window: &TestWindow, rank: usize, times: u64) -> Result<()> {
    (0..times).try_for_each(|_| {
        window.update(rank, FAR, Op::Sum, &[0]).and(window.update(rank, 0, Op::Sum, &[1]))
    })
}

#[test]
fn every_call_that_could_tell_ends_the_burst() {
    type End = fn(&TestWindow, &mut u64) -> Result<()>;
    let ends: [End; 10] = [
        |window, _| window.flush(0),
        |window, _| window.flush_local(0),
        |window, _| window.flush_all(),
        |window, _| window.flush_local_all(),
        |window, _| window.watch(0, None).map(drop),
        |window, _| {
            window.passive().unlock(0).and(window.passive().lock(0, LockKind::Shared, false))
        },
        |window, _| {
            window.sync();
            Ok(())
        },
        |window, sum| window.fetch(0, 0, Op::NoOp, &[0]).map(|old| *sum = old.read()[0]),
        |window, sum| window.read(0, 0, 1).map(|found| *sum = found.read()[0]),
        |window, _| window.update(0, 1, Op::Sum, &[0; 3]),
    ];
    Job::new(&hosts_of(1), 1).run(|rank| {
        let window = rank.window(Flavor::Allocated, WORDS)?;
        window.passive().lock(0, LockKind::Shared, false)?;
        for (end, expected) in ends.into_iter().zip((21..).step_by(21)) {
            burst(&window, 0, 21)?;
            assert!(window.local()[0] < expected, "the test needs some that wait");
            let mut sum = expected;
            end(&window, &mut sum)?;
            assert_eq!([window.local()[0], sum], [expected; 2]);
        }
        window.passive().unlock(0).and(window.free())
    });
}

#[test]
fn gets_see_the_writes_before_them_and_none_after() {
    Job::new(&hosts_of(1), 1).run(|rank| {
        let window = rank.window(Flavor::Allocated, WORDS)?;
        window.passive().lock_all(true)?;
        let mut results = Vec::new();
        for (run, sum) in [1, 3, 5, 17, 40, 2].into_iter().scan(0, |sum, run| {
            *sum += run;
            Some((run, *sum))
        }) {
            burst(&window, 0, run)?;
            (0..run).try_for_each(|_| {
                window
                    .read(0, FAR, 1)
                    .and(window.read(0, 0, 1))
                    .map(|found| results.push((found, sum)))
            })?;
        }
        (0..40).try_for_each(|_| {
            window.read(0, FAR, 1).and(window.read(0, 0, 1)).map(|found| results.push((found, 68)))
        })?;
        window.write(0, 0, &[0]).and(window.flush_local(0))?;
        results.iter().for_each(|(found, sum)| assert_eq!(found.read(), [*sum]));
        window.passive().unlock_all().and(window.free())
    });
}

#[test]
fn a_signal_follows_the_burst() {
    Job::new(&hosts_of(2), 2).run(|rank| {
        let (window, other) = (rank.window(Flavor::Allocated, WORDS)?, rank.after(1));
        let burst = || burst(&window, other, 21);
        let active = window.active();
        active.fence(false).and(burst()).and(active.fence(true))?;
        assert_eq!(window.local()[0], 21);
        active.post(&[other], false).and(active.start(&[other], false))?;
        burst().and(active.complete()).and(active.wait())?;
        assert_eq!(window.local()[0], 42);
        rank.barrier();
        window.passive().lock_all(true).and(burst())?;
        // SAFETY: the word lives as long as the job.
        unsafe { window.put_notify(rank.words(&[1]).buffer(), window.target(other, 1, 1), 0) }?;
        window.counters().wait(0, |count| count == 1)?;
        assert_eq!(window.local()[..2], [63, 1]);
        window.passive().unlock_all().and(window.free())
    });
}

/// Five ranks have more locks than there are buckets, and every pair of words spans two granules or none.
#[test]
fn scattered_bursts_lose_nothing_and_keep_each_elements_order() {
    const RANKS: usize = 5;
    const PLACES: usize = 40;
    const ROUNDS: u64 = 30;
    Job::new(&hosts_of(RANKS), RANKS).run(|rank| {
        let window = rank.window(Flavor::Allocated, PLACES * GRANULE + 1)?;
        let pair = |place: usize| (place + 1) * GRANULE - 1 - place % 2;
        let own = |place: usize, origin: usize| place * GRANULE + 8 + origin;
        window.passive().lock_all(true)?;
        for round in 1..=ROUNDS {
            for (place, target) in (0..PLACES * RANKS).map(|step| (step % PLACES, step / PLACES)) {
                window.update(target, own(place, rank.index), Op::Replace, &[round])?;
                window.update(target, own(place, rank.index), Op::Prod, &[3])?;
                if place % 2 == 1 || round == ROUNDS {
                    window.update(target, pair(place), Op::Sum, &[1, 1])?;
                }
            }
        }
        window.passive().unlock_all()?;
        rank.barrier();
        let words = window.local();
        for place in 0..PLACES {
            let sum = RANKS as u64 * if place % 2 == 1 { ROUNDS } else { 1 };
            assert_eq!(words[pair(place)..][..2], [sum; 2]);
            assert_eq!(words[own(place, 0)..][..RANKS], [3 * ROUNDS; RANKS]);
        }
        window.free()
    });
}

#[test]
fn nothing_waits_among_threads_or_in_a_lenient_window() {
    for is_threaded in [false, true] {
        let simulation = hosts_of(1);
        let job = Job::new(&simulation, 1).threaded(is_threaded);
        job.configure(|_, config| config.lenient = !is_threaded).run(|rank| {
            let window = rank.window(Flavor::Allocated, WORDS)?;
            window.passive().lock_all(true)?;
            burst(&window, 0, 21)?;
            assert_eq!(window.local()[0], 21);
            window.passive().unlock_all().and(window.free())
        });
    }
}
