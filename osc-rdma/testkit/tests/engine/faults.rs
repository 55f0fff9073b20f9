//! When the machine fails, every rank learns why, and none hangs.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use osc_rdma::{Error, ErrorClass, Hints, LockKind, RequestId, btl::Posted, reduce::Op};
use osc_testkit::{Flavor, Job, sim::Fault};

use crate::{hosts_of, refused};

/// The allocations that outlast windows: the range locks.
const KEPT: usize = 1;

#[test]
fn one_ranks_failure_fails_the_constructor_on_all_with_its_cause() {
    for fault in [Fault::NoOffer, Fault::Open, Fault::Registration] {
        let simulation = hosts_of(2);
        simulation.far.inject(2, fault);
        Job::new(&simulation, 4).run(|rank| {
            let message = rank.window(Flavor::Allocated, 4).err().expect("no window").to_string();
            assert!(message.contains(&format!("simulated {fault:?} fault")), "{message}");
            assert_eq!(simulation.far.counts(rank.index).registrations, 0);
            assert_eq!(simulation.heaps.allocations(rank.index), KEPT);
            rank.barrier();
            simulation.far.mend(2, fault);
            rank.window(Flavor::Allocated, 4)?.free()
        });
    }
}

#[test]
fn a_provider_that_one_rank_cannot_open_moves_all_to_the_next_with_one_warning() {
    for (is_faulty, offer) in [(false, "first"), (true, "second")] {
        let simulation = hosts_of(1);
        if is_faulty {
            simulation.far.inject(2, Fault::FirstOffer);
        }
        Job::new(&simulation, 3).run_seeded(0, |rank| {
            for _ in 0..2 {
                let window = rank.window(Flavor::Private, 1)?;
                window.active().fence(false)?;
                window.write(rank.after(1), 0, &[7])?;
                window.active().fence(true)?;
                assert_eq!(window.local(), [7]);
                window.free()?;
            }
            let counts = simulation.far.counts(rank.index);
            assert_eq!((counts.offer, counts.interfaces), (offer, 1));
            if rank.index == 0 && is_faulty {
                let [warning] = rank.take_warnings().try_into().unwrap();
                let parts = ["rank 2", "simulated FirstOffer fault", "trying the next"];
                assert!(parts.iter().all(|part| warning.contains(part)), "{warning}");
            }
            Ok(())
        });
    }
}

/// The BTL panics under a worker's lock: on the application's thread, or as the progress thread replies.
#[test]
fn a_panic_inside_the_engine_fails_every_window_and_request_of_its_process() {
    for is_on_progress_thread in [false, true] {
        let (simulation, has_panicked) = (hosts_of(1), Arc::new(AtomicBool::new(false)));
        let is_armed = AtomicBool::new(false);
        Job::new(&simulation, 3).threaded(true).run(|rank| {
            let windows = [rank.window(Flavor::Private, 1)?, rank.window(Flavor::Private, 1)?];
            windows.iter().try_for_each(|window| window.passive().lock_all(true))?;
            simulation.far.inject(2, Fault::Pause);
            rank.barrier();
            if rank.index == 0 {
                let result = windows[1].request_read(2, 0, 1)?;
                assert_eq!(windows[1].watch(2, Some(RequestId(7)))?, Posted::Pending);
                rank.poll_until(|| simulation.far.counts(2).pending > 0);
                let flag = has_panicked.clone();
                simulation.far.tamper(0, move |_| {
                    flag.store(true, SeqCst);
                    panic!("a simulated bug");
                });
                is_armed.store(true, SeqCst);
                if is_on_progress_thread {
                    rank.compute_until(|| has_panicked.load(SeqCst));
                } else {
                    let flush = || windows[0].write(1, 0, &[1]).and_then(|_| windows[0].flush(1));
                    assert!(panic::catch_unwind(AssertUnwindSafe(flush)).is_err());
                }
                for window in &windows {
                    let outcome = window.write(1, 0, &[1]).and_then(|_| window.flush(1));
                    assert!(matches!(outcome, Err(Error::Panicked)), "{outcome:?}");
                }
                let finished = rank.engine.finished_request();
                assert!(
                    matches!(finished, Some((RequestId(7), Err(Error::Panicked)))),
                    "{finished:?}"
                );
                rank.engine.shutdown();
                assert_eq!(rank.take_warnings().len(), usize::from(is_on_progress_thread));
                assert_eq!(
                    (simulation.far.counts(0).interfaces, result.read()),
                    (0, vec![u64::MAX])
                );
            } else if rank.index == 1 && is_on_progress_thread {
                rank.poll_until(|| is_armed.load(SeqCst));
                windows[0].request_read(0, 0, 1)?;
            }
            rank.barrier();
            Ok(())
        });
    }
}

#[test]
fn one_ranks_bad_argument_fails_the_constructor_on_all() {
    Job::new(&hosts_of(2), 3).run(|rank| {
        let (world, hints, is_odd) = (rank.world(), Hints::default(), rank.index == 1);
        refused(
            world.window(Flavor::Allocated, if is_odd { 1 << 60 } else { 8 }, 8, hints),
            ErrorClass::NoMem,
        );
        refused(
            world.window(Flavor::Private, 8, if is_odd { 0 } else { 8 }, hints),
            ErrorClass::Disp,
        );
        refused(
            rank.window(if is_odd { Flavor::Dynamic } else { Flavor::Allocated }, 1),
            ErrorClass::Arg,
        );
        refused(rank.window(Flavor::Shared, 1), ErrorClass::RmaShared);
        rank.window(Flavor::Private, 1)?.free()
    });
}

