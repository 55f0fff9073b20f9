//! What needs a real GPU. It runs in the folder that `tests/gpu/pack` makes. Without a GPU, each test is a skip.

mod stalls;

use std::{
    env,
    process::{Command, ExitCode},
    sync::RwLock,
};

use libtest_mimic::{Arguments, Trial};
use rsrdma_harness::{Job, Route, build_directory, rsrdma_binary, source_root};

/// Some jobs need it to themselves under MPS. The kernels of `waits` and `held` need much of it at once, and the fault
/// that ends `windows` ends other processes too.
static GPU: RwLock<()> = RwLock::new(());

fn succeeds(command: &str, arguments: &[&str]) -> bool {
    Command::new(command).args(arguments).output().is_ok_and(|output| output.status.success())
}

fn main() -> ExitCode {
    let has_gpu = succeeds("nvidia-smi", &["--id=0"]);
    let has_python = succeeds("python3", &["-c", "import cupy, mpi4py"]);
    let finds =
        "import importlib.util as u; assert all(map(u.find_spec, ['jax', 'ml_dtypes', 'torch']))";
    let has_libraries = succeeds("python3", &["-c", finds]);
    let random = || Job::program("random_programs").args(["1", "20", "gpu"]);
    let with_kernels = |name| Job::program(name).args([build_directory().join("gpu_kernels.ptx")]);
    let (kernels, waits) = (|| with_kernels("gpu_kernels"), || with_kernels("gpu_waits"));
    let one_queue = |job: Job| job.env("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    let jacobi = || Job::executable(build_directory().join("jacobi")).args(["64", "50"]);
    let python = |program| {
        let job = Job::executable("python3").args([source_root().join(program)]);
        job.env("PYTHONPATH", source_root().join("python"))
    };
    let table = || python("examples/gpu/parameter_table.py");
    let package = || python("tests/programs/package.py").args(["cuda"]);
    let libraries = || python("tests/programs/package_libraries.py");
    let bench = || {
        Job::executable(rsrdma_binary())
            .args("bench --memory cuda --cases core,apps,variety --budget 2".split(' '))
    };
    // libfabric's shm provider stands in for a NIC. It takes GPU memory only if it was built for CUDA.
    let libfabric = env::var_os("RSRDMA_TEST_CUDA_LIBFABRIC");
    let on_shm = |job: Job| {
        let job = job.env("LD_PRELOAD", libfabric.clone().unwrap_or_default()).param("verbose", 1);
        let job = job.param("btls", "ofi").param("ofi_provider_include", "shm");
        job.param("ofi_offload", "on").param("gpu_direct", "force")
    };
    let jobs = [
        ("hmem::any_operations", on_shm(random())),
        ("hmem::copies", on_shm(Job::program("random_programs").args(["1", "20", "gpu-direct"]))),
        ("random_programs::one_host", random().on(1, 4)),
        ("random_programs::two_hosts", random().over(Route::Mixed)),
        (
            "random_programs::copy_engines",
            random().over(Route::Mixed).param("cuda_copy_engines", true),
        ),
        ("memory::one_host", Job::program("gpu_memory")),
        ("memory::two_hosts", Job::program("gpu_memory").on(2, 1)),
        ("memory::late_cuda", Job::program("gpu_memory").args(["abruptly"])),
        ("contexts::one_host", Job::program("gpu_contexts")),
        ("contexts::two_hosts", Job::program("gpu_contexts").on(2, 1)),
        ("arithmetic", Job::program("gpu_arithmetic")),
        ("kernels::direct", kernels().param("gpu_backend", "direct")),
        ("kernels::proxy", kernels().param("gpu_backend", "proxy")),
        ("kernels::two_hosts", kernels().on(2, 1)),
        ("kernels::both_back_ends", kernels().spread(3, 2)),
        ("streams::one_host", with_kernels("gpu_streams")),
        ("streams::both_back_ends", with_kernels("gpu_streams").spread(3, 2)),
        ("indexed::one_host", Job::program("indexed").args(["gpu"]).on(1, 3)),
        ("indexed::two_hosts", Job::program("indexed").args(["gpu"]).spread(3, 2)),
        ("jacobi::one_host", jacobi()),
        ("jacobi::two_hosts", jacobi().spread(3, 2)),
        ("python::one_host", table()),
        ("python::two_hosts", table().over(Route::Mixed)),
        ("python::package::one_host", package()),
        ("python::package::two_hosts", package().spread(3, 2)),
        ("python::package::libraries_on_one_host", libraries()),
        ("python::package::libraries_on_two_hosts", libraries().on(2, 1)),
        ("rust::two_hosts", Job::executable(build_directory().join("device_window")).spread(3, 2)),
        ("bench", bench()),
        ("info", Job::executable(rsrdma_binary()).args(["info"]).on(2, 2)),
        ("windows::one_host", Job::program("gpu_windows").over(Route::OneHost)),
        ("windows::two_hosts", Job::program("gpu_windows").on(2, 1)),
        ("waits::direct", one_queue(waits().param("gpu_backend", "direct"))),
        ("waits::one_host", waits().param("cuda_copy_engines", true)),
        ("waits::two_hosts", waits().on(2, 1)),
        ("waits::one_queue", one_queue(waits().on(2, 1))),
        ("held::one_host", one_queue(with_kernels("gpu_held"))),
        ("held::two_hosts", with_kernels("gpu_held").on(2, 1)),
        ("held::stalls", one_queue(with_kernels("gpu_held"))),
    ];
    let trials = jobs.map(|(name, job)| {
        let can_run = has_gpu
            && (has_python || !name.starts_with("python"))
            && (has_libraries || !name.starts_with("python::package"))
            && (libfabric.is_some() || !name.starts_with("hmem"));
        let run = move || {
            let is_alone = ["waits", "held", "windows"].iter().any(|group| name.starts_with(group));
            let _turn = (is_alone.then(|| GPU.write()), (!is_alone).then(|| GPU.read()));
            // From 5.0 on, Open MPI would load the driver itself.
            let job = job.mca("accelerator", "null").mca("rcache", "^gpusm,rgpusm");
            match name {
                "held::stalls" => assert!(stalls::name_the_gpu(job) > 0),
                "hmem::any_operations" => job.succeeds().assert_says(&["memory", "by=DmaBuf"]),
                "hmem::copies" => {
                    let outcome = job.succeeds();
                    outcome.assert_says(&["the NIC reaches a window's device memory"]);
                    assert!(!outcome.stderr.contains("cannot reach GPU memory"), "{outcome}");
                }
                "info" => {
                    let outcome = job.succeeds();
                    let shows = |row| outcome.stdout.contains(row);
                    assert!(["GPU   ", "GPUDirect   "].into_iter().all(shows), "{outcome}");
                }
                _ => drop(job.succeeds()),
            }
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(!can_run)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
