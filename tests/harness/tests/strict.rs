//! The strict provider of `tests/strict`: that it refuses what it should, and MPI programs on it.

use std::{os::unix::process::ExitStatusExt, process::Command, time::Duration};

use rsrdma_harness::{
    FABRIC_PROGRAMS, InTime, Job, Mpi, Outcome, rsrdma_binary, strict_misuse, strict_providers,
};

mod rules {
    use super::*;

    const SIGABRT: i32 = 6;

    /// Returns the signal that ended the program, if it did not succeed.
    #[track_caller]
    fn misuse(profile: &str, case: &str, words: &str) -> Option<i32> {
        let mut command = Command::new(strict_misuse());
        command.args([profile, case]).env("FI_PROVIDER_PATH", strict_providers());
        command.env("LD_LIBRARY_PATH", Mpi::selected().mock_cuda()).env("STRICT_GPUS", "1");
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
            (&["efa", "cxi"], "read_only_operand", ""),
            (&["efa"], "no_monitor", "a cache without a monitor"),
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
    fn some_promises_are_not_kept() {
        assert_eq!(misuse("efa", "expecting_sleep", ""), None);
        assert_eq!(misuse("cxi", "believing_order", ""), None);
    }

    #[test]
    fn hmem_takes_a_descriptor_a_flush_and_live_memory() {
        assert_eq!(misuse("efa", "gpu_operand", "it may copy by CUDA"), None);
        assert_eq!(misuse("efa", "expecting_visibility", ""), None);
        assert_eq!(misuse("efa", "stale_region", "has outlived its memory"), Some(SIGABRT));
    }

    #[test]
    fn what_would_corrupt_memory_aborts() {
        for (profile, case, words) in [
            ("cxi", "overflow", "more events than the completion queue holds"),
            ("cxi", "unexpected_messages", "more unexpected messages than"),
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
    let opened = if profile == "verbs" { "verbs;ofi_rxm" } else { profile };
    assert!(outcome.stderr.contains(&format!("opened {opened} on strict")), "{outcome}");
    assert!(!outcome.stderr.contains(" refuses: "), "{outcome}");
    outcome
}

/// Gives the ranks of `h1` one more variable.
fn on_second_host(job: Job, assignment: &str) -> Job {
    let script = format!(r#"[ "$(hostname)" = h0 ] || export {assignment}; exec "$@""#);
    job.wrapper(["sh", "-c", &script, "sh"])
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

fn sleeping_target(case: &str) -> Job {
    Job::program("sleeping_target").on(2, 1).env("ONLY", case)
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
            fn origins_may_be_read_only() {
                obeys(PROFILE, Job::program("fabric_origins").on(2, 1).time_limit(Duration::from_secs(30)));
            }

            #[test]
            fn an_idle_progress_thread_sleeps() {
                obeys(PROFILE, sleeping_target("the_helper_sleeps_when_traffic_has_ended"));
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

on_profiles!(efa, cxi, opx, verbs);

#[test]
fn a_host_without_contexts_moves_all_ranks_to_the_next_provider() {
    let job = Job::program("fabric_bulk").on(2, 1).strict("efa,tcp,net").param("verbose", 1);
    let outcome = on_second_host(job, "STRICT_CONTEXTS=0").succeeds();
    assert!(outcome.stderr.contains("more protection domains than"), "{outcome}");
    let opened = |provider| outcome.stderr.matches(&format!("opened {provider} ")).count();
    assert_eq!(opened("tcp") + opened("net"), 2, "{outcome}");
}

#[test]
fn efa_offloads_only_where_its_device_has_rdma() {
    for (no_rdma, words) in [("0", "RDMA in hardware"), ("1", "RDMA in software")] {
        let job = Job::program("fabric_bulk").on(2, 1).env("STRICT_NO_RDMA", no_rdma);
        let outcome = obeys("efa", job);
        assert_eq!(outcome.stderr.matches(words).count(), 2, "{outcome}");
    }
}

#[test]
fn rdma_in_software_keeps_a_target_without_a_wait_descriptor_polling() {
    for profile in ["efa", "unlisted"] {
        let job = sleeping_target("the_helper_stays_awake_for_bulk_data");
        let job = job.env("STRICT_NO_RDMA", "1").env("STRICT_NO_WAIT", "1");
        let outcome = job.strict(profile).param("verbose", 1).succeeds();
        assert_eq!(outcome.stderr.matches("the progress thread polls").count(), 2, "{outcome}");
    }
}

#[test]
fn rdma_by_the_nic_needs_no_target_that_polls() {
    obeys("efa", Job::program("stopped_target").on(2, 1));
}

#[test]
fn efa_needs_no_memory_monitor() {
    obeys("efa", Job::program("fabric_bulk").on(2, 1).env("STRICT_NO_MONITOR", "1"));
}

#[test]
fn efa_registers_an_origin_once_until_its_pages_go() {
    let job = Job::program("registration_cache").on(2, 1);
    obeys("efa", job.args([strict_providers().join("libefa-fi.so")]));
}

#[test]
fn origins_may_be_read_only_under_a_limit_on_locked_memory() {
    for profile in ["efa", "cxi"] {
        obeys(profile, Job::program("fabric_origins").on(2, 1).env("STRICT_LOCKED", "8388608"));
    }
}

#[test]
fn cxi_keeps_the_order_of_accumulates() {
    let job = Job::program("fabric_atomics").on(2, 2).args(["fabric"]);
    obeys("cxi", job.env("ONLY", "one_origins_operations_keep_their_order"));
}

#[test]
fn verbs_ranks_meet_on_one_network_however_their_hosts_are_cabled() {
    let job = Job::program("accumulate_to_all").on(2, 2).links(2).env("FI_OFI_RXM_USE_SRX", "1");
    let job = on_second_host(job, "STRICT_REVERSED=1");
    obeys("verbs", job.clone());
    let outcome = obeys("verbs", job.param("ofi_rails", 2));
    assert_eq!(outcome.stderr.matches("on strict0,strict1 ").count(), 2, "{outcome}");
    assert_eq!(outcome.stderr.matches("on strict1,strict0 ").count(), 2, "{outcome}");
}

/// The mock driver's memory on the NIC.
mod hmem {
    use super::*;

    const WARNING: &str = "the NIC cannot reach GPU memory";

    fn with_gpus(job: Job) -> Job {
        job.mock_cuda().env("STRICT_GPUS", "1").on(2, 1)
    }

    /// `gpu_hmem.c` checks by its counts that memory is pinned in this way, or that it is `staged`.
    fn counted(profile: &str, way: &str) -> Job {
        let kernels = Mpi::selected().compile_library("mock_kernels", "kernels.so");
        let provider = strict_providers().join(format!("lib{profile}-fi.so"));
        let job = with_gpus(Job::program("gpu_hmem")).args([kernels]).env("PROVIDER", provider);
        job.env("EXPECTED", way)
    }

    fn warnings(profile: &str, job: Job) -> usize {
        obeys(profile, job).stderr.matches(WARNING).count()
    }

    fn is_direct(profile: &str) {
        assert_eq!(warnings(profile, counted(profile, "dma-buf")), 0);
        let random = |arguments| with_gpus(Job::program("random_programs")).args(arguments);
        // A rank would reach its own memory by a kernel.
        assert_eq!(warnings(profile, random(["1", "12", "gpu-direct"]).param("btls", "ofi")), 0);
        assert_eq!(warnings(profile, random(["21", "6", "gpu"])), 0);
    }

    #[test]
    fn efa_stages_no_contiguous_copy() {
        is_direct("efa");
    }

    #[test]
    fn cxi_stages_no_contiguous_copy() {
        is_direct("cxi");
    }

    #[test]
    fn verbs_stages_no_contiguous_copy() {
        is_direct("verbs");
    }

    #[test]
    fn each_rail_flushes_its_own_writes() {
        let job = counted("verbs", "dma-buf").links(2).param("ofi_rails", 2);
        obeys("verbs", job).assert_says(&["on strict0,strict1"]);
    }

    #[test]
    fn the_proxy_takes_the_same_path() {
        for case in ["kernels_and_streams_move_their_windows_memory", "streams_move_any_buffer"] {
            obeys("efa", counted("efa", "dma-buf").env("MOCK_CUDA_VISIBLE", "1").env("ONLY", case));
        }
    }

    #[test]
    fn without_the_cache_a_registration_ends_with_its_transfer() {
        let job = counted("verbs", "dma-buf").env("RSRDMA_GPU_DIRECT_REUSE", "0");
        obeys("verbs", job.env("ONLY", "a_registration_ends_with_its_memory"));
    }

    #[test]
    fn peer_memory_serves_where_dma_buf_is_lacking() {
        for lack in ["STRICT_NO_DMA_BUF", "MOCK_CUDA_NO_DMA_BUF"] {
            assert_eq!(warnings("efa", counted("efa", "peer memory").env(lack, "1")), 0);
        }
        // Which it is depends on the system's libfabric.
        assert_eq!(warnings("efa", counted("efa", "either").env("STRICT_OWN_INTERFACE", "1")), 0);
    }

    #[test]
    fn a_rank_that_cannot_register_stages_after_one_warning() {
        let job = counted("verbs", "staged").env("STRICT_NO_DMA_BUF", "1");
        assert_eq!(warnings("verbs", job.env("STRICT_NO_PEER_MEMORY", "1")), 2);
        assert_eq!(warnings("cxi", counted("cxi", "staged").env("STRICT_NO_GDRCOPY", "1")), 2);
        let mixed = with_gpus(Job::program("random_programs")).args(["31", "8", "gpu"]);
        assert_eq!(warnings("efa", on_second_host(mixed, "STRICT_NO_HMEM=1")), 1);
    }

    #[test]
    fn a_parameter_turns_it_off() {
        assert_eq!(warnings("efa", counted("efa", "staged").param("gpu_direct", "off")), 0);
    }

    #[test]
    fn info_tries_each_gpu_with_each_nic() {
        let job = with_gpus(Job::executable(rsrdma_binary())).args(["info"]).links(2);
        let outcome = on_second_host(job.strict("verbs"), "STRICT_NO_HMEM=1").succeeds();
        for line in [
            "GPU 0 with strict0: on, by dma-buf",
            "GPU 1 with strict1: on, by dma-buf",
            "strict1: off, since verbs;ofi_rxm offers no FI_HMEM",
        ] {
            assert!(outcome.stdout.contains(line), "{outcome}");
        }
    }
}
