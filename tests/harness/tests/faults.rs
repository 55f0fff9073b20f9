//! Things going wrong, and the promises of `docs/reliability.md`. Each program says what it checks.

use std::fs;
use std::time::{Duration, Instant};

use rsrdma_harness::{Job, Route};
use tempfile::NamedTempFile;

/// For jobs whose ranks wait for each other so often that a busy machine slows them many times over.
const LONG: Duration = Duration::from_secs(600);

fn case(program: &str, name: &str) -> Job {
    Job::program(program).env("ONLY", name)
}

/// Open MPI's own transport must not be the one to use, or to miss, cross-memory attach.
fn without_open_mpis_cma(job: Job) -> Job {
    job.mca("btl_vader_single_copy_mechanism", "none").mca("smsc", "^cma")
}

mod scarcity {
    use super::*;

    fn full_backing_directory() -> Job {
        case("scarcity", "full_backing_directory")
            .shm_size("64m")
            .param("backing_directory", "/dev/shm")
    }

    fn registration_fails() -> Job {
        case("scarcity", "registration_fails").on(2, 1).param("ofi_provider_include", "tcp;ofi_rxm")
    }

    #[test]
    fn the_ring_suffices_where_cma_is_forbidden() {
        without_open_mpis_cma(case("scarcity", "cma_forbidden")).succeeds();
    }

    #[test]
    fn windows_may_be_larger_than_dev_shm() {
        case("scarcity", "small_dev_shm").shm_size("64m").succeeds();
    }

    #[test]
    fn a_full_backing_directory_is_an_error_and_never_sigbus() {
        let outcome = full_backing_directory().succeeds();
        assert!(outcome.files_left.is_empty(), "{:?}", outcome.files_left);
        let outcome = full_backing_directory().env("FATAL", "1").fails();
        outcome.assert_says(&["/dev/shm", "No space left"]);
    }

    #[test]
    fn too_few_descriptors_on_one_host() {
        let job = case("scarcity", "few_descriptors");
        job.succeeds();
        job.env("FATAL", "1").fails().assert_says(&["rank 1", "Too many open files"]);
    }

    #[test]
    fn too_few_descriptors_on_two_hosts() {
        case("scarcity", "few_descriptors").on(2, 1).succeeds();
    }

    #[test]
    fn too_little_address_space() {
        // glibc would reserve 64 MiB for the helper thread whenever that first runs, which may be
        // just after the program has measured itself to set its limit.
        case("scarcity", "little_address_space").env("MALLOC_ARENA_MAX", "1").succeeds();
    }

    #[test]
    fn a_file_size_limit_raises_no_signal() {
        case("scarcity", "small_files").succeeds();
    }

    #[test]
    fn a_failed_registration_falls_back_to_messages_with_one_warning() {
        for mode in ["auto", "basic"] {
            let outcome = registration_fails().param("ofi_mr_mode", mode).succeeds();
            assert_eq!(outcome.stderr.matches("could not be registered").count(), 1, "{outcome}");
        }
    }

    #[test]
    fn all_ranks_leave_a_provider_that_one_cannot_open() {
        let job = case("scarcity", "provider_fails_to_open").on(2, 2);
        let outcome = job.param("ofi_provider_include", "sockets,tcp;ofi_rxm").succeeds();
        outcome.assert_says(&["sockets", "Cannot allocate memory", "trying the next"]);
        assert_eq!(outcome.stderr.matches("trying the next").count(), 1, "{outcome}");
    }

    #[test]
    fn too_deep_a_datatype_is_refused_and_writes_nothing() {
        case("scarcity", "deep_datatypes").succeeds();
    }

    #[test]
    fn tiny_queues_lose_nothing() {
        Job::program("flood").args(["4"]).on(3, 1).param("ofi_queue_size", 1).succeeds();
    }
}

mod interruptions {
    use super::*;

    #[test]
    fn a_killed_rank_ends_the_job_and_leaves_nothing() {
        // Open MPI's own shared memory stays out of it, so that any file left would be ours.
        let job = case("interruptions", "killed").over(Route::Mixed).mca("btl", "self,tcp");
        let running = job.param("backing_directory", "/dev/shm").start().await_output("dying");
        let death = Instant::now();
        let outcome = running.fails();
        assert!(death.elapsed() < Duration::from_secs(10), "{outcome}");
        assert!(!outcome.stderr.contains("FAILED"), "{outcome}");
        assert!(outcome.files_left.is_empty(), "{:?}", outcome.files_left);
    }

    #[test]
    fn a_stopped_rank_holds_up_no_third_party() {
        case("interruptions", "stopped_in_mid_message").on(1, 3).succeeds();
    }

    #[test]
    fn a_cut_link_loses_and_repeats_nothing() {
        case("interruptions", "link_cut").on(2, 1).succeeds();
    }

