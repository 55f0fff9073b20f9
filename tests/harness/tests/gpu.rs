//! GPU memory, on a mock of the CUDA driver that runs the kernels' source. `make test-gpu` runs the same
//! programs on a card.

mod stalls;

use rsrdma_harness::{Job, Mpi, Route, rsrdma_binary};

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
fn a_program_may_start_cuda_between_two_operations() {
    on_mock("gpu_memory").args(["abruptly"]).succeeds();
}

#[test]
fn blocking_copies_resets_and_other_contexts() {
    for (hosts, says) in [(1, "GPU memory went with it"), (2, "or has been reset")] {
        on_mock("gpu_contexts").spread(2, hosts).succeeds().assert_says(&["MPI_Win_flush", says]);
    }
}

#[test]
fn blocking_copies_on_a_driver_without_context_flags() {
    let job = on_mock("gpu_contexts").env("MOCK_CUDA_VERSION", "12000");
    job.env("ONLY", "a_put_sends_what_a_blocking_call_wrote").succeeds();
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

/// A program that launches the kernels of `gpu_kernels.cu`.
fn with_kernels(program: &str) -> Job {
    let kernels = Mpi::selected().compile_library("mock_kernels", "kernels.so");
    on_mock(program).args([kernels]).env("MOCK_CUDA_VISIBLE", "1")
}

#[test]
fn kernels_reach_mapped_peers_directly() {
    with_kernels("gpu_kernels").param("gpu_backend", "direct").succeeds();
}

#[test]
fn kernels_reach_mapped_peers_by_the_proxy() {
    with_kernels("gpu_kernels").param("gpu_backend", "proxy").succeeds();
}

#[test]
fn kernels_use_both_back_ends_in_one_window() {
    with_kernels("gpu_kernels").spread(3, 2).succeeds();
}

#[test]
fn streams_and_graphs_use_both_back_ends_in_one_window() {
    with_kernels("gpu_streams").spread(3, 2).succeeds();
}

#[test]
fn indexed_calls_take_each_array_from_either_memory() {
    for (ranks, hosts) in [(2, 1), (3, 2)] {
        let job = on_mock("indexed").args(["gpu"]).env("MOCK_CUDA_VISIBLE", "1");
        job.spread(ranks, hosts)
            .succeeds()
            .assert_says(&["MPI_Win_flush_local_all", "position 148"]);
    }
}

#[test]
fn what_a_kernel_waits_for_on_one_host_needs_no_launch() {
    with_kernels("gpu_waits").param("cuda_copy_engines", true).succeeds();
}

#[test]
fn what_a_kernel_waits_for_on_two_hosts_needs_no_launch() {
    with_kernels("gpu_waits").on(2, 1).env("MOCK_CUDA_MPS", "1").succeeds();
}

#[test]
fn a_kernel_that_waits_outside_rsrdma_holds_up_no_peer() {
    with_kernels("gpu_held").succeeds();
    with_kernels("gpu_held").on(2, 1).env("MOCK_CUDA_MPS", "1").succeeds();
}

#[test]
fn a_stall_names_the_gpu_that_is_held() {
    let job = with_kernels("gpu_held").env("MOCK_CUDA_MPS", "1");
    assert_eq!(stalls::name_the_gpu(job), 5);
}

/// Each rank sees only a GPU of its own.
fn apart(job: Job, link: &str) -> Job {
    let script = r#"CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_LOCAL_RANK exec "$@""#;
    job.wrapper(["sh", "-c", script, "sh"]).env("MOCK_CUDA_LINK", link)
}

#[test]
fn ranks_map_gpus_that_they_cannot_see() {
    for link in ["pcie", "nvlink"] {
        apart(on_mock("gpu_several"), link).succeeds();
        apart(with_kernels("gpu_kernels"), link).param("gpu_backend", "direct").succeeds();
    }
}

#[test]
fn without_atomics_the_owner_accumulates() {
    apart(with_kernels("gpu_streams"), "pcie").succeeds();
    apart(on_mock("random_programs"), "pcie").args(["3", "10", "gpu"]).on(1, 3).succeeds();
}

#[test]
fn a_process_has_windows_and_buffers_on_several_gpus() {
    on_mock("gpu_several").env("MOCK_CUDA_LINK", "pcie").spread(3, 2).succeeds();
    on_mock("gpu_several").env("MOCK_CUDA_LINK", "nvlink").succeeds();
    on_mock("gpu_several").succeeds();
}
