//! RDMA and messages take different roads, and neither may overtake the other where a program could tell.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use osc_rdma::{LockKind, Result, reduce::Op};
use osc_testkit::{
    Calls, Flavor, Job, Rank, TestWindow,
    program::seeds,
    sim::{Behavior, Fault, Simulation, Topology},
};

use crate::{each_seeded_path, hosts_of};

/// Enough for RDMA.
static DATA: [u64; 4096] = [1; 4096];

/// Long enough for whatever could overtake to do so.
const HEAD_START: Duration = Duration::from_millis(30);

/// Rank 0's `origin` writes to rank 1 while its transfers are held up. Rank 1's `target` returns when it
/// has been told that the data is there. The put itself is `put`, which both must call.
fn told_only_after_the_data(
    origin: impl Fn(&Rank, &TestWindow, &dyn Fn() -> Result<()>) -> Result<()> + Sync,
    target: impl Fn(&TestWindow, &dyn Fn() -> Result<()>) -> Result<()> + Sync,
) {
    let simulation = hosts_of(1);
    simulation.far.inject(0, Fault::Congestion);
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, DATA.len())?;
        let put = || {
            if rank.index == 0 {
                window.write(1, 0, &DATA)?;
                assert_eq!(simulation.far.counts(0).transfers, 1);
                let far = simulation.far.clone();
                thread::spawn(move || {
                    thread::sleep(HEAD_START);
                    far.mend(0, Fault::Congestion);
                });
            }
            rank.barrier();
            Ok(())
        };
        if rank.index == 0 {
            origin(rank, &window, &put)?;
        } else {
            target(&window, &put)?;
            assert!(window.local() == DATA);
        }
        rank.barrier();
        Ok(())
    });
}

#[test]
fn a_fence_does_not_overtake_a_transfer() {
    let epoch = |window: &TestWindow, put: &dyn Fn() -> Result<()>| {
        window.active().fence(false).and(put()).and(window.active().fence(false))
    };
    told_only_after_the_data(|_, window, put| epoch(window, put), epoch);
}

/// The result buffer may lie in a window, which the others are free to read after their fence.
#[test]
fn nobody_leaves_a_fence_before_all_fetched_data_has_landed() {
    let (simulation, can_land) = (hosts_of(1), AtomicBool::new(false));
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        window.active().fence(false)?;
        rank.barrier();
        if rank.index == 1 {
            window.active().fence(false)?;
            assert!(can_land.load(SeqCst));
            return window.free();
        }
        simulation.far.inject(0, Fault::Pause);
        window.request_read(1, 0, 1)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(HEAD_START);
                can_land.store(true, SeqCst);
                simulation.far.mend(0, Fault::Pause);
            });
            window.active().fence(false)
        })?;
        window.free()
    });
}

#[test]
fn a_complete_does_not_overtake_a_transfer() {
    told_only_after_the_data(
        |_, window, put| {
            window.active().start(&[1], false).and(put()).and(window.active().complete())
        },
        |window, put| window.active().post(&[0], false).and(put()).and(window.active().wait()),
    );
}

#[test]
fn an_unlock_does_not_overtake_a_transfer() {
    let lock = |window: &TestWindow, put: &dyn Fn() -> Result<()>| {
        put().and(window.passive().lock(1, LockKind::Exclusive, false))
    };
    told_only_after_the_data(
        |_, window, put| {
            window
                .passive()
                .lock(1, LockKind::Shared, false)
                .and(put())
                .and(window.passive().unlock(1))
        },
        lock,
    );
    told_only_after_the_data(
        |_, window, put| {
            window.passive().lock_all(false).and(put()).and(window.passive().unlock_all())
        },
        lock,
    );
}

#[test]
fn a_notification_without_data_does_not_overtake_a_transfer() {
    told_only_after_the_data(
        |rank, window, put| {
            window.passive().lock_all(false).and(put())?;
            // SAFETY: there is no data.
            unsafe { window.put_notify(rank.words(&[]).buffer(), window.target(1, 0, 0), 0) }?;
            window.passive().unlock_all()
        },
        |window, put| put().and(window.counters().wait(0, |count| count > 0)),
    );
}

