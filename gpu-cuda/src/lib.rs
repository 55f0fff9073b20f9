//! CUDA's device memory, as the engine's [`Device`](osc_rdma::memory::Device).
//!
//! This crate is internal: its interface may change in any release. It needs no toolkit to build, and
//! only the driver to run. Each file imports only those below it.
//!
//! | File | Job |
//! |---|---|
//! | [`proxy`] | Carries out the operations that kernels and streams start |
//! | `cuda` | Answers the engine |
//! | `lookup` | Tells host memory from a GPU's |
//! | `blocking_copies` | Makes the application's blocking copies wait for their data |
//! | `ipc`, `nvml` | Maps the memory of other processes |
//! | `pages` | Describes device memory for a NIC |
//! | `memory` | Allocates, reads and writes our own device memory |
//! | `stream`, `batch` | Gathers a window's operations into batches, and sees them end |
//! | `launcher`, `second_context`, `copy_engine` | Gets batches applied while kernels wait for them |
//! | `gpus`, `gpu` | Which GPU has an address; our streams on each |
//! | `mailbox`, `piece`, `lists` | A batch, an operation and its offsets, as the kernels take them |
//! | `kernels`, `kernel/` | Our kernels |
//! | `pinned`, `context`, `driver` | Pinned memory; a context that may be reset; the driver's functions |

mod batch;
mod blocking_copies;
mod context;
mod copy_engine;
mod cuda;
mod driver;
mod gpu;
mod gpus;
mod helper;
mod ipc;
mod kernels;
mod launcher;
mod lists;
mod lookup;
mod mailbox;
mod memory;
mod nvml;
mod options;
mod pages;
mod piece;
mod pinned;
pub mod proxy;
mod second_context;
mod spans;
mod stream;
mod sync;

pub use cuda::Cuda;
pub use options::{Options, Process};

/// The name by which the loader finds the driver.
pub const DRIVER: &str = "libcuda.so.1";
