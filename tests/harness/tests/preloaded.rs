//! The preloaded library, on [`Mpi::other`]. `make test-versions` runs this on each MPI.

use std::process::Command;

use rsrdma_harness::{
    InTime, Job, Mpi, build_directory, rsrdma_binary, strict_providers, with_common_programs,
};

fn job(program: &str) -> Job {
    Job::program(program).mpi(Mpi::other())
}

/// Makes a module that runs a job on one host, and on two. Most MPIs' own waits never yield, so it has only two ranks.
macro_rules! on_one_host_and_two {
    ($($program:ident),* $(,)?) => {
        $(on_one_host_and_two!($program: job(stringify!($program)));)*
    };
    ($name:ident: $job:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn one_host() {
                $job.on(1, 2).succeeds();
            }

            #[test]
            fn two_hosts() {
                $job.on(2, 1).succeeds();
            }
        }
    };
}

with_common_programs!(on_one_host_and_two);
on_one_host_and_two!(altered_pages, children, no_needless_wait, sessions, unflushed);
on_one_host_and_two!(random_programs: job("random_programs").args(["1", "100"]));
on_one_host_and_two!(unflushed_at_the_end: job("unflushed").args(["end"]));
on_one_host_and_two!(what_bindings_do: job("preloaded").env("LD_PRELOAD", "libm.so.6"));
on_one_host_and_two!(gpu_windows: job("gpu_windows").mock_cuda());

#[test]
fn every_path_in_one_window() {
    job("accumulate_to_all").spread(3, 2).succeeds();
}

/// Where the MPI has UCX, its hooks tell the cache. Otherwise there is none.
#[test]
fn freed_memory_leaves_no_stale_registration() {
    let job = job("registration_cache").args([strict_providers().join("libefa-fi.so")]);
    let cases =
        ["a_freed_buffer_is_registered_anew", "a_new_window_at_an_old_address_gets_the_new_pages"];
    for case in cases {
        job.clone().on(2, 1).strict("efa").env("ONLY", case).succeeds();
    }
}

#[test]
fn counts_are_large() {
    job("large_counts").succeeds();
}

#[test]
fn a_shared_heap_serves_the_rank_and_not_its_children() {
    job("share_heap").share_heap().succeeds();
    let job = job("preloaded").env("ONLY", "children_get_only_the_users_preloads");
    job.share_heap().env("LD_PRELOAD", "libm.so.6").succeeds();
}

#[test]
fn a_tool_sees_the_programs_calls_wherever_it_is_in_the_search_order() {
    let tool = Mpi::other().compile_library("pmpi_tool", "libtool.so");
    let job = job("accumulate_to_all").on(2, 1);
    let after_ours =
        ["sh", "-c", r#"LD_PRELOAD="$LD_PRELOAD:$0" exec "$@""#, tool.to_str().unwrap()];
    let counts = [job.clone().env("LD_PRELOAD", &tool), job.wrapper(after_ours)].map(|job| {
        let said = job.succeeds().stderr;
        said.lines().find(|line| line.starts_with("the tool saw")).unwrap_or_default().to_owned()
    });
    assert!(
        counts[0] == counts[1] && !counts[0].is_empty() && !counts[0].contains(" 0 "),
        "{counts:?}"
    );
}

#[test]
fn settings_have_one_spelling_that_wins() {
    let job = job("accumulate_to_all").param("report", 0).env("RSRDMA_REPORT", "1");
    let outcome = job.clone().env("RSRDMA_VERBOS", "1").succeeds();
    outcome.assert_says(&["rank 1: report: path mapped"]);
    outcome.assert_says(&[
        "rank 0: there is no parameter RSRDMA_VERBOS; did you mean RSRDMA_VERBOSE?",
    ]);
    job.env("RSRDMA_MAX_ATTACH", "lots").fails().assert_says(&[r#"RSRDMA_MAX_ATTACH is "lots""#]);
}

#[test]
fn a_job_without_windows_is_told_so() {
    let says = |job: Job| {
        job.env("RSRDMA_WARN_UNUSED", "1").succeeds().stderr.matches("made no window").count()
    };
    assert_eq!(says(job("no_window")), 1);
    assert_eq!(says(Job::program("no_window")), 1);
    assert_eq!(says(job("accumulate_to_all")), 0);
}

#[test]
fn a_fatal_error_names_its_cause() {
    job("fatal_error").fails().assert_says(&["rank 1", "target 0", "4000..4024"]);
}

#[test]
fn the_profile_has_every_rank_and_the_programs_lines() {
    let directory = tempfile::tempdir_in(build_directory()).unwrap();
    job("habits").args(["round_trip"]).on(2, 1).profile(directory.path()).succeeds();
    let report = Command::new(rsrdma_binary()).arg("report").arg(directory.path()).output_in_time();
    let report = String::from_utf8(report.stdout).unwrap();
    assert!(
        report.contains("6000 flushes or unlocks") && report.contains("round_trip (habits.c:"),
        "{report}"
    );
    assert!(!report.contains("partial"), "{report}");
}

#[test]
fn a_library_of_an_unknown_abi_stops_the_program() {
    let stranger = Mpi::other().compile_library("unknown_mpi", "libstranger.so");
    let outcome = job("no_window").on(1, 1).env("LD_PRELOAD", stranger).fails();
    outcome.assert_says(&["Strange MPI 1.0", "libstranger.so) is not supported"]);
}
