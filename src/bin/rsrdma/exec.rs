//! `rsrdma exec`: runs a program on the component.

use std::{ffi::OsString, io, os::unix::process::CommandExt, process::Command};

use rsrdma::component;

use crate::Outcome;

/// Run an MPI program on rsrdma
#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Becomes the program, so that its signals and its exit status are its own.
pub fn run(Arguments { command }: Arguments) -> Outcome {
    let error =
        Command::new(&command[0]).args(&command[1..]).envs(component::environment()?).exec();
    eprintln!("rsrdma: cannot run {}: {error}", command[0].display());
    // As a shell does.
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into())
}
