//! The `rsrdma` command. It links no MPI, and loads one where it needs one.
//!
//! This crate is internal to rsrdma, and may change in any release.

mod bench;
mod engine;
#[cfg(feature = "engine")]
mod exec;
mod gpu;
#[cfg(feature = "engine")]
mod info;
#[cfg(feature = "engine")]
mod install;
mod installation;
mod launcher;
mod mpi;
mod report;
#[cfg(feature = "engine")]
mod tune;
mod world;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::{
    Parser, Subcommand,
    error::{ContextKind, ContextValue},
};

/// What a subcommand returns. An error is printed as one line, and the exit status is then 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 4 rsrdma exec ./app           run a program on rsrdma
  mpiexec -n 2 rsrdma exec rsrdma bench    time rsrdma; without `rsrdma exec`, the MPI's own code
  rsrdma info                              see what this host has
  rsrdma install --prefix ~/rsrdma         install with a module, man pages and completions";

/// Fast MPI one-sided communication for programs that are already built
#[derive(Parser)]
#[command(name = "rsrdma", version, after_help = EXAMPLES)]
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

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let outcome: Outcome =
        match Cli::try_parse().unwrap_or_else(|error| suggest_exec(error).exit()).command {
            #[cfg(feature = "engine")]
            Command::Exec(arguments) => exec::run(arguments),
            #[cfg(feature = "engine")]
            Command::Info(arguments) => info::run(&arguments),
            Command::Report(arguments) => report::run(arguments),
            Command::Bench(arguments) => bench::run(&arguments),
            #[cfg(feature = "engine")]
            Command::Tune(arguments) => tune::run(&arguments),
            #[cfg(feature = "engine")]
            Command::Install(arguments) => {
                install::install(arguments, <Cli as clap::CommandFactory>::command())
            }
            #[cfg(feature = "engine")]
            Command::Uninstall(arguments) => install::uninstall(arguments),
        };
    outcome.unwrap_or_else(|error| {
        complain(error);
        ExitCode::FAILURE
    })
}

/// Takes an unknown subcommand for a program, if it looks like one.
fn suggest_exec(mut error: clap::Error) -> clap::Error {
    let Some(ContextValue::String(word)) = error.get(ContextKind::InvalidSubcommand) else {
        return error;
    };
    let is_program = word.contains('/') || installation::find_program(word.as_ref()).is_some();
    if cfg!(feature = "engine") && is_program {
        let tip = format!("to run a program on rsrdma, use 'rsrdma exec {word}'");
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// Prints one line with one write, so that those of several ranks do not mix.
fn complain(error: impl Display) {
    let _ = io::stderr().write_all(format!("rsrdma: {error}\n").as_bytes());
}
