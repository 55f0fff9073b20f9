//! The `rsrdma` command.

mod bench;
#[cfg(feature = "engine")]
mod exec;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// What a subcommand returns. An error is printed as one line, and the exit status is then 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Fast and right MPI one-sided communication for an unmodified Open MPI.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Arguments),
    #[cfg(feature = "engine")]
    Exec(exec::Arguments),
}

fn main() -> ExitCode {
    let outcome: Outcome = match Cli::parse().command {
        Command::Bench(arguments) => bench::run(&arguments),
        #[cfg(feature = "engine")]
        Command::Exec(arguments) => exec::run(arguments),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("rsrdma: {error}");
        ExitCode::FAILURE
    })
}
