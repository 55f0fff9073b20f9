//! The library that `rsrdma exec --check` preloads: `librsrdma.check.so`.
//!
//! It stands before all that orders a program, and the engine's layer shows it the windows. Each access is judged by
//! the rank that owns its memory, to which it is sent once it is complete.
//!
//! | Modules, each using only those below it | Job |
//! |---|---|
//! | `job` | its start and its end |
//! | `calls`, `layer`, `threads`, `frees` | the calls that it sees: MPI's, those of windows, pthreads and OpenMP, and `free` |
//! | `context`, `communicators`, `entry` | the call that a thread is in, the program's communicators, and new threads |
//! | `peers`, `ending` | clocks and accesses on their way to other ranks; findings when the job ends early |
//! | `watch` | the program's loads and stores |
//! | `rank` | what this rank knows. It calls no MPI, so a fault handler may use it |
//! | `mpi`, `next` | the functions behind ours |
//! | `boundary`, `pages` | the pages that are closed while the program's code runs |
//! | `cell`, `sites`, `frames`, `thread`, `heap` | clocks kept for others, places in the program, its threads, and our memory |
//!
//! Locks are taken in this order: the mailbox's, the rank's, the sites', the pages'.

mod boundary;
mod calls;
mod cell;
mod communicators;
mod context;
mod ending;
mod entry;
mod frames;
mod frees;
mod heap;
mod job;
mod layer;
mod mpi;
mod next;
#[cfg_attr(not(target_arch = "x86_64"), path = "pages/absent.rs")]
mod pages;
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
