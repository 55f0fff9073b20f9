//! `rsrdma exec`: runs a program on the component.

use std::{
    ffi::OsString,
    io, mem,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
    ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rsrdma::component;

use crate::{Outcome, launcher::Launcher};

const EXAMPLES: &str = "\
Examples:
  mpirun -n 4 rsrdma exec ./app input.dat
  mpirun -n 4 rsrdma exec --share-heap python3 solver.py
  mpirun -n 4 --mca osc_rsrdma_report 1 rsrdma exec ./app

Put `rsrdma exec` after mpirun and its options, so that each rank runs it. A window that rsrdma
cannot serve is an error, unless `--mca osc rsrdma,OTHER` names a component to fall back to.";

/// Runs an Open MPI program with rsrdma as its one-sided component
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Record where the one-sided time goes, for `rsrdma report`. All ranks should see this directory
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    /// Serve the program's large allocations from memory that its host's ranks can map, so that windows
    /// on them are as fast as allocated ones. Each fork then copies those blocks
    #[arg(long)]
    share_heap: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// One bit for each signal that our parent had us ignore. The program should inherit that, but Rust
/// changes `SIGPIPE`, and MPI's libraries install handlers as they load.
static IGNORED_SIGNALS: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".preinit_array")]
static BEFORE_ANY_LIBRARY: extern "C" fn() = note_ignored_signals;

extern "C" fn note_ignored_signals() {
    for signal in 1..32 {
        // SAFETY: zeros are a valid action, and without a new one the call only reads the current one.
        let is_ignored = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        };
        IGNORED_SIGNALS.fetch_or(u32::from(is_ignored) << signal, Relaxed);
    }
}

fn restore_ignored_signals() -> io::Result<()> {
    for signal in (1..32).filter(|signal| IGNORED_SIGNALS.load(Relaxed) >> signal & 1 == 1) {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Ok(())
}

/// Becomes the program, so that its signals and its exit status are its own.
pub fn run(Arguments { profile, share_heap, command }: Arguments) -> Outcome {
    let is_component = Launcher::of_this_process() != Some(Launcher::Hydra);
    let mut program = Command::new(&command[0]);
    if let Some(directory) = profile {
        let made = std::fs::create_dir_all(&directory).and_then(|()| directory.canonicalize());
        let made = made.map_err(|cause| {
            format!("cannot make the directory {}: {cause}", directory.display())
        })?;
        program.env("OMPI_MCA_osc_rsrdma_profile", made);
    }
    if share_heap || !is_component {
        program.env("LD_PRELOAD", component::preload(is_component, share_heap)?);
    }
    // SAFETY: `exec` does not fork, so anything may run before it.
    unsafe { program.pre_exec(restore_ignored_signals) };
    let error = program.args(&command[1..]).envs(component::environment()?).exec();
    crate::complain(format_args!("cannot run {}: {error}", command[0].display()));
    // As a shell does.
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into())
}
