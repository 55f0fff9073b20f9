//! GPU memory, on a mock of the CUDA driver that runs the kernels' source. `make test-gpu` runs the same
//! programs on a card.

use std::{path::PathBuf, process::Command, sync::LazyLock};

use rsrdma_harness::{InTime, Job, Route, build_directory, rsrdma_binary, source_root};

fn on_mock(program: &str) -> Job {
    Job::program(program).mock_cuda()
}

#[test]
fn the_driver_is_loaded_only_on_request_and_refusals_say_why() {
    for hosts in [1, 2] {
        let outcome = on_mock("gpu_memory").spread(2, hosts).succeeds();
        outcome.assert_says(&["rank 1: cannot create the window: the 1000 bytes at", "GPU memory"]);
        outcome.assert_says(&["rank 0: cannot create the window: its rank 1 cannot have"]);
        outcome.assert_says(&["rank 1", "cuMemAlloc_v2: out of memory"]);
    }
}

#[test]
fn windows_on_one_host() {
    on_mock("gpu_windows").over(Route::OneHost).succeeds();
}

#[test]
fn windows_on_two_hosts() {
    on_mock("gpu_windows").on(2, 1).succeeds();
}

#[test]
fn random_programs_with_the_copy_engines() {
    on_mock("random_programs")
        .args(["2", "10", "gpu"])
        .over(Route::Mixed)
        .param("cuda_copy_engines", true)
        .succeeds();
}

#[test]
fn arithmetic_is_the_hosts() {
    on_mock("gpu_arithmetic").succeeds();
}

#[test]
fn random_programs() {
    on_mock("random_programs").args(["1", "25", "gpu"]).over(Route::Mixed).succeeds();
}

#[test]
fn info_shows_the_gpus_and_tries_their_memory() {
    let outcome = Job::executable(rsrdma_binary()).mock_cuda().args(["info"]).on(2, 2).succeeds();
    // Neighbours take different GPUs, and the mock's cannot map each other.
    for line in [
        "GPU          Mock 0",
        "h0 -> h0  cuda      memory  sm      ok",
        "h0 -> h1  cuda      memory  ofi     ok",
    ] {
        assert!(outcome.stdout.contains(line), "{outcome}");
    }
}

#[test]
fn bench_times_gpu_memory() {
    let arguments = "bench --memory cuda --cases core,apps,variety --budget 1".split(' ');
    let outcome = Job::executable(rsrdma_binary()).mock_cuda().args(arguments).succeeds();
    assert!(
        outcome.stdout.contains("rsrdma/sm") && outcome.stdout.contains("get-strided"),
        "{outcome}"
    );
}

/// `gpu_kernels.c`, with a thread of the CPU for each of its kernels'.
fn with_kernels() -> Job {
    static KERNELS: LazyLock<PathBuf> = LazyLock::new(|| {
        let library = build_directory().join("gpu_kernels.so");
        let output = Command::new("g++")
            .current_dir(source_root())
            .args("-O1 -g -Wall -Wextra -Werror -shared -fPIC -pthread -Iinclude -xc++".split(' '))
            .args(["-include", "tests/programs/mock_device.h", "tests/programs/gpu_kernels.cu"])
            .arg("-o")
            .arg(&library)
            .output_in_time();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        library
    });
    on_mock("gpu_kernels").args([&*KERNELS]).env("MOCK_CUDA_VISIBLE", "1")
}

#[test]
fn kernels_reach_mapped_peers_directly() {
    with_kernels().param("gpu_backend", "direct").succeeds();
}

#[test]
fn kernels_reach_mapped_peers_by_the_proxy() {
    with_kernels().param("gpu_backend", "proxy").succeeds();
}

#[test]
fn kernels_use_both_back_ends_in_one_window() {
    with_kernels().spread(3, 2).succeeds();
}
