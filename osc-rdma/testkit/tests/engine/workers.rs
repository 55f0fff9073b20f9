//! Further workers open only for threads, on demand and up to their limit.

use osc_rdma::{Result, reduce::Op};
use osc_testkit::{Flavor, Job, Rank, TestWindow, sim::Fault};

use crate::hosts_of;

/// A new window that is seen to work.
fn working(rank: &Rank, flavor: Flavor) -> Result<TestWindow<'_>> {
    let window = rank.window(flavor, 1)?;
    window.active().fence(false)?;
    window.update(rank.after(1), 0, Op::Sum, &[7])?;
    window.active().fence(true)?;
    assert_eq!(window.local(), [7]);
    Ok(window)
}

#[test]
fn each_live_window_of_a_threaded_program_opens_a_worker_up_to_the_limit() {
    for threaded in [false, true] {
        let simulation = hosts_of(1);
        // Ranks need not agree on the limit.
        let job = Job::new(&simulation, 3).configure(|rank, config| config.workers = 1 + rank);
        job.threaded(threaded).run_seeded(0, |rank| {
            let workers = || simulation.far.counts(rank.index).interfaces;
            assert_eq!(workers(), 0);
            for _ in 0..3 {
                working(rank, Flavor::Private)?.free()?;
                assert_eq!(workers(), 1);
            }
            let (limit, mut windows) = (if threaded { 1 + rank.index } else { 1 }, Vec::new());
            for alive in 1..=5 {
                windows.push(working(rank, Flavor::Private)?);
                assert_eq!(workers(), limit.min(alive));
            }
            windows.into_iter().try_for_each(TestWindow::free)
        });
    }
}

#[test]
fn mapped_windows_open_no_further_worker() {
    let simulation = hosts_of(2);
    Job::new(&simulation, 2).threaded(true).run_seeded(0, |rank| {
        let windows = [Flavor::Allocated, Flavor::Shared, Flavor::Shareable]
            .map(|flavor| working(rank, flavor));
        assert_eq!(simulation.near.counts(rank.index).interfaces, 1);
        windows.into_iter().try_for_each(|window| window?.free())
    });
}

#[test]
fn a_rank_whose_nic_has_no_further_context_shares_its_first_worker() {
    let simulation = hosts_of(1);
    Job::new(&simulation, 2).threaded(true).run_seeded(0, |rank| {
        let first = working(rank, Flavor::Private);
        simulation.far.inject(1, Fault::Open);
        let windows = [first, working(rank, Flavor::Private), working(rank, Flavor::Dynamic)];
        assert_eq!(simulation.far.counts(rank.index).interfaces, [3, 1][rank.index]);
        windows.into_iter().try_for_each(|window| window?.free())
    });
}
