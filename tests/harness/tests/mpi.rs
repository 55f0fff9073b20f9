//! The programs of `tests/programs`, under real `mpirun`. Each checks its own values and paths.

use std::time::Duration;

use rsrdma_harness::{Job, Route, with_common_programs};

/// Makes a module with one test for each [`Route`].
macro_rules! over_every_route {
    ($($program:ident),* $(,)?) => {
        $(over_every_route!($program: Job::program(stringify!($program)));)*
    };
    ($(#[$attribute:meta])* $name:ident: $job:expr) => {
        mod $name {
            use super::*;
            over_every_route!(@test $(#[$attribute])* one_host, OneHost, $job);
            over_every_route!(@test $(#[$attribute])* without_cma, WithoutCma, $job);
            over_every_route!(@test $(#[$attribute])* fabric_only, FabricOnly, $job);
            over_every_route!(@test $(#[$attribute])* mixed, Mixed, $job);
        }
    };
    (@test $(#[$attribute:meta])* $name:ident, $route:ident, $job:expr) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $job.over(Route::$route).succeeds();
        }
    };
}

with_common_programs!(over_every_route);

over_every_route!(without_helper_thread: Job::program("passive_target").param("helper_thread", 0));

over_every_route!(threads_on_one_worker: Job::program("threads").param("workers", 1).env("ONLY", "threads_make_windows_at_once"));

/// The protocols for a NIC, and thresholds as a user might set them, on whatever carries the bytes here.
mod any_protocol {
    use super::*;

    fn check(job: impl Fn(&str) -> Job) {
        for program in ["datatypes", "dynamic", "requests"] {
            job(program).on(2, 2).succeeds();
        }
        job("random_programs").args(["1", "50"]).on(2, 2).succeeds();
    }

    fn with_sizes(program: &str, sizes: &str) -> Job {
        let kinds = ["put", "get", "dynamic_put", "dynamic_get"];
        let names = ["sm", "ofi"].map(|path| kinds.map(|kind| format!("{path}_rdma_{kind}")));
        names.concat().iter().fold(Job::program(program), |job, name| job.param(name, sizes))
    }

    #[test]
    fn as_on_a_nic() {
        check(|program| {
            let job = Job::program(program).param("ofi_offload", "on").param("ofi_rdma_blocks", 4);
            // Each of millions of blocks is a read over TCP, which takes minutes on libfabric 2.
            job.time_limit(Duration::from_secs(600))
        });
    }

    #[test]
    fn rdma_for_odd_ranges() {
        check(|program| with_sizes(program, "0-9,100-3k,64k-"));
    }

    #[test]
    fn messages_alone() {
        check(|program| with_sizes(program, "none"));
    }
}

over_every_route!(lenient: Job::program("lenient").param("lenient", 1));

/// The same calls are refused by default. Each kind gets one line, which names the way out.
#[test]
fn strict_by_default() {
    for route in [Route::OneHost, Route::Mixed] {
        let outcome = Job::program("lenient").over(route).succeeds();
        let about_swaps = |line: &&str| line.starts_with("rsrdma: rank 0: MPI_Compare_and_swap");
        assert_eq!(outcome.stderr.lines().filter(about_swaps).count(), 1, "{outcome}");
        for call in [
            "Compare_and_swap",
            "Accumulate",
            "Get",
            "Win_flush",
            "Win_flush_all",
            "Win_fence",
            "Win_free",
        ] {
            outcome.assert_says(&[&format!("MPI_{call}: "), "RSRDMA_LENIENT"]);
        }
    }
}

mod no_needless_wait {
    use super::*;

    fn job() -> Job {
        Job::program("no_needless_wait")
    }

    over_every_route!(for_a_rank_that_computes: job());
    over_every_route!(without_a_progress_thread: job().param("helper_thread", 0));
    over_every_route!(for_a_lock_given_up: job().param("stall_seconds", 2).param("stall_is_error", 1));
}

#[test]
fn every_record_is_traced_at_verbose_3() {
    let job = Job::program("accumulate_to_all").on(2, 1).param("verbose", 3);
    let outcome = job.succeeds();
    outcome.assert_says(&["rank 0", "sends", "accumulate"]);
    outcome.assert_says(&["rank 1", "receives", "accumulate"]);
}

over_every_route!(random_programs: Job::program("random_programs").args(["1", "100"]));

over_every_route!(#[ignore = "make test-long"] many_random_programs: many_random_programs());

/// `RSRDMA_TEST_SEEDS="FIRST COUNT"` chooses others.
fn many_random_programs() -> Job {
    let seeds = std::env::var("RSRDMA_TEST_SEEDS").unwrap_or_else(|_| "1000 5000".into());
    Job::program("random_programs")
        .args(seeds.split_whitespace())
        .time_limit(Duration::from_secs(3600))
}

#[test]
#[ignore = "make test-long"]
fn huge_transfers() {
    let job = Job::program("huge_transfers").time_limit(Duration::from_secs(900));
    job.succeeds();
    job.clone().param("sm_cma", 0).succeeds();
    job.on(2, 1).succeeds();
}

/// The fault that rsrdma exists to rule out.
mod accumulate_to_all {
    use super::Job;

    fn check(btls: &str, mr_mode: &str) {
        Job::program("accumulate_to_all")
            .on(2, 2)
            .param("btls", btls)
            .param("ofi_mr_mode", mr_mode)
            .succeeds();
    }

    #[test]
    fn both_btls() {
        check("sm,ofi", "auto");
    }

    #[test]
    fn both_btls_with_provider_keys() {
        check("sm,ofi", "basic");
    }

    #[test]
    fn fabric_alone() {
        check("ofi", "auto");
    }

    #[test]
    fn fabric_alone_with_provider_keys() {
        check("ofi", "basic");
    }
}

#[test]
fn large_groups() {
    Job::program("active_target")
        .on(3, 4)
        .env("ONLY", "back_to_back_epochs_with_changing_groups")
        .succeeds();
}

#[test]
fn a_job_of_one_rank() {
    Job::program("random_programs").args(["1", "100"]).on(1, 1).succeeds();
}

mod a_fatal_error_gets_one_line {
    use super::Job;

    fn check(job: Job, expected: &[&str]) {
        let outcome = job.fails();
        let lines: Vec<_> =
            outcome.stderr.lines().filter(|line| line.starts_with("rsrdma")).collect();
        assert_eq!(lines.len(), 1, "{outcome}");
        for words in expected {
            assert!(lines[0].contains(words), "{words:?} is missing: {outcome}");
        }
    }

    #[test]
    fn when_the_origin_finds_it() {
        check(Job::program("fatal_error"), &["rank 1", "target 0", "4000..4024", "4004"]);
    }

    #[test]
    fn when_the_target_finds_it() {
        check(
            Job::program("fatal_error").args(["dynamic"]).on(2, 1),
            &["rank 1", "target 0", "0xfa0..0xfb8"],
        );
    }
}

/// Or a component that failed to load would go unnoticed.
#[test]
fn the_programs_fail_on_a_stock_component() {
    let outcome =
        Job::program("accumulate_to_all").without_exec().mca("osc", "^rsrdma,ucx").fails();
    assert!(outcome.stderr.contains("RSRDMA_Win_path"), "{outcome}");
}
