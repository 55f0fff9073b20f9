//! GPU memory, on a mock of the CUDA driver that runs the kernels' source. `make test-gpu` runs the same
//! programs on a card.

use rsrdma_harness::{Job, Mpi, Route};

fn on_mock(program: &str) -> Job {
    let driver = Mpi::selected().compile_library("mock_cuda", "libcuda.so.1");
    let job = Job::program(program).env("LD_LIBRARY_PATH", driver.parent().unwrap());
    // From 5.0 on, Open MPI would load the driver itself.
    job.mca("accelerator", "null")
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
fn arithmetic_is_the_hosts() {
    on_mock("gpu_arithmetic").succeeds();
}

#[test]
fn random_programs() {
    on_mock("random_programs").args(["1", "25", "gpu"]).over(Route::Mixed).succeeds();
}
