//! Suites and applications that others wrote, each on one host and on two. `tests/outside/prepare` fetches them.

mod applications;
mod armci;
mod mpi4py;
mod mpich;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use libtest_mimic::{Arguments, Failed, Trial};
use rsrdma_harness::{Job, Outcome, build_directory};

const TIME_LIMIT: Duration = Duration::from_secs(600);

fn main() -> ExitCode {
    let cases = [mpich::cases(), armci::cases(), mpi4py::cases(), applications::cases()];
    let cases: Vec<_> = cases.into_iter().flatten().collect();
    let trials =
        [1, 2].into_iter().flat_map(|hosts| cases.iter().filter_map(move |case| case.trial(hosts)));

    let arguments = Arguments::from_args();
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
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

/// A file or directory that `prepare` made.
fn prepared(path: &str) -> PathBuf {
    let path = build_directory().with_file_name("outside").join(path);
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

    fn trial(&self, hosts: usize) -> Option<Trial> {
        let case = self.clone();
        let name = format!("{}::{}", if hosts == 1 { "one_host" } else { "two_hosts" }, self.name);
        let trial = Trial::test(name, move || case.run(hosts));
        self.hosts.contains(&hosts).then(|| trial.with_ignored_flag(self.skip.is_some()))
    }

    fn run(self, hosts: usize) -> Result<(), Failed> {
        let job = self.job.spread(self.ranks, hosts).time_limit(TIME_LIMIT);
        let outcome = job
            .wrapper(["env", &format!("LD_PRELOAD={}", prepared("served.so").display())])
            .outcome();
        ensure(outcome.succeeded(), "failed", &outcome)?;
        let served = outcome.stderr.contains("served by rsrdma");
        ensure(served || !self.makes_windows, "rsrdma served no window", &outcome)?;
        (self.verify)(&outcome)
    }
}
