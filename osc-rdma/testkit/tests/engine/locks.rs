//! Locks are fair, and no legal mix of them deadlocks.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use osc_rdma::{Error, ErrorClass, LockKind, reduce::Op};
use osc_testkit::{Flavor, Job, program::seeds};

use crate::{each_path, each_seeded_path, hosts_of, refused};

/// Two readers keep the lock between them for as long as they can: each lets go only once the other has
/// it again, or has been kept out for a while.
#[test]
fn overlapping_readers_do_not_starve_a_writer() {
    for (simulation, by_lock_all) in
        [false, true].into_iter().flat_map(|all| each_path().map(|path| (path, all)))
    {
        let entries = AtomicUsize::new(0);
        Job::new(&simulation, 3).run(|rank| {
            let window = rank.window(Flavor::Allocated, 1)?;
            if rank.index == 0 {
                rank.await_count(&entries, 4);
                window.passive().lock(1, LockKind::Exclusive, false)?;
                window.write(1, 0, &[1])?;
                window.passive().unlock(1)?;
                return window.free();
            }
            loop {
                if by_lock_all {
                    window.passive().lock_all(false)
                } else {
                    window.passive().lock(1, LockKind::Shared, false)
                }?;
                let is_written = window.flushed(1, window.read(1, 0, 1)?)? == 1;
                let (entry, mut patience) = (entries.fetch_add(1, SeqCst) + 1, 0..200);
                rank.poll_until(|| {
                    is_written || entries.load(SeqCst) > entry || patience.next().is_none()
                });
                if by_lock_all {
                    window.passive().unlock_all()
                } else {
                    window.passive().unlock(1)
                }?;
                if is_written {
                    return window.free();
                }
            }
        });
    }
}

/// Each of two ranks holds one target under `lock_all` and wants the other's, while a writer waits at
/// both. In one fair queue for all, nobody would get on.
#[test]
fn lock_all_gets_past_writers_that_wait_for_it() {
    for simulation in each_path() {
        let (holding, writing) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Job::new(&simulation, 4).run(|rank| {
            let (window, first) = (rank.window(Flavor::Private, 1)?, rank.index % 2);
            if rank.index < 2 {
                window.passive().lock_all(false)?;
                assert_eq!(window.flushed(first, window.read(first, 0, 1)?)?, 0);
                holding.fetch_add(1, SeqCst);
                rank.await_count(&writing, 2);
                thread::sleep(Duration::from_millis(10));
                assert_eq!(window.flushed(1 - first, window.read(1 - first, 0, 1)?)?, 0);
                rank.group(1, rank.index, 2).barrier();
                window.passive().unlock_all()?;
            } else {
                rank.await_count(&holding, 2);
                writing.fetch_add(1, SeqCst);
                window.passive().lock(first, LockKind::Exclusive, false)?;
                window.write(first, 0, &[1])?;
                window.passive().unlock(first)?;
            }
            window.active().fence(false)?;
            assert_eq!(window.local(), [u64::from(rank.index < 2)]);
            window.free()
        });
    }
}

#[test]
fn ranks_that_take_several_locks_in_one_order_do_not_deadlock() {
    for simulation in each_path() {
        Job::new(&simulation, 3).run(|rank| {
            let window = rank.window(Flavor::Private, 1)?;
            for _ in 0..10 {
                (0..3).try_for_each(|target| {
                    window.passive().lock(target, LockKind::Exclusive, false)
                })?;
                for target in (0..3).rev() {
                    let count = window.flushed(target, window.read(target, 0, 1)?)?;
                    window.write(target, 0, &[count + 1])?;
                }
                (0..3).try_for_each(|target| window.passive().unlock(target))?;
            }
            rank.barrier();
            assert_eq!(window.local(), [30]);
            window.free()
        });
    }
}

