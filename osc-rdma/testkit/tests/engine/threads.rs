//! Threads that open epochs at the same moment.

use std::{
    hint,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
};

use osc_rdma::reduce::Op;
use osc_testkit::{Flavor, Job, Rank};

use crate::hosts_of;

/// Spins at first, since a yield would take far longer than the race lasts.
fn await_value(rank: &Rank, counter: &AtomicUsize, value: usize) {
    let is_over = || counter.load(SeqCst) == value;
    (0..2000).take_while(|_| !is_over()).for_each(|_| hint::spin_loop());
    rank.compute_until(is_over);
}

#[test]
fn two_threads_may_begin_a_fence_epoch_at_once() {
    const ROUNDS: usize = 2000;
    Job::new(&hosts_of(1), 1).threaded(true).run(|rank| {
        let window = rank.window(Flavor::Allocated, 1)?;
        let [begun, ended, refusals] = [0; 3].map(AtomicUsize::new);
        // A panic would leave the other thread waiting.
        let add = || refusals.fetch_add(window.update(0, 0, Op::Sum, &[1]).is_err().into(), SeqCst);
        thread::scope(|scope| {
            scope.spawn(|| {
                for round in 1..=ROUNDS {
                    await_value(rank, &begun, round);
                    add();
                    ended.store(round, SeqCst);
                }
            });
            for round in 1..=ROUNDS {
                window.active().fence(false).unwrap();
                begun.store(round, SeqCst);
                (0..round % 16).for_each(|_| hint::spin_loop());
                add();
                await_value(rank, &ended, round);
            }
        });
        window.active().fence(false)?;
        assert_eq!((refusals.into_inner(), window.local()[0]), (0, 2 * ROUNDS as u64));
        window.free()
    });
}
