//! Times the Rust API: against the same calls from C, and notified access against flushes and a flag.
//!
//! `cargo bench --bench api` runs both on private test hosts, and `-- overhead` or `-- ping-pong` one.
//! It starts each job from this very executable.

mod overhead;
mod ping_pong;

use std::{env, time::Instant};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use rsrdma::{Result, mpi::traits::Communicator};
use rsrdma_harness::{Job, Mpi, source_root};

const IS_RANK: &str = "RSRDMA_BENCH_IS_RANK";
const C_LIBRARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/api-from-c.so");

fn main() -> Result<()> {
    if let Ok(benchmark) = env::var(IS_RANK) {
        let mpi = rsrdma::initialize()?;
        pin(mpi.world().rank() as usize);
        return match benchmark.as_str() {
            "overhead" => overhead::run(&mpi),
            _ => ping_pong::run(&mpi),
        };
    }
    // Cargo passes this only under `cargo bench`.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    compile_c();
    let wanted: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let all = [("overhead", 1), ("ping-pong", 2)];
    let known = |word: &String| all.iter().any(|(name, _)| name == word);
    assert!(wanted.iter().all(known), "the benchmarks are overhead and ping-pong");
    for (name, hosts) in all {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            let job = Job::executable(env::current_exe().expect("this executable has a path"));
            let mut job = job.without_exec().on(hosts, 2 / hosts).mca("mpi_yield_when_idle", 0);
            // This executable would otherwise load the MPI that it was built with.
            if let Some(prefix) = Mpi::selected().prefix() {
                job = job.env("LD_LIBRARY_PATH", prefix.join("lib"));
            }
            println!("{}", job.env(IS_RANK, name).succeeds().stdout);
        }
    }
    Ok(())
}

fn compile_c() {
    let mut compiler = Mpi::selected().compiler("mpicc");
    compiler.args(["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", C_LIBRARY]);
    let status = compiler.arg(source_root().join("benches/api/from_c.c")).status();
    assert!(status.is_ok_and(|status| status.success()), "{compiler:?} failed");
}

/// Keeps this thread on a core of its own. Launchers cannot, since test hosts share their cores.
fn pin(rank: usize) {
    let allowed = sched_getaffinity(Pid::from_raw(0)).expect("a thread has an affinity");
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let mut mine = CpuSet::new();
    mine.set(cores.nth(rank).expect("the benchmarks need two cores")).expect("the core exists");
    sched_setaffinity(Pid::from_raw(0), &mine).expect("the core is allowed");
}

/// The nanoseconds that `body` takes for each of its `repeats`.
fn time(repeats: u64, body: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    body()?;
    Ok(start.elapsed().as_nanos() as f64 / repeats as f64)
}

/// Times two things in turn, so that drift hits both. Returns each one's median, and that of the ratio.
fn compare(rounds: usize, mut one: impl FnMut(bool) -> Result<f64>) -> Result<[f64; 3]> {
    let mut columns = [const { Vec::new() }; 3];
    for _ in 0..rounds {
        let (first, second) = (one(false)?, one(true)?);
        for (column, value) in columns.iter_mut().zip([first, second, second / first]) {
            column.push(value);
        }
    }
    Ok(columns.map(|mut column| {
        column.sort_by(f64::total_cmp);
        column[rounds / 2]
    }))
}