#[test]
fn one_order_across_windows_does_not_deadlock_either() {
    Job::new(&hosts_of(1), 2).run(|rank| {
        let windows = [rank.window(Flavor::Private, 1)?, rank.window(Flavor::Private, 1)?];
        for _ in 0..100 {
            rank.barrier();
            for (target, window) in windows.iter().enumerate() {
                window.passive().lock(target, LockKind::Exclusive, false)?;
            }
            thread::sleep(Duration::from_micros(100));
            for (target, window) in windows.iter().enumerate() {
                window.update(target, 0, Op::Sum, &[1]).and(window.flush(target))?;
            }
            windows
                .iter()
                .enumerate()
                .try_for_each(|(target, window)| window.passive().unlock(target))?;
        }
        rank.barrier();
        assert_eq!(windows[rank.index].local(), [200]);
        windows.into_iter().try_for_each(|window| window.free())
    });
}

#[test]
fn a_thread_does_not_wait_for_the_lock_of_another() {
    Job::new(&hosts_of(1), 2).threaded(true).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        let epoch = |target| {
            window.passive().lock(target, LockKind::Exclusive, false)?;
            window.update(target, 0, Op::Sum, &[1])?;
            window.passive().unlock(target)
        };
        if rank.index == 1 {
            window.passive().lock(1, LockKind::Exclusive, false)?;
        }
        rank.barrier();
        if rank.index == 0 {
            thread::scope(|scope| {
                let waiting = scope.spawn(|| epoch(1));
                thread::sleep(Duration::from_millis(10));
                epoch(0)?;
                rank.barrier();
                waiting.join().unwrap()
            })?;
        } else {
            rank.barrier();
            window.passive().unlock(1)?;
        }
        rank.barrier();
        assert_eq!(window.local(), [1]);
        window.free()
    });
}

#[test]
fn only_the_first_of_many_epochs_asks_for_the_windows_lock() {
    let simulation = hosts_of(1);
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        let (passive, sent) = (window.passive(), || simulation.far.counts(1).messages);
        if rank.index == 1 {
            let before = sent();
            (0..10)
                .try_for_each(|_| passive.lock_all(false).and_then(|()| passive.unlock_all()))?;
            assert_eq!(sent() - before, 1);
            // It gives that back, and asks for the intent.
            (0..10).try_for_each(|_| {
                passive.lock(1, LockKind::Exclusive, false).and_then(|()| passive.unlock(1))
            })?;
            assert_eq!(sent() - before, 3);
        }
        window.free()
    });
}

/// Only its progress thread can give back the window's lock, which it has kept after its epoch.
#[test]
fn a_rank_that_computes_holds_up_no_lock_after_its_epoch() {
    for (by_lock_all, helper_thread) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let (simulation, stage) = (hosts_of(1), AtomicUsize::new(0));
        let job =
            Job::new(&simulation, 2).configure(|_, config| config.helper_thread = helper_thread);
        job.run(|rank| {
            let window = rank.window(Flavor::Private, 1)?;
            let passive = window.passive();
            rank.await_count(&stage, 1 - rank.index);
            match by_lock_all == (rank.index == 1) {
                true => passive.lock_all(false).and_then(|()| passive.unlock_all()),
                false => {
                    passive.lock(0, LockKind::Exclusive, false).and_then(|()| passive.unlock(0))
                }
            }?;
            stage.fetch_add(1, SeqCst);
            rank.compute_until(|| stage.load(SeqCst) == 2);
            window.free()
        });
    }
}

/// Unlocking it would release the lock of whoever does hold it.
#[test]
fn a_lock_that_was_given_up_opens_no_epoch() {
    for by_lock_all in [false, true] {
        let simulation = hosts_of(2);
        let job = Job::new(&simulation, 2).configure(|_, config| {
            (config.stall_after, config.stall_is_error) = (Duration::from_millis(1), true)
        });
        job.run(|rank| {
            let window = rank.window(Flavor::Allocated, 1)?;
            if rank.index == 1 {
                window.passive().lock(1, LockKind::Exclusive, false)?;
            }
            rank.barrier();
            if rank.index == 0 {
                let locked = if by_lock_all {
                    window.passive().lock_all(false)
                } else {
                    window.passive().lock(1, LockKind::Shared, false)
                };
                refused(locked, ErrorClass::Other);
                refused(window.write(1, 0, &[1]), ErrorClass::RmaSync);
                refused(window.passive().unlock(1), ErrorClass::RmaSync);
                refused(window.passive().unlock_all(), ErrorClass::RmaSync);
            }
            rank.barrier();
            if rank.index == 1 {
                window.passive().unlock(1)?;
                window
                    .passive()
                    .lock(0, LockKind::Exclusive, false)
                    .and(window.passive().unlock(0))?;
            }
            rank.barrier();
            Ok(())
        });
    }
}

