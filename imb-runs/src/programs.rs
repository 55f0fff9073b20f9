//! `imb-runs programs`: whole programs on Debian's Open MPI 4.1 with and without rsrdma, and on Debian's MPICH.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rsrdma_harness::source_root;

use crate::launch::Launcher;
use crate::peers::{Abi, ENTRANTS, Library, OURS, Peer, SHARE_HEAP};
use crate::results::{Results, Row, Setting, Status};
use crate::setup::{self, Locations};
use crate::{machine, report};

const TIME_LIMIT: Duration = Duration::from_secs(25);
pub const ROUNDS: u32 = 5;

struct Program {
    name: &'static str,
    /// For a shell. It has the sources in `$1`, what was built in `$2`, Debian's name for the MPI in `$3`, and the steps in `$4`.
    command: &'static str,
    /// On one host and on two, so that a run takes a second or more.
    steps: [u32; 2],
    /// The start of the line that ends in the answer, and what each step adds to that.
    label: &'static str,
    answer: f64,
    runs_on_mpich: bool,
}

const fn program(
    name: &'static str,
    command: &'static str,
    steps: [u32; 2],
    answer: f64,
) -> Program {
    Program { name, command, steps, label: "answer", answer, runs_on_mpich: true }
}

/// For a program whose own clock is coarse.
macro_rules! timed {
    ($command:literal) => {
        concat!(
            r#"cd "$TMPDIR" && start=$(date +%s%6N) && "#,
            $command,
            r#" && echo "seconds $(($(date +%s%6N) - start))e-6""#
        )
    };
}

macro_rules! mpi4py {
    ($script:literal) => {
        concat!(
            r#"MPI4PY_RC_THREAD_LEVEL=single MPI4PY_MPIABI=$3 "$2/python/bin/python" "$1/"#,
            $script,
            r#"" $4"#
        )
    };
}

const PETSC: &str = r#"PYTHONPATH=$(echo /usr/lib/petscdir/*/*-real/lib/python3/dist-packages) /usr/bin/python3 "$1/poisson.py" $4"#;
const CP2K: &str = timed!(r#"LD_PRELOAD="$2/nameless.so $LD_PRELOAD" cp2k.popt -i "$1/water.inp""#);

/// The energies are in hartree, from one rank on stock Open MPI.
const PROGRAMS: [Program; 8] = [
    Program {
        label: "Total DFT energy",
        ..program("NWChem DFT", timed!(r#""nwchem.$3" "$1/dft.nw""#), [1, 1], -76.4661534919)
    },
    Program {
        label: "Total CCSD(T) energy",
        ..program("NWChem CCSD(T)", timed!(r#""nwchem.$3" "$1/ccsdt.nw""#), [1, 1], -76.2760240059)
    },
    program("Global Arrays tiles", r#""$2/$3/tiles" $4"#, [64, 8], 960.0 * 960.0),
    program("Coarray halos", r#""$2/$3/halo" $4"#, [20_000, 100], 2.0 * 128.0 * 3.0),
    program("mpi4py parameter server", mpi4py!("server.py"), [24_000, 8_000], 2.0 * 16.0 * 256.0),
    program("mpi4py Mutex", mpi4py!("mutex.py"), [8_000, 2_000], 2.0),
    Program { runs_on_mpich: false, ..program("PETSc CG", PETSC, [600, 120], 1.0) },
    Program {
        label: "ENERGY| Total",
        runs_on_mpich: false,
        ..program("CP2K", CP2K, [1, 1], -187.5609977687)
    },
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Rounds. With fewer than the default, the published results stay as they are
    #[arg(long, default_value_t = ROUNDS, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Only the programs whose names contain this. The published results stay as they are
    #[arg(long, value_name = "TEXT", default_value = "")]
    pub only: String,
    #[command(flatten)]
    pub locations: Locations,
}

pub fn run(rounds: u32, only: &str, locations: &Locations) -> Result<()> {
    let (sources, built) =
        (source_root().join("imb-runs/programs"), setup::target_directory().join("whole-programs"));
    setup::output(Command::new(sources.join("prepare")).arg(&built))?;
    let mut setup = locations.prepare([Library::OpenMpi4])?;
    setup.prefixes =
        [(Library::OpenMpi4, built.join("openmpi")), (Library::Mpich, built.join("mpich"))].into();
    let (cores, scratch) = (machine::two_cores()?, setup::fresh_scratch("programs")?);

    let mut results = Results { facts: machine::describe()?, rows: Vec::new() };
    results.note("Run", format!("{rounds} rounds"));
    let programs = PROGRAMS.iter().filter(|program| program.name.contains(only));
    ensure!(programs.clone().count() > 0, "no program's name contains `{only}`");
    for round in 0..rounds as usize {
        for (hosts, program) in
            (1..=2).flat_map(|hosts| programs.clone().map(move |one| (hosts, one)))
        {
            let began = Instant::now();
            // A rank with no neighbour shares no heap.
            let can_run = |peer: &&Peer| {
                (hosts == 1 || peer.crosses_hosts && peer.name != SHARE_HEAP)
                    && (program.runs_on_mpich || peer.library != Library::Mpich)
            };
            let mut peers: Vec<_> = ENTRANTS.iter().filter(can_run).collect();
            if round % 2 == 1 {
                peers.reverse();
            }
            for peer in peers {
                let row = |time| {
                    Row::new(peer.name, Setting { hosts, memory: None }, program.name, 0, time)
                };
                if results.contends(&row(Err(Status::Unavailable)), round) {
                    let launcher = Launcher {
                        setup: &setup,
                        peer,
                        hosts,
                        cores,
                        scratch: &scratch,
                        exec: None,
                    };
                    results.add(row(program.time(&launcher, &sources, &built)?));
                }
            }
            let (number, seconds) = (round + 1, began.elapsed().as_secs());
            eprintln!("[{number}/{rounds}] {} on {hosts} host(s), {seconds} s", program.name);
        }
    }

    println!("{}", report::programs(&results));
    let is_full = rounds >= ROUNDS && only.is_empty();
    let directory = if is_full { setup::program_results_directory() } else { scratch };
    std::fs::create_dir_all(&directory)?;
    results.write(&directory)?;
    if is_full {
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
        let Self { command, label, .. } = *self;
        let steps = self.steps[launcher.hosts - 1];
        let (expected, steps) = (self.answer * f64::from(steps), steps.to_string());
        let mpi = if launcher.peer.library.abi() == Abi::OpenMpi { "openmpi" } else { "mpich" };
        let mut words = vec![
            "sh".as_ref(),
            "-c".as_ref(),
            command.as_ref(),
            "sh".as_ref(),
            sources,
            built,
            mpi.as_ref(),
            steps.as_ref(),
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
