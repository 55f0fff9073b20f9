//! The libfabric transport: providers, registration, RDMA and messages.
//!
//! [`OfiDriver`] loads libfabric on first need, ranks its providers (`select`, `interface`) and opens a
//! `transport`. That turns `messages` and `transfers` into operations on memory from the `registry`,
//! which a `queue` feeds to the rails. Only `fabric` calls the library, and only `quirks` knows
//! providers by name.
//!
//! This crate is internal to rsrdma, and may change in any release.

#![deny(unsafe_code)]

mod address;
mod aliasing;
#[allow(unsafe_code)]
mod bulk;
mod cache;
mod config;
mod device_buffers;
mod driver;
#[allow(unsafe_code)]
mod fabric;
mod interface;
mod keys;
#[allow(unsafe_code)]
mod messages;
mod pci;
#[allow(unsafe_code)]
mod pool;
#[allow(unsafe_code)]
mod queue;
mod quirks;
#[allow(unsafe_code)]
mod registry;
mod releases;
mod select;
mod signals;
#[allow(unsafe_code)]
mod transfers;
#[allow(unsafe_code)]
mod transport;
mod wait;

pub use config::{Config, GpuDirect, MemoryHooks, MrMode};
pub use driver::{OfiDriver, Survey, open_each_interface, survey};
pub use libfabric_sys::keep_psm_loaded;
pub use signals::with_asynchronous_signals_blocked;
