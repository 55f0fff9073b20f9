//! Notified access, which must behave alike on the engine and off it.

use rsrdma::{ErrorKind, Layout, Result, Window, flavor::Fixed, mpi::traits::*, op::Sum};

use crate::{Ranks, Scenarios, scenarios};

pub const ALL: Scenarios = scenarios![
    counts_never_show_before_data,
    counters_are_apart_and_outlast_epochs,
    every_operation_can_notify
];

const LEN: usize = 20_000;

fn counts_never_show_before_data(ranks: &Ranks) -> Result<()> {
    let builder = ranks.builder().counters(2);
    round_the_ring(ranks, ranks.served(builder.allocate(LEN)?))?;
    round_the_ring(ranks, ranks.served(builder.create(vec![0; LEN])?))
}

/// No rank flushes, so a count that waits for a flush would hang this.
fn round_the_ring(ranks: &Ranks, mut window: Window<u64, impl Fixed>) -> Result<()> {
    let blocks: Vec<_> =
        (1..=12).map(|round| vec![round; [1, 300, LEN][round as usize % 3]]).collect();
    window.lock_all(|epoch| {
        let mine = epoch.part(ranks.me)?;
        for (round, block) in (1..).zip(&blocks) {
            epoch.put_notify(block, ranks.right, 0, 0)?;
            if round % 2 == 0 {
                assert_eq!(epoch.wait_notifications(0, round)?, round);
            }
            while epoch.notifications(0)? < round {
                std::thread::yield_now();
            }
            assert!(
                mine[..block.len()].iter().rev().all(|cell| cell.get() == round),
                "round {round}"
            );
            epoch.sync()?;
            epoch.put_notify(&[], ranks.left, 0, 1)?;
            epoch.wait_notifications(1, round)?;
        }
        Ok(())
    })
}

fn counters_are_apart_and_outlast_epochs(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.served(ranks.builder().counters(64).allocate::<i32>(3)?);
    let (ends, size) = (Layout::strided(&window, 2, 1, 2)?, ranks.size);
    window.lock_all(|epoch| {
        let missing = ErrorKind::NoSuchCounter { counter: 64, counters: 64 };
        assert_eq!(epoch.put_notify(&9, 0, 1, 64), Err(missing.clone().into()));
        assert_eq!(epoch.wait_notifications(64, 1), Err(missing.into()));
        let outside = ErrorKind::OutOfRange { rank: 0, index: 3, span: 1, len: 3 };
        assert_eq!(epoch.put_notify(&9, 0, 3, 0), Err(outside.into()));
        (0..size).try_for_each(|rank| epoch.accumulate_notify(&[1, 2], rank, ends.at(0), Sum, 63))
    })?;
    window.lock_all(|epoch| {
        assert_eq!(epoch.wait_notifications(63, size as u64)?, size as u64);
        assert!(epoch.part(ranks.me)?.iter().map(|cell| cell.get()).eq([size, 0, 2 * size]));
        ranks.world.barrier();
        assert_eq!((epoch.notifications(0)?, epoch.notifications(62)?), (0, 0));
        Ok(())
    })?;

    let none = ranks.allocate::<u8>(1)?.lock_all(|epoch| epoch.notifications(0));
    assert_eq!(none, Err(ErrorKind::NoSuchCounter { counter: 0, counters: 0 }.into()));
    Ok(())
}

fn every_operation_can_notify(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.served(ranks.builder().counters(100).allocate::<i32>(2)?);
    let (to, mut seen) = (ranks.right, [0; 4]);
    let [got, rgot, fetched, rfetched] = &mut seen;
    window.lock_all(|epoch| {
        let mut all_eight = epoch.notify_threshold(99, 8)?;
        assert!(!all_eight.test()?);
        ranks.world.barrier();
        epoch.put_notify(3, to, 0, 99)?;
        epoch.rput_notify(4, to, 1, 99)?.wait()?;
        epoch.flush(to)?;
        epoch.get_notify(got, to, 0, 99)?;
        epoch.rget_notify(rgot, to, 1, 99)?.wait()?;
        epoch.flush(to)?;
        epoch.accumulate_notify(10, to, 0, Sum, 99)?;
        epoch.raccumulate_notify(20, to, 1, Sum, 99)?.wait()?;
        epoch.get_accumulate_notify(100, fetched, to, 0, Sum, 99)?;
        epoch.rget_accumulate_notify(200, rfetched, to, 1, Sum, 99)?.wait()?;
        all_eight.wait()?;
        assert!(epoch.part(ranks.me)?.iter().map(|cell| cell.get()).eq([113, 224]));
        assert_eq!((epoch.reset_notifications(99)?, epoch.notifications(99)?), (8, 0));
        epoch.put_notify(&[], to, 0, 0)
    })?;
    assert_eq!(seen, [3, 4, 13, 24]);

    window.set_counters(if ranks.me == 0 { 128 } else { 1 })?;
    assert_eq!(window.counters(), 128);
    let counts =
        window.lock_all(|epoch| Ok((epoch.notifications(0)?, epoch.notifications(127)?)))?;
    assert_eq!(counts, (0, 0));
    assert!(window.set_counters(129).is_err());
    Ok(())
}
