//! The strict provider of `tests/strict`: that it refuses what it should, and MPI programs on it.

use std::{os::unix::process::ExitStatusExt, process::Command};

use rsrdma_harness::{FABRIC_PROGRAMS, InTime, Job, Outcome, strict_misuse, strict_providers};

mod rules {
    use super::*;

    const SIGABRT: i32 = 6;

    /// Returns the signal that ended the program, if it did not succeed.
    #[track_caller]
    fn misuse(profile: &str, case: &str, words: &str) -> Option<i32> {
        let mut command = Command::new(strict_misuse());
        command.args([profile, case]).env("FI_PROVIDER_PATH", strict_providers());
        // Debian's libfabric loads a PSM library that would catch the abort.
        let output = command.env("IPATH_NO_BACKTRACE", "1").output_in_time();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.contains(words), "{profile} {case}: {stderr}");
        assert!(output.status.code().is_none_or(|code| code == 0), "{profile} {case}: {stderr}");
        output.status.signal()
    }

    #[test]
    fn a_broken_rule_is_refused() {
        for (profiles, case, words) in [
            (&["efa"][..], "unregistered_operand", "whose region was closed"),
            (&["efa", "cxi"], "bad_target", "a key, range or access"),
            (&["cxi"], "unbound_region", "a region that is not bound"),
            (&["efa", "cxi", "opx"], "second_context", "than the device has"),
            (&["efa"], "waiting_beside_shm", "a wait object that it lacks"),
            (&["cxi"], "missing_atomic", "an atomic operation that it lacks"),
            (&["efa", "cxi"], "full_queue", ""),
        ] {
            profiles.iter().for_each(|profile| assert_eq!(misuse(profile, case, words), None));
        }
    }

    #[test]
    fn nothing_is_ordered_or_delivered_unless_promised() {
        for profile in ["efa", "cxi", "opx"] {
            assert_eq!(misuse(profile, "expecting_order", ""), None);
            assert_eq!(misuse(profile, "expecting_delivery", ""), None);
        }
    }

    #[test]
    fn what_would_corrupt_memory_aborts() {
        for (profile, case, words) in [
            ("cxi", "overflow", "more events than the completion queue holds"),
            ("opx", "reused_context", "a context that changed"),
            ("opx", "reused_vector", "a vector that changed"),
        ] {
            assert_eq!(misuse(profile, case, words), Some(SIGABRT), "{case}");
        }
    }
}

/// The job must succeed, with every rank on the profile and no rule broken.
#[track_caller]
fn obeys(profile: &str, job: Job) -> Outcome {
    let outcome = job.strict(profile).param("verbose", 1).succeeds();
    assert!(outcome.stderr.contains(&format!("opened {profile} on strict0")), "{outcome}");
    assert!(!outcome.stderr.contains(" refuses: "), "{outcome}");
    outcome
}

fn every_program(profile: &str) {
    let job = |program| Job::program(program).on(2, 1).param("btls", "ofi");
    for program in FABRIC_PROGRAMS {
        obeys(profile, job(program));
    }
    obeys(profile, job("random_programs").args(["1", "100"]));
    obeys(profile, Job::program("random_programs").on(2, 2).args(["101", "20"]));
    obeys(profile, Job::program("accumulate_to_all").on(2, 2));
}

macro_rules! on_profiles {
    ($($profile:ident),*) => {$(
        mod $profile {
            use super::*;

            const PROFILE: &str = stringify!($profile);

            #[test]
            fn random_programs() {
                obeys(PROFILE, Job::program("random_programs").on(2, 1).args(["1", "20"]));
            }

            #[test]
            #[ignore = "make test-fabrics"]
            fn all_programs() {
                every_program(PROFILE);
            }

            /// Threads would like a worker, and so a context, for each window.
            #[test]
            #[ignore = "make test-fabrics"]
            fn one_context_serves_all_windows() {
                let job = Job::program("threads").on(2, 1).strict(PROFILE).env("STRICT_CONTEXTS", "1");
                let outcome = job.succeeds();
                assert!(outcome.stderr.contains("than the device has"), "{outcome}");
            }
        }
    )*};
}

on_profiles!(efa, cxi, opx);

#[test]
fn a_host_without_contexts_moves_all_ranks_to_the_next_provider() {
    let none_on_h1 = r#"[ "$(hostname)" = h0 ] || export STRICT_CONTEXTS=0; exec "$@""#;
    let job = Job::program("fabric_bulk").on(2, 1).strict("efa,tcp").param("verbose", 1);
    let outcome = job.wrapper(["sh", "-c", none_on_h1, "sh"]).succeeds();
    assert!(outcome.stderr.contains("more protection domains than"), "{outcome}");
    assert_eq!(outcome.stderr.matches("opened tcp").count(), 2, "{outcome}");
}

#[test]
fn efa_offloads_only_where_its_device_has_rdma() {
    for (no_rdma, words) in [("0", "RDMA in hardware"), ("1", "RDMA in software")] {
        let job = Job::program("fabric_bulk").on(2, 1).env("STRICT_NO_RDMA", no_rdma);
        let outcome = obeys("efa", job);
        assert_eq!(outcome.stderr.matches(words).count(), 2, "{outcome}");
    }
}
