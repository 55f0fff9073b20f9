//! `imb-runs programs`: whole programs on Debian's Open MPI 4.1 with and without rsrdma, and on Debian's MPICH.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use rsrdma_harness::source_root;

use crate::launch::Launcher;
use crate::peers::{Abi, ENTRANTS, Library, OURS, SHARE_HEAP};
use crate::results::{Results, Row, Setting, Status};
use crate::setup::{self, Locations};
use crate::{machine, report};

const TIME_LIMIT: Duration = Duration::from_secs(120);
pub const ROUNDS: u32 = 3;

/// Its name, a shell command, the label of the line that ends in its answer, and that answer.
///
/// The command has the sources in `$1`, what was built in `$2`, and Debian's name for the MPI in `$3`.
struct Program(&'static str, &'static str, &'static str, f64);

/// NWChem's own clock counts only tenths of a second.
macro_rules! nwchem {
    ($input:literal) => {
        concat!(
            r#"cd "$TMPDIR" && start=$(date +%s%6N) && "nwchem.$3" "$1/"#,
            $input,
            r#"" && echo "seconds $(($(date +%s%6N) - start))e-6""#
        )
    };
}

const PROGRAMS: [Program; 5] = [
    Program("NWChem DFT", nwchem!("dft.nw"), "Total DFT energy", DFT_ENERGY),
    Program("NWChem CCSD(T)", nwchem!("ccsdt.nw"), "Total CCSD(T) energy", CCSD_ENERGY),
    Program("Global Arrays tiles", r#""$2/$3/tiles""#, "answer", 4.0 * 960.0 * 960.0),
    Program("Coarray halos", r#""$2/$3/halo""#, "answer", 2.0 * 128.0 * 3.0 * 200.0),
    Program(
        "mpi4py parameter server",
        r#"MPI4PY_RC_THREAD_LEVEL=single MPI4PY_MPIABI=$3 "$2/python/bin/python" "$1/server.py""#,
        "answer",
        2.0 * 2000.0 * 16.0 * 256.0,
    ),
];

/// In hartree, from one rank on stock Open MPI.
const DFT_ENERGY: f64 = -76.4661534919;
const CCSD_ENERGY: f64 = -76.2431582129;

#[derive(clap::Args)]
pub struct Arguments {
    /// Rounds, of which the best counts. With fewer than the default, the published results stay as they are
    #[arg(long, default_value_t = ROUNDS, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    #[command(flatten)]
    pub locations: Locations,
}

pub fn run(rounds: u32, locations: &Locations) -> Result<()> {
    let (sources, built) =
        (source_root().join("imb-runs/programs"), setup::target_directory().join("whole-programs"));
    setup::output(Command::new(sources.join("prepare")).arg(&built))?;
    let mut setup = locations.prepare([Library::OpenMpi4])?;
    setup.prefixes =
        [(Library::OpenMpi4, built.join("openmpi")), (Library::Mpich, built.join("mpich"))].into();
    let (cores, scratch) = (machine::two_cores()?, setup::fresh_scratch("programs")?);

    let mut results = Results { facts: machine::describe()?, rows: Vec::new() };
    results.note("Run", format!("best of {rounds} rounds"));
    for round in 1..=rounds {
        for (hosts, program) in
            (1..=2).flat_map(|hosts| PROGRAMS.iter().map(move |one| (hosts, one)))
        {
            eprintln!("[{round}/{rounds}] {} on {hosts} host(s)", program.0);
            // A rank with no neighbour shares no heap.
            for peer in ENTRANTS
                .iter()
                .filter(|peer| hosts == 1 || peer.crosses_hosts && peer.name != SHARE_HEAP)
            {
                let has_failed = |row: &Row| {
                    (row.hosts, &*row.case) == (hosts, program.0) && row.status.is_failure()
                };
                if results.of(peer.name).any(has_failed) {
                    continue;
                }
                let launcher =
                    Launcher { setup: &setup, peer, hosts, cores, scratch: &scratch, exec: None };
                let time = program.time(&launcher, &sources, &built)?;
                results.add(Row::new(
                    peer.name,
                    Setting { hosts, memory: None },
                    program.0,
                    0,
                    time,
                ));
            }
        }
    }

    println!("{}", report::programs(&results));
    let directory = if rounds < ROUNDS { scratch } else { setup::program_results_directory() };
    std::fs::create_dir_all(&directory)?;
    results.write(&directory)?;
    if rounds >= ROUNDS {
        report::publish_programs(&results)?;
    }
    ensure!(
        !results.of(OURS).chain(results.of(SHARE_HEAP)).any(|row| row.status.is_failure()),
        "rsrdma failed some programs"
    );
    Ok(())
}

impl Program {
    /// In microseconds.
    fn time(
        &self,
        launcher: &Launcher,
        sources: &Path,
        built: &Path,
    ) -> Result<Result<f64, Status>> {
        let Self(_, command, label, expected) = *self;
        let mpi = if launcher.peer.library.abi() == Abi::OpenMpi { "openmpi" } else { "mpich" };
        let mut words = vec![
            "sh".as_ref(),
            "-c".as_ref(),
            command.as_ref(),
            "sh".as_ref(),
            sources,
            built,
            mpi.as_ref(),
        ];
        if launcher.peer.name == SHARE_HEAP {
            words.splice(..0, [launcher.rsrdma(), "exec".as_ref(), "--share-heap".as_ref()]);
        }
        let outcome = launcher.run(words[0], &words[1..], TIME_LIMIT)?;
        let number = |label: &str| {
            let line = outcome.stdout.lines().find(|line| line.trim_start().starts_with(label))?;
            line.split_whitespace().last()?.parse::<f64>().ok()
        };
        Ok(match (outcome.status, number(label), number("seconds ")) {
            (None, ..) => Err(Status::Hung),
            (_, Some(answer), _) if (answer - expected).abs() > 1e-6 => Err(Status::Wrong),
            (_, Some(_), Some(seconds)) if outcome.succeeded() => Ok(seconds * 1e6),
            _ => Err(Status::Crashed),
        })
    }
}
