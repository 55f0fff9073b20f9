//! `rsrdma exec`: runs a program on the engine.

mod check;
mod elf;
mod program;
mod settings;
mod signals;

use std::{
    env, ffi::OsString, fs, io, os::unix::process::CommandExt, path::PathBuf, process::Command,
};

use self::settings::Assignment;
use crate::Outcome;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 4 rsrdma exec ./app input.dat
  mpiexec -n 4 rsrdma exec --share-heap python3 solver.py
  mpiexec -n 4 rsrdma exec --check ./app
  mpiexec -n 4 rsrdma exec --set verbose=1 --set report=1 ./app

Put `rsrdma exec` after mpiexec and its options, so that each rank runs it. Open MPI loads rsrdma as
its one-sided component; under any other MPI it is preloaded. What rsrdma cannot serve is an error.";

/// Both names of the parameter that has the engine tell a job that made no window.
const WARN_UNUSED: [&str; 2] = ["RSRDMA_WARN_UNUSED", "OMPI_MCA_osc_rsrdma_warn_unused"];

/// Runs an MPI program with rsrdma serving its one-sided calls
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Set a parameter, as the variable RSRDMA_NAME does. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<Assignment>,
    /// Take parameters from a file such as `rsrdma tune` writes. --set and the environment override it
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Record where the one-sided time goes, for `rsrdma report`. All ranks should see this directory
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    /// Serve the program's large allocations from memory that its host's ranks can map, so that windows
    /// on them are as fast as allocated ones. Each fork then copies those blocks
    #[arg(long)]
    share_heap: bool,
    #[command(flatten)]
    check: check::Options,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Becomes the program, so that its signals and its exit status are its own.
pub fn run(Arguments { set, settings, profile, share_heap, check, command }: Arguments) -> Outcome {
    let mut program = Command::new(&command[0]);
    // Finding the route may load an MPI, whose initialisers set variables that are no business of the program's.
    program.args(&command[1..]).env_clear().envs(env::vars_os());
    // Those of UCX would spend 0.2 s or more on memory hooks that this process has no use for.
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var("UCX_MEM_EVENTS", "no") };
    let route = program::route(&command)?;
    let variables = settings::variables(route, settings.as_deref(), &set)?;
    let is_set =
        |name| env::var_os(name).is_some() || variables.iter().any(|(given, _)| given == name);
    if !WARN_UNUSED.into_iter().any(is_set) {
        program.env(WARN_UNUSED[0], "1");
    }
    program.envs(variables);
    if let Some(directory) = profile {
        let made = fs::create_dir_all(&directory).and_then(|()| directory.canonicalize());
        let made = made.map_err(|cause| {
            format!("cannot make the directory {}: {cause}", directory.display())
        })?;
        program.env("RSRDMA_PROFILE", made);
    }
    program.envs(check.variables()?).envs(match (check.is_on, share_heap) {
        (true, _) => route.environment_checking(share_heap),
        (false, true) => route.environment_sharing_heap(),
        (false, false) => route.environment(),
    }?);
    // SAFETY: `exec` does not fork, so anything may run before it.
    let error = unsafe { program.pre_exec(signals::restore_ignored) }.exec();
    crate::complain(format_args!("cannot run {}: {error}", command[0].display()));
    // As a shell does.
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into())
}
