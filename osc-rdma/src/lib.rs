//! The window engine of rsrdma, and the traits that it needs.
//!
//! This crate is internal: its interface may change in any release. Programs use the `rsrdma` crate.
//!
//! It knows neither MPI nor any fabric, and leaves system calls to its [`Platform`], so all of it runs
//! in a plain `cargo test`. A process has one [`Engine`], and on it any number of [`Window`]s.
//!
//! Each module uses only those in the rows below it.
//!
//! | Module | Job |
//! |---|---|
//! | `window` | MPI's rules: set-up, epochs, and the check of an operation |
//! | `engine`, `drivers` | what the windows of a process share |
//! | `protocol` | the ways to carry an operation out, and the table that chooses one |
//! | `peers`, `threads` | what a rank knows of the others; what each of its threads keeps for itself |
//! | `completion` | the accounts of what is under way |
//! | `device_rdma` | registering device memory with a NIC |
//! | `worker`, `platform`, `warnings` | endpoints, order, credit and progress |
//! | [`memory`] | regions and their kinds; applying an operation, now or later |
//! | `wire`, `operation` | records, and the operations that they carry |
//! | [`cpu`], `control` | copies and accumulates; what the ranks of a host share of a window |
//! | `locking`, [`range_lock`] | the locks of epochs, and those that make accumulates atomic |
//! | `moves`, `streaming`, `race` | the innermost copies; choosing the faster of two ways by timing them |
//! | `error`, [`btl`], [`layout`], [`reduce`], `sizes`, `prefetch` | errors, the transport's trait, datatypes, reductions, sets of sizes, cache hints |

pub mod btl;
mod completion;
mod control;
pub mod cpu;
mod device_rdma;
mod drivers;
mod engine;
mod error;
pub mod layout;
mod locking;
pub mod memory;
mod moves;
mod operation;
mod peers;
mod platform;
mod prefetch;
mod protocol;
mod race;
pub mod range_lock;
pub mod reduce;
mod sizes;
mod span;
mod statistics;
#[cfg(target_arch = "x86_64")]
mod streaming;
mod sync;
mod threads;
mod warnings;
mod window;
mod wire;
mod worker;

pub use completion::RequestId;
pub use control::{DEFAULT_COUNTERS, MAX_COUNTERS, PUBLISHED_WORDS};
pub use device_rdma::{HeldBuffer, Pinning, try_device_rdma};
pub use engine::Engine;
pub use error::{Error, ErrorClass, Result};
pub use platform::{Collective, Config, Platform, Runtime};
pub use sizes::{RdmaSizes, Sizes};
pub use statistics::{PathStatistics, Statistics};
pub use window::{
    Call, CallOptions, Hints, IndexedCall, Indices, Invocation, LockKind, MappedRank, Memory,
    Preference, Rma, Route, RowObserver, RowOperation, Synchronisation, Target, Window,
};
pub use worker::progress_thread::is_progress_thread;
