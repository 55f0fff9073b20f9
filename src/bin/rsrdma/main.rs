//! The `rsrdma` command.

mod bench;
#[cfg(feature = "engine")]
mod exec;
mod gpu;
#[cfg(feature = "engine")]
mod info;
#[cfg(feature = "engine")]
mod install;
mod launcher;
mod report;
#[cfg(feature = "engine")]
mod tune;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

/// What a subcommand returns. An error is printed as one line, and the exit status is then 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

const EXAMPLES: &str = "\
Examples:
  mpirun -n 4 rsrdma exec ./app           run a program on rsrdma
  mpirun -n 2 rsrdma exec rsrdma bench    time rsrdma; without `rsrdma exec`, the MPI's own code
  rsrdma info                             see what this host has
  rsrdma install --prefix ~/rsrdma        install for `mpirun --mca osc rsrdma ./app`";

/// Fast MPI one-sided communication for an unmodified Open MPI
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "engine")]
    Exec(exec::Arguments),
    #[cfg(feature = "engine")]
    Info(info::Arguments),
    Report(report::Arguments),
    Bench(bench::Arguments),
    #[cfg(feature = "engine")]
    Tune(tune::Arguments),
    #[cfg(feature = "engine")]
    Install(install::Install),
    #[cfg(feature = "engine")]
    Uninstall(install::Uninstall),
}

fn main() -> ExitCode {
    let outcome: Outcome = match Cli::parse().command {
        #[cfg(feature = "engine")]
        Command::Exec(arguments) => exec::run(arguments),
        #[cfg(feature = "engine")]
        Command::Info(arguments) => {
            launcher::adopt_its_library().and_then(|()| info::run(&arguments))
        }
        Command::Report(arguments) => report::run(arguments),
        Command::Bench(arguments) => {
            launcher::adopt_its_library().and_then(|()| bench::run(&arguments))
        }
        #[cfg(feature = "engine")]
        Command::Tune(arguments) => {
            launcher::adopt_its_library().and_then(|()| tune::run(&arguments))
        }
        #[cfg(feature = "engine")]
        Command::Install(arguments) => install::install(arguments),
        #[cfg(feature = "engine")]
        Command::Uninstall(arguments) => install::uninstall(arguments),
    };
    outcome.unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}

/// Prints one line with one write, so that those of several ranks do not mix.
fn complain(error: impl Display) {
    let _ = io::stderr().write_all(format!("rsrdma: {error}\n").as_bytes());
}
