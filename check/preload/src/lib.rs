//! The library that `rsrdma exec --check` preloads: `librsrdma.check.so`.
//!
//! It stands before all that orders a program, and the engine's layer shows it the windows. Each access is judged by
//! the rank that owns its memory, to which it is sent once it is complete.
//!
//! | Modules | Job |
//! |---|---|
//! | `layer`, `mpi`, `threads`, `frees` | the calls that it sees: of windows, the rest of MPI, pthreads and OpenMP, and `free` |
//! | `job` | its start and its end |
//! | `peers` | clocks and accesses on their way to other ranks |
//! | `rank` | what this rank knows. It calls no MPI, so a fault handler may use it |
//! | `watch` | the program's loads and stores |
//! | `sites`, `frames`, `thread`, `next`, `heap` | places in the program, its threads, the functions behind ours, and our memory |
//!
//! Locks are taken in this order: the mailbox's, the rank's, the sites', the pages'.

mod frames;
mod frees;
mod heap;
mod job;
mod layer;
mod mpi;
mod next;
mod peers;
mod rank;
mod sites;
mod thread;
mod threads;
#[cfg_attr(not(target_arch = "x86_64"), path = "watch/absent.rs")]
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints with one write, so that the lines of several ranks do not mix.
fn say(text: impl std::fmt::Display) {
    // A closed stderr is no reason to fail.
    _ = std::io::Write::write_all(&mut std::io::stderr(), text.to_string().as_bytes());
}
