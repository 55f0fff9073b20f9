//! `rsrdma exec`: runs a program on the component.

use std::{ffi::OsString, io, os::unix::process::CommandExt, process::Command};

use rsrdma::component;

use crate::{Outcome, launcher::Launcher};

const EXAMPLES: &str = "\
Examples:
  mpirun -n 4 rsrdma exec ./app input.dat
  mpirun -n 4 rsrdma exec python3 solver.py
  mpirun -n 4 --mca osc_rsrdma_report 1 rsrdma exec ./app

Put `rsrdma exec` after mpirun and its options, so that each rank runs it.";

/// Runs an Open MPI program with rsrdma as its one-sided component, and with no other
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Becomes the program, so that its signals and its exit status are its own.
pub fn run(Arguments { command }: Arguments) -> Outcome {
    if Launcher::of_this_process() == Some(Launcher::Hydra) {
        return Err(
            "this job was started by the launcher of MPICH or Intel MPI, which cannot load \
                    rsrdma; use Open MPI's mpirun, and a program built with Open MPI"
                .into(),
        );
    }
    let mut program = Command::new(&command[0]);
    let error = program.args(&command[1..]).envs(component::environment()?).exec();
    eprintln!("rsrdma: cannot run {}: {error}", command[0].display());
    // As a shell does.
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into())
}
