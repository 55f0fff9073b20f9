//! Suites and applications that others wrote, each on one host, on two, and with a shared heap. `tests/outside/prepare` fetches them.
//! They run on Debian's Open MPI, or with `MPI=mpich` on its MPICH.

mod applications;
mod armci;
mod mpi4py;
mod mpich;

use std::env;
use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Duration;

use libtest_mimic::{Arguments, Failed, Trial};
use rsrdma_harness::{Job, Mpi, Outcome, build_directory};

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// A name, how many hosts, and whether under `--share-heap`.
type Placement = (&'static str, usize, bool);
const PLACEMENTS: [Placement; 3] =
    [("one_host", 1, false), ("two_hosts", 2, false), ("share_heap", 1, true)];

fn main() -> ExitCode {
    let cases = [mpich::cases(), armci::cases(), mpi4py::cases(), applications::cases()];
    let cases: Vec<_> = cases.into_iter().flatten().collect();
    // The heap is the same under every MPI.
    let placements = PLACEMENTS.iter().filter(|(.., shares_heap)| !(*shares_heap && is_on_mpich()));
    let trials =
        placements.flat_map(|&place| cases.iter().filter_map(move |case| case.trial(place)));

    let profile = Trial::test("nwchem_profile", applications::profile_agrees_with_a_timer);
    let arguments = Arguments::from_args();
    let conclusion = libtest_mimic::run(&arguments, trials.chain([profile]).collect());
    if conclusion.num_ignored > 0 {
        println!("Skipped, for causes outside the component (--ignored runs them):");
        for case in &cases {
            if let Some(cause) = case.skip {
                println!("  {}: {cause}", case.name);
            }
        }
    }
    conclusion.exit_code()
}

/// The MPI, as Debian's commands end in it.
static MPI: LazyLock<String> =
    LazyLock::new(|| env::var("MPI").unwrap_or_else(|_| "openmpi".into()));

fn is_on_mpich() -> bool {
    *MPI == "mpich"
}

fn job(executable: impl AsRef<OsStr>) -> Job {
    static MPICH: LazyLock<Mpi> = LazyLock::new(Mpi::debians_mpich);
    Job::executable(executable).mpi(if is_on_mpich() { &MPICH } else { Mpi::selected() })
}

/// A file or directory that `prepare` made.
fn prepared(path: &str) -> PathBuf {
    let path = build_directory().with_file_name(format!("outside-{}", *MPI)).join(path);
    assert!(path.exists(), "there is no {}; run `make test-outside`", path.display());
    path
}

fn ensure(holds: bool, complaint: &str, outcome: &Outcome) -> Result<(), Failed> {
    if holds { Ok(()) } else { Err(format!("{complaint}: {outcome}").into()) }
}

#[derive(Clone)]
struct Case {
    name: String,
    job: Job,
    ranks: usize,
    /// On how many hosts it makes sense.
    hosts: RangeInclusive<usize>,
    /// What must hold beyond exit status 0.
    verify: fn(&Outcome) -> Result<(), Failed>,
    makes_windows: bool,
    skip: Option<&'static str>,
}

impl Case {
    fn new(name: String, job: Job, ranks: usize) -> Self {
        Self {
            name,
            job,
            ranks,
            hosts: 1..=ranks,
            verify: |_| Ok(()),
            makes_windows: true,
            skip: None,
        }
    }

    fn trial(&self, (placement, hosts, shares_heap): Placement) -> Option<Trial> {
        let job = if shares_heap { self.job.clone().share_heap() } else { self.job.clone() };
        let (case, name) = (Self { job, ..self.clone() }, format!("{placement}::{}", self.name));
        let trial = Trial::test(name, move || case.run(hosts));
        self.hosts.contains(&hosts).then(|| trial.with_ignored_flag(self.skip.is_some()))
    }

    fn run(self, hosts: usize) -> Result<(), Failed> {
        let job = self.job.spread(self.ranks, hosts).time_limit(TIME_LIMIT);
        let preload = r#"LD_PRELOAD="$LD_PRELOAD:$0" exec "$@""#;
        let outcome = job
            .wrapper(["sh".into(), "-c".into(), preload.into(), prepared("served.so")])
            .outcome();
        ensure(outcome.succeeded(), "failed", &outcome)?;
        let served = outcome.stderr.contains("served by rsrdma");
        ensure(served || !self.makes_windows, "rsrdma served no window", &outcome)?;
        (self.verify)(&outcome)
    }
}
