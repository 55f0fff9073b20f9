//! Closes and opens the pages that the watcher sees accesses to, on x86-64.
//!
//! | Module | Job |
//! |---|---|
//! | `table`, `budget` | which pages are closed, and for how many faults |
//! | `requests`, `dispatch` | keeping other threads, other ranks and the kernel off them |
//! | `raw` | the assembly |

mod budget;
pub mod dispatch;
pub mod raw;
pub mod requests;
mod table;

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

pub use self::{
    budget::{allowance_for_windows, charge_for_choice, effort},
    table::*,
};

pub const PAGE: usize = 4096;

/// Handlers name sites and run the program's own handlers. Only the pages that they touch cost memory.
pub const SIGNAL_STACK: usize = 2 << 20;

fn load_range([start, end]: &[AtomicUsize; 2]) -> Range<usize> {
    start.load(SeqCst)..end.load(SeqCst)
}

pub fn store_range([start, end]: &[AtomicUsize; 2], range: Range<usize>) {
    start.store(range.start, SeqCst);
    end.store(range.end, SeqCst);
}
