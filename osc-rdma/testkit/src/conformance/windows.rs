//! Small programs on the engine, in every flavor of window.

#![allow(missing_docs, reason = "each check is named by what it shows")]

use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use osc_rdma::{Error, LockKind, reduce::Op};

use crate::{Calls, Flavor, Job, Rank, Subject, TestWindow, program::Program};

/// Runs `scenario` on a fresh window of each flavor.
fn in_each_flavor(
    job: Job,
    words: impl Fn(&Rank) -> usize + Sync,
    scenario: impl Fn(&Rank, &TestWindow) -> Result<(), Error> + Sync,
) {
    job.run(|rank| {
        Flavor::ANYWHERE.into_iter().try_for_each(|flavor| {
            let window = rank.window(flavor, words(rank))?;
            scenario(rank, &window)?;
            window.free()
        })
    });
}

fn series(seed: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (seed << 32 | index) as u64).collect()
}

/// Into itself, its neighbour and the far ranks, while one rank has no memory at all.
pub fn all_ranks_accumulate_into_all_ranks(subject: &dyn Subject) {
    const EMPTY: usize = 2;
    let words = |rank: &Rank| if rank.index == EMPTY { 0 } else { 300 };
    in_each_flavor(Job::new(subject, 4), words, |rank, window| {
        window.active().fence(false)?;
        for target in (0..4).filter(|&target| target != EMPTY) {
            window.update(target, 0, Op::Sum, &[1 << (8 * rank.index); 300])?;
            window.update(target, 299, Op::Sum, &[1])?;
        }
        window.active().fence(false)?;
        let expected = (0..words(rank)).map(|index| 0x0101_0101 + if index == 299 { 4 } else { 0 });
        assert!(window.local().into_iter().eq(expected));
        Ok(())
    });
}

pub fn puts_and_gets_of_every_size_complete_at_a_flush(subject: &dyn Subject) {
    const LENS: [usize; 6] = [1, 5, 63, 513, 2100, 9000];
    in_each_flavor(
        Job::new(subject, 3),
        |_| 9002,
        |rank, window| {
            window.passive().lock_all(false)?;
            for len in LENS {
                let origin = window.write(rank.after(1), 1, &series(len + rank.index, len))?;
                window.flush_local(rank.after(1))?;
                origin.scribble();
                window.flush(rank.after(1))?;
                rank.barrier();
                window.sync();
                let written = |writer| [&[0][..], &series(len + writer, len), &[0]].concat();
                assert!(
                    window.local()[..len + 2] == written(rank.after(2)),
                    "a put of {len} words"
                );
                let fetched = window.read(rank.after(2), 0, len + 2)?;
                window.flush_local_all()?;
                assert!(fetched.read() == written(rank.after(1)), "a get of {len} words");
                rank.barrier();
            }
            window.passive().unlock_all()
        },
    );
}

pub fn fetch_and_add_and_swap_are_atomic(subject: &dyn Subject) {
    const TURNS: u64 = 20;
    let tickets = Mutex::new(Vec::new());
    in_each_flavor(
        Job::new(subject, 4),
        |_| 2,
        |rank, window| {
            window.passive().lock_all(false)?;
            let mut seen = 0;
            for _ in 0..TURNS {
                let ticket = window.flushed(0, window.fetch(0, 0, Op::Sum, &[1])?)?;
                tickets.lock().unwrap().push(ticket);
                loop {
                    let expected = seen;
                    seen = window.flushed(0, window.swap(0, 1, expected, expected + 1)?)?;
                    if seen == expected {
                        break;
                    }
                }
            }
            window.passive().unlock_all()?;
            rank.barrier();
            if rank.index == 0 {
                let mut tickets = std::mem::take(&mut *tickets.lock().unwrap());
                tickets.sort_unstable();
                assert!(tickets.into_iter().eq(0..4 * TURNS));
                assert_eq!(window.local(), [4 * TURNS; 2]);
            }
            Ok(())
        },
    );
}

pub fn accumulates_keep_their_order_across_sizes(subject: &dyn Subject) {
    const LENS: [usize; 8] = [1, 3000, 1, 40, 3000, 2, 700, 1];
    in_each_flavor(
        Job::new(subject, 3),
        |_| 3000,
        |rank, window| {
            let (target, mut fetched) = (rank.after(1), Vec::new());
            window.passive().lock(target, LockKind::Shared, false)?;
            for (turn, len) in (1..).zip(LENS) {
                window.update(target, 3000 - len, Op::Replace, &vec![10 * turn; len])?;
                fetched.push(window.fetch(target, 2999, Op::Sum, &[1])?);
            }
            window.passive().unlock(target)?;
            assert!(fetched.iter().map(|words| words.read()[0]).eq((1..=8).map(|turn| 10 * turn)));
            rank.barrier();
            assert_eq!(window.local()[2997..], [70, 70, 81]);
            Ok(())
        },
    );
}

/// Writers count in two words, one after the other. Readers must never see them differ.
pub fn exclusive_locks_exclude_each_other_and_lock_all(subject: &dyn Subject) {
    const TURNS: u64 = 8;
    in_each_flavor(
        Job::new(subject, 4),
        |_| 2,
        |rank, window| {
            for target in (0..2 * TURNS as usize).map(|turn| 3 * (turn % 2)) {
                match rank.index {
                    0 | 2 => window.passive().lock(target, LockKind::Exclusive, false)?,
                    1 => window.passive().lock(target, LockKind::Shared, false)?,
                    _ => window.passive().lock_all(false)?,
                }
                let count = window.flushed(target, window.read(target, 0, 1)?)?;
                assert_eq!(window.flushed(target, window.read(target, 1, 1)?)?, count);
                if rank.index.is_multiple_of(2) {
                    window.write(target, 0, &[count + 1])?;
                    window.flush(target)?;
                    thread::yield_now();
                    window.write(target, 1, &[count + 1])?;
                }
                if rank.index == 3 {
                    window.passive().unlock_all()
                } else {
                    window.passive().unlock(target)
                }?;
            }
            rank.barrier();
            assert_eq!(
                window.local(),
                [if rank.index.is_multiple_of(3) { 2 * TURNS } else { 0 }; 2]
            );
            Ok(())
        },
    );
}

