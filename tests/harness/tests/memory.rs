//! The memory that rsrdma allocates, and who can reach it. Each program says what it checks.

use rsrdma_harness::{Job, Mpi, Route, rsrdma_binary};

#[test]
fn no_page_is_replaced_unseen() {
    // Without its thread, the heap gives pages back at once and so far more often.
    Job::program("pinned_pages").over(Route::OneHost).param("helper_thread", 0).succeeds();
    Job::program("pinned_pages").over(Route::Mixed).succeeds();
}

#[test]
fn reused_memory_carries_its_new_data() {
    Job::program("reused_memory").over(Route::Mixed).succeeds();
}

#[test]
fn windows_start_as_zeros_and_take_only_what_they_need() {
    // glibc would reserve 64 MiB for each thread, whenever that first runs.
    let job = Job::program("window_memory").env("MALLOC_ARENA_MAX", "1");
    job.clone().over(Route::OneHost).succeeds();
    // The third rank is alone on its host.
    job.spread(3, 2).succeeds();
}

#[test]
fn ended_workers_leave_no_memory() {
    let job = Job::program("workers").args([rsrdma_binary()]).on(1, 1);
    // Open MPI's own shared memory stays out of it, so that any growth would be ours.
    job.mca("btl", "self,tcp").succeeds();
}

mod closed_ranks_share_memory {
    use super::*;

    fn check(job: Job) {
        // Open MPI's own shared memory stays out of it, so that any file left would be ours.
        let job = job.mca("btl", "self,tcp");
        for route in [Route::OneHost, Route::Mixed] {
            let outcome = job.clone().over(route).succeeds();
            assert!(outcome.files_left.is_empty(), "{:?}", outcome.files_left);
        }
    }

    #[test]
    fn in_a_user_namespace_each() {
        check(Job::program("closed_ranks").wrapper(["unshare", "--user", "--map-root-user"]));
    }

    #[test]
    fn when_not_dumpable() {
        check(Job::program("closed_ranks").env("NOT_DUMPABLE", "1"));
    }
}

#[test]
fn a_shared_heap_serves_every_allocation_call() {
    Job::program("share_heap").share_heap().over(Route::OneHost).succeeds();
}

#[test]
fn a_shared_heap_refuses_another_allocator() {
    let other = Mpi::selected().compile_library("other_allocator", "libother.so");
    let outcome = Job::program("share_heap").share_heap().env("LD_PRELOAD", other).fails();
    outcome.assert_says(&["--share-heap replaces malloc", "libother.so"]);
}

#[test]
fn neighbours_reach_a_stopped_rank() {
    Job::program("no_target_cpu").succeeds();
}
