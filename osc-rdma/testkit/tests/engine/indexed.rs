//! Indexed calls: their errors, their cost in messages, and their atomicity. The random programs check their results.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use osc_rdma::{
    ErrorClass, LockKind,
    RowOperation::{Accumulate, FetchAndOp, Get, Put},
    reduce::Op,
};
use osc_testkit::{Flavor, Job};

use crate::{hosts_of, refused};

/// More than are sorted at a time.
const MANY: usize = 20_000;

#[test]
fn a_wrong_index_is_named_and_nothing_is_written_however_late_it_comes() {
    Job::new(&hosts_of(2), 3).run(|rank| {
        let window = rank.window(Flavor::Allocated, 2 * rank.index + 3)?;
        window.active().fence(false)?;
        for (position, index) in [(0, 6), (7, -1), (MANY - 1, i64::MAX)] {
            let mut indices = Vec::from_iter((0..6).cycle().take(MANY));
            indices[position] = index;
            assert_eq!(
                refused(window.rows(Put, &indices, 2, 1), ErrorClass::RmaRange),
                format!("index {index}, at position {position}, is not among the window's 6 rows")
            );
        }
        window.active().fence(true)?;
        assert!(window.local().iter().all(|&word| word == 0));
        window.free()
    });
}

#[test]
fn every_target_must_be_in_the_epoch_and_the_window_must_not_be_dynamic() {
    Job::new(&hosts_of(1), 2).run(|rank| {
        let (window, dynamic) =
            (rank.window(Flavor::Private, 1)?, rank.window(Flavor::Dynamic, 1)?);
        window.passive().lock(0, LockKind::Shared, false)?;
        let mut indices = vec![0; MANY];
        indices.push(1);
        assert_eq!(
            refused(window.rows(Put, &indices, 1, 1), ErrorClass::RmaSync),
            format!("the row at position {MANY}: target 1 is in no access epoch of this rank")
        );
        refused(window.rows(Accumulate(Op::MaxLoc), &[0], 1, 1), ErrorClass::Op);
        refused(dynamic.rows(Get, &[0], 1, 0), ErrorClass::RmaFlavor);
        window.passive().unlock(0)?;
        rank.barrier();
        assert_eq!(window.local(), [0]);
        window.free()?;
        dynamic.free()
    });
}

#[test]
fn rows_reach_a_computing_host_in_a_few_messages() {
    let (simulation, is_done) = (hosts_of(1), AtomicBool::new(false));
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 1000)?;
        if rank.index == 0 {
            window.passive().lock_all(true)?;
            let before = simulation.far.counts(0);
            window.rows(
                Accumulate(Op::Sum),
                &Vec::from_iter((1000..2000).chain(1000..2000)),
                1,
                3,
            )?;
            window.passive().unlock_all()?;
            let after = simulation.far.counts(0);
            // Each row takes 4 bytes beside its own 8, and a message holds 8 KiB.
            assert!(
                after.messages - before.messages <= 4
                    && after.bytes - before.bytes < 2000 * 12 + 200
            );
            is_done.store(true, SeqCst);
        } else {
            rank.compute_until(|| is_done.load(SeqCst));
            assert_eq!(window.local(), [6; 1000]);
        }
        window.free()
    });
}

/// A row of three words straddles some granules' ends, and the table has more granules than there are locks.
#[test]
fn racing_calls_and_single_accumulates_lose_no_update() {
    const ROWS: usize = 50_000;
    const HOT: [i64; 4] = [0, 1365, 1366, 43_690];
    Job::new(&hosts_of(3), 4).run(|rank| {
        let window = rank.window(Flavor::Allocated, if rank.index == 0 { 3 * ROWS } else { 0 })?;
        let indices = Vec::from_iter((0..ROWS as i64).flat_map(|row| [row, HOT[row as usize % 4]]));
        window.active().fence(false)?;
        if rank.index == 1 {
            (0..ROWS).try_for_each(|turn| {
                window.update(0, 3 * HOT[turn % 4] as usize, Op::Sum, &[1; 3])
            })?;
        } else {
            window.rows(Accumulate(Op::Sum), &indices, 3, 1)?;
        }
        window.active().fence(true)?;
        for (row, words) in (0..).zip(window.local().chunks(3)) {
            assert_eq!(
                words,
                [3 + if HOT.contains(&row) { ROWS as u64 } else { 0 }; 3],
                "row {row}"
            );
        }
        window.free()
    });
}

#[test]
fn the_uses_of_a_row_take_effect_in_order_across_batches() {
    Job::new(&hosts_of(1), 2).run(|rank| {
        let window = rank.window(Flavor::Allocated, 2)?;
        window.active().fence(false)?;
        let indices = Vec::from_iter(
            [0, 2].map(|row| row + rank.index as i64).into_iter().cycle().take(MANY),
        );
        let tickets = window.rows(FetchAndOp(Op::Sum), &indices, 1, 1)?;
        window.active().fence(true)?;
        assert!(tickets.read().into_iter().eq((0..MANY as u64).map(|position| position / 2)));
        window.free()
    });
}
