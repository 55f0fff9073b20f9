//! Tests the window engine, and any BTL under it, with ranks as threads and no MPI.
//!
//! - A [`Job`] starts the ranks on a [`Subject`]: a way to give each its transports. With
//!   [`Job::run_seeded`], a seed fixes the order in which their threads run, and the time.
//! - A [`sim::Simulation`] is the subject that takes every liberty the BTL contract allows, and panics at
//!   every one that the engine takes.
//! - [`conformance!`] makes one test of each check that every BTL must pass.
//! - [`program`] makes random programs and holds them against a sequential model.
//! - [`fuzz`] damages what the decoders read.
//!
//! This crate is internal to rsrdma: its interface may change in any release.

mod again;
mod calls;
pub mod conformance;
pub mod fuzz;
mod job;
pub mod program;
pub mod sim;
mod time_limit;
mod turns;
mod words;

use std::cell::Cell;

pub use again::this_test_alone;
pub use calls::{Calls, Requests};
pub use job::{Equipment, Group, Job, Rank, Subject};
pub use time_limit::{Watchdog, time_limit};
pub use words::{Flavor, TestWindow, Words};

/// A number from the environment, for tests that can run longer on demand.
pub fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {value:?}")))
}

thread_local!(static IN_SCAFFOLDING: Cell<bool> = const { Cell::new(false) });

/// Marks the work of a simulated BTL or an all-gather, whose allocations are not the engine's.
pub struct Scaffolding {
    was_entered: bool,
}

impl Scaffolding {
    fn enter() -> Self {
        Self { was_entered: IN_SCAFFOLDING.replace(true) }
    }

    /// Whether this thread is at such work.
    pub fn is_entered() -> bool {
        IN_SCAFFOLDING.get()
    }
}

impl Drop for Scaffolding {
    fn drop(&mut self) {
        IN_SCAFFOLDING.set(self.was_entered);
    }
}