#[test]
fn a_flag_does_not_overtake_a_transfer_that_is_complete_locally() {
    let simulation = Simulation::new(Topology::RanksPerHost(1), Behavior::NIC);
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 2)?;
        window.passive().lock_all(true)?;
        if rank.index == 0 {
            simulation.far.inject(0, Fault::Congestion);
            window.write(1, 0, &[7])?;
            window.flush_local(1)?;
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(HEAD_START);
                    simulation.far.mend(0, Fault::Congestion);
                });
                window.update(1, 1, Op::Sum, &[1]).and_then(|()| window.flush_local(1))
            })?;
        } else {
            rank.poll_until(|| window.local()[1] == 1);
            assert_eq!(window.local(), [7, 1]);
        }
        window.passive().unlock_all()?;
        window.free()
    });
}

/// Puts and gets of one word and of many, and accumulates, take every road between them.
#[test]
fn operations_on_the_same_bytes_keep_their_order_on_any_road() {
    const LAST: usize = DATA.len() - 1;
    for (seed, simulation) in seeds(3).flat_map(each_seeded_path) {
        Job::new(&simulation, 2).run_seeded(seed, |rank| {
            let (window, next) = (rank.window(Flavor::Private, DATA.len())?, rank.after(1));
            let (mut rng, mut value, mut reads) = (fastrand::Rng::with_seed(seed), 0, Vec::new());
            window.passive().lock_all(true)?;
            for _ in 0..20 {
                let start = if rng.bool() { LAST } else { 0 };
                value += 1;
                match rng.bool() {
                    true => {
                        window.write(next, start, &vec![value; DATA.len() - start]).map(drop)?
                    }
                    false => window.update(next, LAST, Op::Replace, &[value])?,
                }
                let start = if rng.bool() { LAST } else { 0 };
                reads.push((window.request_read(next, start, DATA.len() - start)?, value));
            }
            window.passive().unlock_all()?;
            for (found, value) in reads {
                assert_eq!(found.read().last(), Some(&value), "RSRDMA_TEST_SEED={seed}");
            }
            window.free()
        });
    }
}

#[test]
fn unchecked_epochs_alternate_with_checked_ones_and_with_locks() {
    Job::new(&hosts_of(1), 2).run(|rank| {
        let (window, other) = (rank.window(Flavor::Private, 1)?, [rank.after(1)]);
        for (epoch, no_check) in (1..).zip([true, false, false, true]) {
            window.active().post(&other, no_check)?;
            rank.barrier();
            window.active().start(&other, no_check).and(window.update(
                other[0],
                0,
                Op::Sum,
                &[1],
            ))?;
            window.active().complete().and(window.active().wait())?;
            assert_eq!(window.local(), [epoch]);
            rank.barrier();
            window.passive().lock(other[0], LockKind::Exclusive, false)?;
            assert_eq!(window.flushed(other[0], window.read(other[0], 0, 1)?)?, epoch);
            window.passive().unlock(other[0])?;
            rank.barrier();
        }
        window.free()
    });
}

#[test]
fn the_first_fetch_on_each_of_many_windows_returns_with_its_result() {
    Job::new(&hosts_of(1), 2).run_seeded(1, |rank| {
        let windows =
            (0..65).map(|_| rank.window(Flavor::Private, 1)).collect::<Result<Vec<_>>>()?;
        windows.iter().try_for_each(|window| window.passive().lock_all(true))?;
        for window in &windows {
            assert_eq!(window.fetch(rank.after(1), 0, Op::Sum, &[1])?.read(), [0]);
        }
        windows.iter().try_for_each(|window| window.passive().unlock_all())?;
        windows.into_iter().try_for_each(TestWindow::free)
    });
}

#[test]
fn a_long_accumulate_is_read_in_place_and_before_its_call_returns() {
    const WORDS: usize = 17_000;
    for seed in seeds(3) {
        let simulation =
            Simulation::seeded(Topology::RanksPerHost(1), [Behavior::HOSTILE; 2], seed);
        Job::new(&simulation, 2).run_seeded(seed, |rank| {
            let window = rank.window(Flavor::Private, WORDS)?;
            window.active().fence(false)?;
            for operation in [Op::Replace, Op::Sum] {
                let origin = rank.words(&[3; WORDS]);
                // SAFETY: the buffer lives as long as the job.
                unsafe {
                    window.accumulate(
                        origin.buffer(),
                        window.target(rank.after(1), 0, WORDS),
                        operation,
                    )
                }?;
                origin.scribble();
            }
            window.active().fence(true)?;
            assert!(window.local() == [6; WORDS], "seed {seed}");
            assert!(simulation.far.counts(rank.index).gathered > 0, "seed {seed}");
            window.free()
        });
    }
}
