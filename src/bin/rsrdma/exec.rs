//! `rsrdma exec`: runs a program on the component.

use std::{
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use nix::sys::signal::{SigHandler, Signal, signal};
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

/// Whether our parent had us ignore `SIGPIPE`. Rust forgets: it ignores the signal before `main`, and
/// gives the next program the default.
static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        // SAFETY: ignoring a signal installs no code.
        let before = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
        IGNORED_SIGPIPE.store(matches!(before, Ok(SigHandler::SigIgn)), Relaxed);
    }
    note_sigpipe
};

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
    if IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: ignoring a signal installs no code.
        unsafe { program.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
    let error = program.args(&command[1..]).envs(component::environment()?).exec();
    eprintln!("rsrdma: cannot run {}: {error}", command[0].display());
    // As a shell does.
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into())
}
