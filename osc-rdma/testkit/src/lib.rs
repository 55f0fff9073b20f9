//! Tests the window engine, and any BTL under it, with ranks as threads and no MPI.
//!
//! - A [`Job`] starts the ranks on a [`Subject`]: a way to give each its transports.
//! - A [`sim::Simulation`] is the subject that takes every liberty the BTL contract allows, and panics at
//!   every one that the engine takes.
//! - [`conformance!`] makes one test of each check that every BTL must pass.
//! - [`program`] makes random programs and holds them against a sequential model.

pub mod conformance;
mod job;
pub mod program;
pub mod sim;
mod words;

pub use job::{Equipment, Group, Job, Rank, Subject};
pub use words::{Flavor, TestWindow, Words};

/// A number from the environment, for tests that can run longer on demand.
pub fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {value:?}")))
}
