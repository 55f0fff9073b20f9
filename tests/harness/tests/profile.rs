//! The profile of real jobs, and the places that stalls and errors name.

mod lines;

use std::{path::Path, process::Command};

use rsrdma_harness::{InTime, Job, Mpi, Outcome, build_directory, rsrdma_binary};

/// Runs a job, and returns its outcome and its report.
fn profile(job: Job) -> (Outcome, String) {
    let directory = tempfile::tempdir_in(build_directory()).unwrap();
    let outcome = job.profile(directory.path()).outcome();
    (outcome, report(directory.path()))
}

fn report(directory: &Path) -> String {
    let output = Command::new(rsrdma_binary()).arg("report").arg(directory).output_in_time();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

macro_rules! advice {
    ($($test:ident: $habit:literal, $ranks:literal on $hosts:literal, $words:literal;)*) => {$(
        #[test]
        fn $test() {
            for arguments in [&[$habit][..], &[$habit, "cured"]] {
                let (outcome, report) = profile(Job::program("habits").args(arguments).spread($ranks, $hosts));
                assert!(outcome.succeeded(), "{outcome}");
                assert_eq!(report.contains($words), arguments.len() == 1, "{report}");
                assert!(!report.contains("partial"), "{report}");
            }
        }
    )*};
}

advice! {
    round_trips: "round_trip", 2 on 2, "\"the <table>\", 6000 flushes or unlocks each waited for one small operation. Most such time is in round_trip (habits.c:";
    a_rebuilt_datatype: "rebuilt_datatype", 2 on 1, "had a new datatype like an earlier one";
    small_operations_one_by_one: "one_by_one", 2 on 1, "Give their indices to one call of RSRDMA_Get_indexed";
    private_memory: "private_memory", 2 on 1, "300000 operations went to private memory";
    a_hot_lock_on_one_host: "hot_lock", 3 on 1, "found the lock of rank 0 taken";
    a_hot_lock_across_hosts: "hot_lock", 3 on 3, "found the lock of rank 0 taken";
    an_overloaded_target: "overloaded_target", 3 on 1, "Rank 0 is the target of 100.0% of all operations, from 2 ranks";
    a_window_made_again_and_again: "remade_window", 2 on 1, "Windows are made again and again in ";
    a_late_rank: "late_rank", 3 on 2, "Rank 1 comes late to fences";
}

#[test]
fn each_row_of_an_indexed_call_is_an_operation_on_its_target() {
    let directory = tempfile::tempdir_in(build_directory()).unwrap();
    let job = Job::program("habits").args(["one_by_one", "cured"]).spread(2, 2);
    job.profile(directory.path()).succeeds();
    let mut command = Command::new(rsrdma_binary());
    let output = command.args(["report", "--json"]).arg(directory.path()).output_in_time();
    let json = String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<String>();
    for counts in [
        r#""RSRDMA_Accumulate_indexed",{"calls":40,"operations":120000,"bytes":960000,"#,
        r#""operations":29920,"bytes":239360,"#,
        r#""operations":30080,"bytes":240640,"#,
    ] {
        assert!(json.contains(counts), "{counts} is not in {json}");
    }
}

#[test]
fn what_no_memory_would_map_is_not_called_private() {
    let habit = |name| Job::program("habits").args([name]);
    let by_nic = habit("nic_atomics")
        .param("ofi_provider_include", "tcp;ofi_rxm")
        .param("ofi_mr_mode", "basic");
    for (job, protocol) in [
        (habit("device_buffer").mock_cuda(), "staged"),
        (habit("device_window").mock_cuda(), "device-mapped"),
        (by_nic.spread(3, 2), "nic-atomic"),
    ] {
        let (outcome, report) = profile(job);
        assert!(outcome.succeeded(), "{outcome}");
        assert!(report.contains(&format!("\n  {protocol} ")), "{report}");
        assert!(!report.contains("private memory"), "{report}");
    }
}

#[test]
fn a_killed_job_leaves_a_profile_and_its_stall_names_the_holder() {
    let stuck = |hosts| {
        profile(Job::program("habits").args(["stuck"]).spread(3, hosts).param("stall_seconds", 1))
    };
    let (outcome, report) = stuck(1);
    outcome.assert_says(&[
        "rank 2: still waiting",
        "which rank 1 holds, in MPI_Win_lock on the window \"the <table>\"",
    ]);
    assert!(report.contains("ends before MPI_Finalize on rank 0, 1, 2"), "{report}");
    assert!(report.contains("had not returned: rank 2 in MPI_Win_lock for"), "{report}");

    let (outcome, _) = stuck(3);
    outcome
        .assert_says(&["rank 2: still waiting", "in MPI_Win_lock on the window \"the <table>\""]);
    outcome.assert_says(&["rank 0: rank 2 has waited", "which rank 1 holds"]);
}

#[test]
fn recording_changes_no_result() {
    for program in ["bad_calls", "threads", "notified_access", "windows"] {
        let (outcome, report) = profile(Job::program(program).spread(3, 2));
        assert!(outcome.succeeded() && report.contains("MPI_Win_free"), "{outcome}\n{report}");
    }
}

#[test]
fn c_is_told_its_lines() {
    for job in [Job::program("lines"), Job::program("lines").mpi(&Mpi::debians_mpich())] {
        lines::are_named(job, "lines.c", "main", "exchange");
    }
}

#[test]
fn fortran_is_told_its_lines() {
    let job = || Job::program("lines_fortran");
    for job in [job(), job().mpi(&Mpi::debians_mpich())] {
        lines::are_named(job, "lines_fortran.f90", "lines", "halo::exchange");
    }
}
