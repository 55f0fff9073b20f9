//! The Python package, against NumPy. No job has `rsrdma exec` unless it says so.

mod lines;

use std::{env, os::unix::fs::symlink, path::PathBuf, process::Command, sync::LazyLock};

use rsrdma_harness::{Job, Mpi, build_directory, source_root};

static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut need = Command::new(source_root().join("scripts/need-python"));
    let output = need.args(["package", "numpy", "mpi4py", "ml_dtypes"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    PathBuf::from(String::from_utf8(output.stdout).unwrap().trim()).join("bin/python")
});

fn under_exec(program: &str) -> Job {
    let path = format!("{}:{}", build_directory().display(), env::var("PATH").unwrap());
    Job::executable(&*PYTHON)
        .args(["-B".into(), source_root().join(program)])
        .env("PYTHONPATH", source_root().join("python"))
        .env("PATH", path)
}

fn cases(device: &str) -> Job {
    under_exec("tests/programs/package.py").args([device]).without_exec()
}

fn passes(job: Job) {
    let outcome = job.succeeds();
    assert!(outcome.stdout.contains("cases passed"), "{outcome}");
}

#[test]
fn on_one_host() {
    passes(cases("cpu").on(1, 2));
}

#[test]
fn errors_stalls_and_the_profile_name_pythons_lines() {
    lines::are_named(under_exec("tests/programs/lines.py"), "lines.py", "<module>", "exchange");
}

#[test]
fn on_two_hosts() {
    passes(cases("cpu").spread(3, 2));
}

/// mpi4py's wheel wants MPICH's own name for the library, which Debian changes.
#[test]
fn on_mpich() {
    let directory = tempfile::tempdir_in(build_directory()).unwrap();
    let library = format!("/usr/lib/{}-linux-gnu/libmpich.so.12", env::consts::ARCH);
    symlink(library, directory.path().join("libmpi.so.12")).unwrap();
    let job = cases("cpu").mpi(&Mpi::debians_mpich()).env("LD_LIBRARY_PATH", directory.path());
    passes(job.env("MPI4PY_MPIABI", "mpich"));
}

#[test]
fn on_the_mock_of_a_gpu() {
    for hosts in [1, 2] {
        passes(cases("cuda").mock_cuda().env("MOCK_CUDA_VISIBLE", "1").spread(2, hosts));
    }
}

#[test]
fn the_example_checks_itself() {
    under_exec("examples/samples.py").on(2, 1).succeeds();
}
