//! `imb-runs check`: all of IMB's one-sided benchmarks on the component, for their results and not their times.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rsrdma_harness::{Job, Mpi, Outcome};
use serde::Serialize;

use crate::imb;
use crate::imb_binary::Binary;
use crate::peers::{Abi, Library};
use crate::report::table;
use crate::results::write_csv;
use crate::setup::{self, Locations};

/// Hosts, and ranks on each.
const PLACEMENTS: [(usize, usize); 3] = [(1, 2), (2, 1), (2, 2)];

const LIBRARIES: [Library; 2] = [Library::OpenMpi4, Library::OpenMpi5];
const LARGEST: u32 = 22;

#[derive(clap::Args)]
pub struct Arguments {
    /// Repetitions of each benchmark at each size
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    iterations: u32,
    /// Stop at 2^N bytes; below the default, the published outcome stays as it is
    #[arg(long, value_name = "N", default_value_t = LARGEST, value_parser = clap::value_parser!(u32).range(2..=30))]
    largest: u32,
    /// Count a job as hung after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    patience: u64,
    #[command(flatten)]
    locations: Locations,
}

/// How one job went.
#[derive(Serialize)]
struct Verdict {
    library: &'static str,
    hosts: usize,
    ranks_per_host: usize,
    program: String,
    benchmarks: usize,
    samples: usize,
    defects: usize,
    outcome: String,
    #[serde(skip)]
    passed: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let binaries = arguments.locations.imb(Abi::OpenMpi)?;
    ensure!(
        !binaries.is_empty(),
        "name IMB-RMA and IMB-EXT, or their directory, with --imb-openmpi"
    );
    let setup = arguments.locations.prepare(LIBRARIES)?;
    let scratch = setup::fresh_scratch("check")?;
    let mut verdicts = Vec::new();
    for library in LIBRARIES {
        for placement in PLACEMENTS {
            for binary in &binaries {
                let case = Case { arguments, binary, placement, scratch: &scratch };
                eprint!(
                    "{}, {} x {}, {}: ",
                    library.title(),
                    placement.0,
                    placement.1,
                    case.program()
                );
                let verdict = case.judge(library, &setup.prefixes[&library], &setup.command)?;
                eprintln!("{}", verdict.outcome);
                verdicts.push(verdict);
            }
        }
    }

    let kinds: BTreeSet<_> = verdicts.iter().map(|verdict| &verdict.program).collect();
    let is_full = kinds.len() == 4 && arguments.largest >= LARGEST;
    let path = if is_full { setup::results_directory() } else { scratch.clone() }.join("check.csv");
    write_csv(&path, &verdicts)?;
    let line = |one: &Verdict| {
        let placement = format!("{} x {}", one.hosts, one.ranks_per_host);
        vec![
            one.library.into(),
            placement,
            one.program.clone(),
            one.samples.to_string(),
            one.defects.to_string(),
            one.outcome.clone(),
        ]
    };
    println!(
        "{}",
        table(
            &["Library", "Hosts x ranks", "Program", "Samples", "Defects", "Outcome"],
            verdicts.iter().map(line)
        )
    );
    eprintln!("Outcome: {}\nLogs: {}", path.display(), scratch.display());
    ensure!(verdicts.iter().all(|verdict| verdict.passed), "rsrdma did not pass");
    Ok(())
}

/// One build of IMB in one placement.
struct Case<'a> {
    arguments: &'a Arguments,
    binary: &'a Binary,
    placement: (usize, usize),
    scratch: &'a Path,
}

impl Case<'_> {
    fn program(&self) -> String {
        format!("{}{}", self.binary.suite.name(), if self.binary.checks { " -DCHECK" } else { "" })
    }

    fn judge(&self, library: Library, prefix: &Path, rsrdma: &Path) -> Result<Verdict> {
        let benchmarks = self.binary.suite.benchmarks();
        let job = Job::executable(&self.binary.path)
            .wrapper([rsrdma, Path::new("exec")])
            .env(imb::REPORT.0, imb::REPORT.1);
        let outcome = self.launch(job, library, prefix, &benchmarks)?;
        let imb::Output { samples, defects } = imb::parse(&outcome.stdout);
        let timed: BTreeSet<_> = samples.iter().map(|sample| &sample.benchmark).collect();
        let defective = distinct(&defects);

        let complete =
            timed.len() == benchmarks.len() && samples.iter().all(|sample| sample.time.is_some());
        let (passed, text) = match outcome.status {
            None => (false, "hung".into()),
            Some(_) if !outcome.succeeded() => (false, "crashed".into()),
            Some(_) if !imb::served_by_us(&outcome) => (false, "not served by rsrdma".into()),
            Some(_) if !complete => (false, "incomplete".into()),
            Some(_) if defective.is_empty() => (true, "passed".into()),
            Some(_) => {
                let names: Vec<_> = defective.iter().copied().collect();
                let shared = self.also_defective_on_mpich(&defective)?;
                (
                    shared,
                    format!(
                        "defects in {}{}",
                        names.join(" "),
                        if shared { "; also on MPICH" } else { "" }
                    ),
                )
            }
        };
        Ok(Verdict {
            library: library.title(),
            hosts: self.placement.0,
            ranks_per_host: self.placement.1,
            program: self.program(),
            benchmarks: timed.len(),
            samples: samples.len(),
            defects: defects.len(),
            outcome: text,
            passed,
        })
    }

    /// Whether MPICH fails the same checks, which puts the fault in IMB. False without a build for MPICH.
    fn also_defective_on_mpich(&self, defective: &BTreeSet<&str>) -> Result<bool> {
        let locations = &self.arguments.locations;
        let is_twin = |twin: &Binary| (twin.suite, twin.checks) == (self.binary.suite, true);
        let Some(twin) = locations.imb(Abi::Mpich)?.into_iter().find(is_twin) else {
            return Ok(false);
        };
        let benchmarks: Vec<_> = defective.iter().copied().collect();
        let outcome = self.launch(
            Job::executable(twin.path),
            Library::Mpich,
            &locations.prefix(Library::Mpich)?,
            &benchmarks,
        )?;
        Ok(distinct(&imb::parse(&outcome.stdout).defects) == *defective)
    }

    fn launch(
        &self,
        job: Job,
        library: Library,
        prefix: &Path,
        benchmarks: &[&str],
    ) -> Result<Outcome> {
        let Arguments { iterations, largest, patience, .. } = self.arguments;
        let (hosts, ranks) = self.placement;
        let outcome = job
            .without_exec()
            .mpi(&Mpi::at(prefix))
            .env("LD_LIBRARY_PATH", prefix.join("lib"))
            .on(hosts, ranks)
            .time_limit(Duration::from_secs(*patience))
            .directory(self.scratch)
            .args([
                "-msglog",
                &format!("0:{largest}"),
                "-iter",
                &format!("{iterations},40,{iterations}"),
            ])
            .args(benchmarks)
            .outcome();
        let log = format!("{} {hosts}x{ranks} {}.log", library.title(), self.program())
            .replace(" -", " ")
            .replace(' ', "-");
        fs::write(self.scratch.join(log), outcome.to_string())?;
        Ok(outcome)
    }
}

fn distinct(benchmarks: &[String]) -> BTreeSet<&str> {
    benchmarks.iter().map(String::as_str).collect()
}
