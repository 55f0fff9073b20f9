//! The shared-memory transport of rsrdma, for the processes of one Linux host.
//!
//! - A [`Heap`] hands out memory that peers can map. Windows on it need no transport at all.
//! - Each open BTL has one message ring in its heap, which all its peers write to.
//! - The largest transfers to private memory use cross-memory attach (CMA) where the system allows it.
//!
//! This crate is internal to rsrdma: its interface may change in any release.

mod cma;
mod doorbell;
mod heap;
mod host;
mod ring;
mod silence;
mod sync;
mod transport;

pub use cma::probe_cma;
pub use heap::{
    Heap, HeapConfig, Purpose, Sharing, Spawn, stands_in_for_malloc, unshare_pages,
    zero_dropped_pages,
};
pub use host::host_id;
pub use transport::{Config, SmDriver};

use std::{fmt::Display, io};

use osc_rdma::btl::BtlError;

/// The error for a system call that failed while trying to do `what`.
fn cannot(what: impl Display, cause: impl Into<io::Error>) -> BtlError {
    BtlError::Failed(format!("cannot {what}: {}", cause.into()))
}