#[test]
fn ranks_that_disagree_on_a_parameter_are_told_which() {
    Job::new(&hosts_of(1), 3)
        .configure(|rank, config| config.agreed = vec![("rails".into(), (rank / 2).to_string())])
        .run(|rank| {
            let message = refused(rank.window(Flavor::Private, 1), ErrorClass::Arg);
            assert!(message.contains("rails = 0") && message.contains("rails = 1"), "{message}");
            Ok(())
        });
}

#[test]
fn a_host_without_shared_memory_or_its_btl_takes_another_path() {
    for (has_btl, path) in [(true, "near"), (false, "far")] {
        let simulation = hosts_of(3);
        simulation.heaps.exhaust(1);
        if !has_btl {
            simulation.near.inject(1, Fault::Open);
        }
        Job::new(&simulation, 3).run(|rank| {
            let window = rank.window(Flavor::Allocated, 1)?;
            assert!(rank.index == 1 || window.path(1)? == path);
            for target in 0..3 {
                window.passive().lock(target, LockKind::Exclusive, false)?;
                let count = window.flushed(target, window.read(target, 0, 1)?)?;
                window.write(target, 0, &[count + 1])?;
                window.passive().unlock(target)?;
            }
            window.active().fence(false)?;
            assert_eq!(window.local(), [3]);
            window.free()
        });
    }
}

#[test]
fn a_failed_transfer_is_reported_by_the_flush_and_the_window_goes_on() {
    let simulation = hosts_of(1);
    Job::new(&simulation, 2).run(|rank| {
        let (window, other) = (rank.window(Flavor::Private, 4096)?, rank.after(1));
        window.passive().lock_all(false)?;
        simulation.far.inject(rank.index, Fault::Transfer);
        window.write(other, 0, &[1; 4096])?;
        assert!(
            refused(window.flush(other), ErrorClass::Other).contains("simulated Transfer fault")
        );
        simulation.far.mend(rank.index, Fault::Transfer);
        window.write(other, 0, &[2; 4096])?;
        window.passive().unlock_all()?;
        rank.barrier();
        assert!(window.local() == [2; 4096]);
        window.free()
    });
}

#[test]
fn a_lost_message_fails_the_windows_that_depend_on_it_and_no_other() {
    let simulation = hosts_of(2);
    Job::new(&simulation, 3).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        if rank.index == 0 {
            window.passive().lock_all(false)?;
            simulation.far.inject(0, Fault::Link);
            window.write(2, 0, &[1])?;
            assert!(refused(window.flush(2), ErrorClass::Other).contains("simulated Link fault"));
            refused(window.passive().unlock_all(), ErrorClass::Other);
        }
        rank.barrier();
        if rank.index < 2 {
            let local =
                rank.group(1, rank.index, 2).window(Flavor::Private, 8, 8, Hints::default())?;
            local.active().fence(false)?;
            local.update(1 - rank.index, 0, Op::Sum, &[5])?;
            local.active().fence(false)?;
            assert_eq!(local.local(), [5]);
            local.free()?;
        }
        Ok(())
    });
}

#[test]
fn a_long_wait_says_once_what_it_waits_for_or_fails() {
    for stall_is_error in [false, true] {
        let simulation = hosts_of(1);
        let job = Job::new(&simulation, 2).configure(|rank, config| {
            config.stall_after = if rank == 0 { Duration::from_millis(5) } else { Duration::MAX };
            config.stall_is_error = stall_is_error;
        });
        job.run(|rank| {
            let window = rank.window(Flavor::Private, 1)?;
            simulation.far.inject(1, Fault::Pause);
            rank.barrier();
            if rank.index == 0 {
                window.passive().lock_all(true)?;
                let result = window.request_read(1, 0, 1)?;
                if stall_is_error {
                    assert!(refused(window.flush(1), ErrorClass::Other).contains("rank 1"));
                    simulation.far.mend(1, Fault::Pause);
                    rank.poll_until(|| {
                        simulation.far.counts(1).messages == 1
                            && simulation.far.counts(0).pending == 0
                    });
                    assert_eq!(
                        result.read(),
                        [u64::MAX],
                        "a late reply reached a buffer that was given back"
                    );
                } else {
                    assert_eq!(window.flushed(1, result)?, 0);
                }
            } else if !stall_is_error {
                let mut warnings = Vec::new();
                rank.compute_until(|| {
                    warnings = rank.take_warnings();
                    !warnings.is_empty()
                });
                assert!(warnings.len() == 1 && warnings[0].contains("rank 1"), "{warnings:?}");
                std::thread::sleep(Duration::from_millis(20));
                simulation.far.mend(1, Fault::Pause);
            }
            rank.barrier();
            Ok(())
        });
    }
}

#[test]
fn sibling_groups_create_and_free_windows_at_once_and_keep_nothing() {
    let simulation = hosts_of(3);
    Job::new(&simulation, 4).run(|rank| {
        let (place, group) = (rank.index / 2, rank.group(1 + rank.index % 2, rank.index / 2, 2));
        for flavor in
            Flavor::ANYWHERE.repeat(3).into_iter().filter(|&flavor| flavor != Flavor::Shareable)
        {
            let window = group.window(flavor, 8 << 12, 8, Hints::default())?;
            window.active().fence(false)?;
            window.write(1 - place, 0, &[rank.index as u64; 1 << 12])?;
            window.active().fence(false)?;
            assert_eq!(window.local()[4095], rank.after(2) as u64);
            window.free()?;
        }
        let held =
            [&simulation.near, &simulation.far].map(|btl| btl.counts(rank.index).registrations);
        assert_eq!((held, simulation.heaps.allocations(rank.index)), ([0, 0], KEPT));
        Ok(())
    });
}