/// Rank 0 gives up on the lock that rank 1 holds, and then computes. Rank 2 comes behind it in the queue.
#[test]
fn a_lock_that_timed_out_leaves_no_ticket_behind() {
    let kinds = [Some(LockKind::Exclusive), Some(LockKind::Shared), None];
    for kind in kinds {
        for (seed, simulation) in seeds(2).flat_map(each_seeded_path) {
            let is_over = AtomicUsize::new(0);
            let job = Job::new(&simulation, 3).configure(|rank, config| {
                config.stall_after = Duration::from_millis(if rank == 0 { 20 } else { 1000 });
                config.stall_is_error = true;
            });
            job.run_seeded(seed, |rank| {
                let window = rank.window(Flavor::Allocated, 1)?;
                let passive = window.passive();
                let add = || window.update(1, 0, Op::Sum, &[1]);
                if rank.index == 1 {
                    passive.lock(1, LockKind::Exclusive, false)?;
                }
                rank.barrier();
                if rank.index == 0 {
                    let epoch = match kind {
                        Some(kind) => passive.lock(1, kind, false),
                        None => passive.lock_all(false),
                    };
                    assert!(matches!(epoch, Err(Error::Stalled { .. })), "{epoch:?}");
                }
                rank.barrier();
                match rank.index {
                    0 => rank.compute_until(|| is_over.load(SeqCst) == 1),
                    1 => {
                        rank.compute_for(Duration::from_millis(2));
                        add().and(passive.unlock(1))?;
                    }
                    _ => {
                        println!("RSRDMA_TEST_SEED={seed}: {kind:?} on {}", window.path(1)?);
                        passive.lock(1, LockKind::Exclusive, false)?;
                        add().and(passive.unlock(1))?;
                        is_over.store(1, SeqCst);
                    }
                }
                rank.barrier();
                assert!(rank.index != 1 || window.local() == [2]);
                // As the owner of the window's lock, rank 0 may have spoken of its own wait.
                rank.take_warnings();
                Ok(())
            });
        }
    }
}

#[test]
fn a_lock_on_oneself_is_held_when_the_call_returns() {
    for simulation in each_path() {
        let locked = AtomicUsize::new(0);
        Job::new(&simulation, 2).run(|rank| {
            let window = rank.window(Flavor::Private, 1)?;
            rank.await_count(&locked, 1 - rank.index);
            window.passive().lock(0, LockKind::Exclusive, false)?;
            if rank.index == 1 {
                window.flushed(0, window.read(0, 0, 1)?)?;
                locked.store(1, SeqCst);
                thread::sleep(Duration::from_millis(10));
                window.write(0, 0, &[1])?;
            } else {
                assert_eq!(window.local(), [1]);
            }
            window.passive().unlock(0)?;
            window.free()
        });
    }
}

/// With no progress thread, the flushes on one window are all that can serve the other.
#[test]
fn a_rank_that_polls_its_own_window_starves_no_other() {
    for simulation in each_path() {
        Job::new(&simulation, 2).configure(|_, config| config.helper_thread = false).run(|rank| {
            let (polled, other) =
                (rank.window(Flavor::Allocated, 1)?, rank.window(Flavor::Private, 1)?);
            polled.passive().lock_all(false)?;
            other.passive().lock_all(false)?;
            if rank.index == 0 {
                while polled.flushed(0, polled.fetch(0, 0, Op::NoOp, &[0])?)? == 0 {}
                assert_eq!(other.local(), [1]);
            } else {
                other.write(0, 0, &[1])?;
                other.flush(0)?;
                polled.update(0, 0, Op::Replace, &[1])?;
            }
            polled.passive().unlock_all().and(other.passive().unlock_all())?;
            polled.free().and(other.free())
        });
    }
}