pub fn post_and_start_run_back_to_back(subject: &dyn Subject) {
    in_each_flavor(
        Job::new(subject, 4),
        |_| 600,
        |rank, window| {
            for epoch in 0..12 {
                let (distance, len) = (epoch % 4, if epoch % 3 == 0 { 600 } else { 2 });
                let (target, origin) = (rank.after(distance), rank.after(4 - distance));
                let before = window.local();
                window.active().post(&[], false)?;
                window.active().start(&[], false)?;
                window.active().complete()?;
                window.active().wait()?;
                assert!(window.local() == before, "written before the post");
                window.active().post(&[origin], false)?;
                window.active().start(&[target], false)?;
                window.write(target, 0, &series(4 * epoch + rank.index, len))?;
                window.active().complete()?;
                match epoch % 2 {
                    0 => window.active().wait()?,
                    _ => rank.compute_until(|| window.active().test().unwrap()),
                }
                assert!(window.local()[..len] == series(4 * epoch + origin, len), "epoch {epoch}");
            }
            Ok(())
        },
    );
}

/// Two ranks play ping-pong with no flush between the strokes.
pub fn a_notification_never_shows_before_its_data(subject: &dyn Subject) {
    const LENS: [usize; 6] = [1, 2500, 0, 30, 2500, 1];
    in_each_flavor(
        Job::new(subject, 4),
        |_| 2500,
        |rank, window| {
            let (partner, counter) = (3 - rank.index, 63 - rank.index % 2);
            window.passive().lock_all(false)?;
            for (stroke, len) in LENS.into_iter().enumerate() {
                if (stroke % 2 == 0) == (rank.index < partner) {
                    let (origin, target) =
                        (rank.words(&series(stroke, len)).buffer(), window.target(partner, 0, len));
                    let counter = 63 - partner % 2;
                    // SAFETY: the origin lives as long as the job.
                    unsafe {
                        match stroke {
                            ..3 => window.put_notify(origin, target, counter),
                            _ => window.accumulate_notify(origin, target, Op::Replace, counter),
                        }
                    }?;
                } else {
                    let due = stroke as u64 / 2 + 1;
                    window.counters().wait(counter, |count| count >= due)?;
                    assert_eq!(window.counters().peek(counter)?, due);
                    assert!(window.local()[..len] == series(stroke, len), "stroke {stroke}");
                }
            }
            window.passive().unlock_all()?;
            rank.barrier();
            assert_eq!((window.counters().read(counter)?, window.counters().read(0)?), (3, 0));
            Ok(())
        },
    );
}

pub fn a_computing_target_is_served(subject: &dyn Subject) {
    let (computing, finished) = (AtomicUsize::new(0), AtomicUsize::new(0));
    in_each_flavor(
        Job::new(subject, 3),
        |_| 3000,
        |rank, window| {
            let done = finished.load(SeqCst);
            rank.barrier();
            if rank.index != 0 {
                computing.fetch_add(1, SeqCst);
                rank.compute_until(|| finished.load(SeqCst) > done);
                assert!(window.local() == [3; 3000]);
                return Ok(());
            }
            rank.await_count(&computing, 2 * (done + 1));
            for target in [1, 2] {
                window.passive().lock(target, LockKind::Exclusive, false)?;
                window.write(target, 0, &[1; 3000])?;
                window.flush(target)?;
                window.update(target, 0, Op::Sum, &[2; 3000])?;
                window.passive().unlock(target)?;
            }
            finished.fetch_add(1, SeqCst);
            Ok(())
        },
    );
}

pub fn threads_share_a_window(subject: &dyn Subject) {
    const TURNS: u64 = 10;
    let job = Job::new(subject, 3).threaded(true);
    in_each_flavor(
        job,
        |_| 103,
        |rank, window| {
            let work = |thread: usize| {
                (0..TURNS).try_for_each(|turn| {
                    window.update(0, 3, Op::Sum, &[1; 100])?;
                    let own = window.fetch(rank.after(1), thread, Op::Sum, &[1])?;
                    if thread == 0 { window.flush_all() } else { window.flush(rank.after(1)) }?;
                    assert_eq!(own.read(), [turn]);
                    Ok::<_, Error>(())
                })
            };
            window.passive().lock_all(false)?;
            thread::scope(|scope| {
                (0..3).for_each(|thread| drop(scope.spawn(move || work(thread).unwrap())))
            });
            window.passive().unlock_all()?;
            rank.barrier();
            assert_eq!(window.local()[2..4], [TURNS, if rank.index == 0 { 9 * TURNS } else { 0 }]);
            Ok(())
        },
    );
}

pub fn random_programs_agree_with_the_model(subject: &dyn Subject) {
    let programs: Vec<_> =
        crate::program::seeds(8).map(|seed| Program::random(seed, 4, &Flavor::ANYWHERE)).collect();
    Job::new(subject, 4).run(|rank| programs.iter().try_for_each(|program| program.run(rank)));
}
