//! Runs IMB and `rsrdma bench` on several MPIs, side by side, and keeps the results and the manual's tables.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod compare;
mod groups;
mod imb;
mod imb_binary;
mod launch;
mod machine;
mod pair;
mod peers;
mod plots;
mod programs;
mod ratio;
mod report;
mod results;
mod setup;

use clap::Parser;

/// Compares rsrdma with other MPIs, and checks it with the Intel MPI Benchmarks
#[derive(Parser)]
#[command(after_help = "imb-runs/README.md has examples.")]
enum Command {
    /// Time rsrdma and its peers in interleaved rounds
    Compare(compare::Arguments),
    /// Time whole programs, as a full `compare` does at its end
    Programs(programs::Arguments),
    /// Time this build of rsrdma against another, in pairs of runs
    Pair(pair::Arguments),
    /// Run all of IMB-RMA and IMB-EXT on rsrdma, and count defects
    Check(check::Arguments),
    /// Redraw the plots and the tables from the CSV files in imb-runs/results
    Report,
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Compare(arguments) => compare::run(&arguments),
        Command::Programs(arguments) => {
            programs::run(arguments.rounds, &arguments.only, &arguments.locations)
        }
        Command::Pair(arguments) => pair::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Report => {
            report::publish(&results::Results::read(&setup::results_directory())?)?;
            report::publish_programs(&results::Results::read(&setup::program_results_directory())?)
        }
    }
}
