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
fn a_failed_allocation_is_named_once() {
    let job = Job::program("window_memory").env("ONLY", "more_than_the_host_has");
    for job in [job.clone(), job.env("SHARED", "1")] {
        let outcome = job.fails();
        let line = outcome.stderr.lines().find(|line| line.contains("the host has"));
        assert_eq!(line.map(|line| line.matches("cannot allocate").count()), Some(1), "{outcome}");
    }
}

/// Runs a program on one host, and on two of which the second has a rank without neighbours.
fn on_one_host_and_two(job: Job) {
    job.succeeds();
    job.spread(3, 2).succeeds();
}

/// For programs that take their blocks from `malloc` under that option, and else from `MPI_Alloc_mem`.
fn with_and_without_a_shared_heap(job: Job) {
    job.clone().share_heap().env("SHARE_HEAP", "1").succeeds();
    on_one_host_and_two(job);
}

#[test]
fn children_see_what_they_do_on_stock() {
    with_and_without_a_shared_heap(Job::program("children"));
}

#[test]
fn altered_pages_behave_as_on_stock() {
    with_and_without_a_shared_heap(Job::program("altered_pages"));
}

#[test]
fn alloc_mem_is_private_without_memory_hooks() {
    // UCX's hooks would take the place of Open MPI's.
    let job = Job::program("component").env("ONLY", "who_serves").env("UCX_MEM_EVENTS", "no");
    let outcome = job.mca("memory", "^patcher").succeeds();
    assert!(outcome.stdout.contains("our window, private memory"), "{outcome}");
}

#[test]
fn windows_on_the_programs_own_segments_reach_their_owners() {
    on_one_host_and_two(Job::program("own_segments"));
}

#[test]
fn ranks_admit_tracers_only_for_cross_memory_attach() {
    on_one_host_and_two(Job::program("tracing_rights").mca("btl", "self,tcp"));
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
