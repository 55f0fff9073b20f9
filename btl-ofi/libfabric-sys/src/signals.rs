//! Keeps libfabric's dependencies away from the application's signal handlers.

use std::{mem, ptr};

/// Runs `work`, then puts back every signal handler that it changed.
///
/// The PSM libraries take over `SIGSEGV`, `SIGINT`, `SIGTERM` and more as soon as they are loaded.
pub fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..libc::SIGRTMIN()).map(|signal| (signal, action(signal))).collect();
    let result = work();
    for (signal, before) in before {
        if action(signal).sa_sigaction != before.sa_sigaction {
            // SAFETY: this is the action that the process had a moment ago.
            unsafe { libc::sigaction(signal, &before, ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: libc::c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid action, and the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}
