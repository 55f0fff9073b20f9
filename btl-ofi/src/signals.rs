//! The signal mask of threads that are started inside the application's process.

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// The signals that a thread raises by what it executes. The kernel kills a process in which one of them
/// is raised while it is blocked, whatever handler the application has installed.
const SYNCHRONOUS: [Signal; 6] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGSYS,
];

/// Runs `work` with all signals blocked but the synchronous ones.
///
/// A thread that `work` starts inherits that mask. So it never takes a signal that is meant for the
/// application, not even as it starts, and the application's handlers still run for its faults.
pub fn with_asynchronous_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let mut mask = SigSet::all();
    SYNCHRONOUS.into_iter().for_each(|signal| mask.remove(signal));
    let before = mask.thread_swap_mask(SigmaskHow::SIG_SETMASK).expect("the mask is valid");
    let result = work();
    before.thread_set_mask().expect("the mask is valid");
    result
}