    #[test]
    fn a_link_may_be_down_at_first_use() {
        case("interruptions", "link_cut_before_first_use").on(2, 1).succeeds();
    }

    fn stall() -> Job {
        case("interruptions", "stall").over(Route::Mixed).param("stall_seconds", 1)
    }

    #[test]
    fn a_long_wait_says_once_what_it_waits_for() {
        let log = NamedTempFile::new().unwrap();
        let to_log = r#"exec "$@" 2>>"$LOG""#;
        let outcome = stall().env("LOG", log.path()).wrapper(["sh", "-c", to_log, "sh"]).succeeds();
        let log = fs::read_to_string(log).unwrap();
        let warnings = log.lines().filter(|line| line.contains("still waiting"));
        let is_about_the_lock = |line: &&str| line.contains("lock") && line.contains("rank 0");
        assert_eq!(warnings.filter(is_about_the_lock).count(), 3, "{log}: {outcome}");
    }

    #[test]
    fn a_long_wait_can_be_an_error() {
        stall().param("stall_is_error", 1).succeeds();
    }
}

mod lifetime {
    use super::*;

    #[test]
    fn cycles_stay_flat_on_one_host() {
        Job::program("cycles").time_limit(LONG).succeeds();
    }

    #[test]
    fn cycles_stay_flat_on_two_hosts() {
        Job::program("cycles").on(2, 1).time_limit(LONG).succeeds();
    }

    /// Open MPI's own components would load libfabric just to see whether they can use it.
    fn neighbours() -> Job {
        Job::program("neighbours").mca("mtl", "^ofi")
    }

    #[test]
    fn children_and_finalize_on_one_host() {
        neighbours().succeeds();
    }

    #[test]
    fn children_and_finalize_on_two_hosts_without_the_shareable_allocator() {
        neighbours().over(Route::Mixed).param("shareable_alloc", 0).succeeds();
    }

    #[test]
    #[ignore = "needs root"]
    fn another_user_cannot_open_the_memory() {
        case("neighbours", "another_user_is_refused").succeeds();
    }
}

mod passive_target {
    use super::*;

    #[test]
    fn the_helper_serves_every_path() {
        Job::program("helper_thread").over(Route::Mixed).succeeds();
    }

    #[test]
    fn the_helper_serves_the_ring_alone_under_thread_multiple() {
        Job::program("helper_thread")
            .over(Route::WithoutCma)
            .env("THREAD_MULTIPLE", "1")
            .succeeds();
    }

    #[test]
    fn the_helper_serves_the_fabric_alone() {
        Job::program("helper_thread").over(Route::FabricOnly).succeeds();
    }

    #[test]
    fn the_helper_can_be_switched_off() {
        Job::program("helper_thread").over(Route::Mixed).param("helper_thread", 0).succeeds();
    }

    #[test]
    fn small_operations_make_no_system_call_and_no_allocation() {
        // With both, a target that has lost its core is rightly reached by cross-memory attach.
        for switched_off in ["sm_cma", "helper_thread"] {
            Job::program("small_operations").param(switched_off, 0).succeeds();
        }
    }
}

mod scale {
    use super::*;

    fn flood(hosts: usize, ranks_per_host: usize, mib_for_each_rank: usize) {
        let job = Job::program("flood").args([mib_for_each_rank.to_string()]);
        let job = job.on(hosts, ranks_per_host).time_limit(LONG);
        print!("{}", job.succeeds().stdout);
    }

    #[test]
    fn a_flood_takes_bounded_memory() {
        flood(2, 2, 96);
    }

    fn fence_behind_operations(hosts: usize, ranks_per_host: usize) {
        let case = "a_fence_completes_everybodys_operations";
        let job = Job::program("active_target").env("ONLY", case);
        job.on(hosts, ranks_per_host).time_limit(LONG).succeeds();
    }

    /// Beyond 32 ranks, set-up gathers only what differs, and peers are made on first use.
    #[test]
    fn a_window_of_34_ranks_on_2_hosts() {
        fence_behind_operations(2, 17);
    }

    #[test]
    #[ignore = "make test-long"]
    fn a_flood_of_128_ranks_on_8_hosts() {
        flood(8, 16, 2);
    }

    #[test]
    #[ignore = "make test-long"]
    fn fences_and_posts_among_64_ranks_on_8_hosts() {
        Job::program("active_target").on(8, 8).time_limit(LONG).succeeds();
    }

    #[test]
    #[ignore = "make test-long"]
    fn a_window_of_128_ranks_on_8_hosts() {
        fence_behind_operations(8, 16);
    }

    #[test]
    #[ignore = "make test-long"]
    fn a_flood_of_128_ranks_on_one_host() {
        flood(1, 128, 2);
    }
}
