//! Tests of the Rust API.
//!
//! A test that needs MPI starts a job of this very executable, in which each rank runs that one test
//! again and finds that it is a rank. With the feature `engine`, the ranks check that it serves them.

mod creation;
mod dynamic;
mod endings;
mod examples;
mod irregular;
mod misuse;
mod notified;
mod operations;
mod scopes;
#[cfg(feature = "engine")]
mod startup;
mod views;

use std::{env, process, thread};

use rsrdma::{
    Rank, Result, Threading, Universe, Window, WindowBuilder,
    bytemuck::Pod,
    flavor::Flavor,
    mpi::{topology::SimpleCommunicator, traits::*},
};
use rsrdma_harness::{Job, Mpi, Route};

const IS_RANK: &str = "RSRDMA_TEST_IS_RANK";
const FINISHED: &str = "this rank has finished";

/// Whether `rsrdma::initialize` must bring the engine.
fn has_engine() -> bool {
    cfg!(feature = "engine")
}

fn is_open_mpi() -> bool {
    Mpi::selected().open_mpi_major().is_some()
}

/// One rank's view of a job.
struct Ranks<'mpi> {
    mpi: &'mpi rsrdma::mpi::environment::Universe,
    world: SimpleCommunicator,
    me: Rank,
    size: Rank,
    left: Rank,
    right: Rank,
    on_engine: bool,
}

impl<'mpi> Ranks<'mpi> {
    fn new(mpi: &'mpi rsrdma::mpi::environment::Universe, on_engine: bool) -> Self {
        let world = mpi.world();
        let (me, size) = (world.rank(), world.size());
        Self {
            mpi,
            world,
            me,
            size,
            left: (me + size - 1) % size,
            right: (me + 1) % size,
            on_engine,
        }
    }

    fn builder(&self) -> WindowBuilder<'mpi, '_> {
        WindowBuilder::new(self.mpi, &self.world)
    }

    fn allocate<T: Pod>(&self, len: usize) -> Result<Window<'mpi, T>> {
        self.builder().allocate(len).map(|window| self.served(window))
    }

    #[track_caller]
    fn served<T: Pod, F: Flavor>(&self, window: Window<'mpi, T, F>) -> Window<'mpi, T, F> {
        assert_eq!(window.path(0).is_some(), self.on_engine, "who serves {window:?}");
        window
    }
}

type Scenario = fn(&Ranks) -> Result<()>;

/// Lists scenarios with their names.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => { &[$((stringify!($name), $name)),*] };
}
use scenarios;

type Scenarios = &'static [(&'static str, Scenario)];

/// In the test, returns the job that runs it as ranks. In a rank, runs `body` and exits.
fn job(body: impl FnOnce(bool) -> Result<()>) -> Job {
    if let Ok(on_engine) = env::var(IS_RANK) {
        body(on_engine == "true").unwrap();
        println!("{FINISHED}");
        process::exit(0);
    }
    let test = thread::current().name().expect("a test's thread has its name").to_owned();
    Job::executable(env::current_exe().unwrap())
        .args([&test, "--exact", "--nocapture", "--include-ignored"])
        .env(IS_RANK, has_engine().to_string())
        .without_exec()
}

#[track_caller]
fn finishes(job: Job) {
    let outcome = job.succeeds();
    assert!(outcome.stdout.contains(FINISHED), "no rank ran the test: {outcome}");
}

fn run(ranks: &Ranks, groups: &[Scenarios]) -> Result<()> {
    groups.iter().copied().flatten().try_for_each(|(name, scenario)| {
        ranks.world.barrier();
        if ranks.me == 0 {
            eprintln!("{name}");
        }
        scenario(ranks)
    })
}

fn start(level: Threading) -> Result<Universe> {
    let (mpi, given) = rsrdma::initialize_with_threading(level)?;
    assert!(given >= level, "MPI gives only {given:?}");
    Ok(mpi)
}

fn every_scenario(route: Route, level: Threading) {
    let all = [
        creation::ALL,
        operations::ALL,
        irregular::ALL,
        views::ALL,
        scopes::ALL,
        dynamic::ALL,
        notified::ALL,
    ];
    let job = job(|on_engine| run(&Ranks::new(&*start(level)?, on_engine), &all));
    // Other MPIs' ranks never yield, so they crawl when there are more of them than cores.
    finishes(match route {
        _ if has_engine() && is_open_mpi() => job.over(route),
        Route::Mixed => job.on(2, 1),
        _ => job.over(route).on(1, 2),
    });
}

#[test]
fn one_host() {
    every_scenario(Route::OneHost, Threading::Single);
}

#[test]
fn one_host_with_threads() {
    every_scenario(Route::WithoutCma, Threading::Multiple);
}

#[test]
#[cfg(feature = "engine")]
fn fabric_only() {
    every_scenario(Route::FabricOnly, Threading::Single);
}

#[test]
fn two_hosts() {
    every_scenario(Route::Mixed, Threading::Multiple);
}

#[test]
fn notifications_fall_back_under_rsmpi_s_own_universe() {
    let job =
        job(|_| run(&Ranks::new(&rsrdma::mpi::initialize().unwrap(), false), &[notified::ALL]));
    finishes(job.mca("osc", "^rsrdma,ucx"));
}

#[test]
#[ignore = "takes 5 GB of memory; `make test-long` runs it"]
fn counts_beyond_a_c_int() {
    finishes(job(|on_engine| {
        views::beyond_a_c_int(&Ranks::new(&*start(Threading::Single)?, on_engine))
    }));
}
