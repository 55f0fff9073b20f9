//! The osc and mpool components that Open MPI loads.
//!
//! This crate only translates: MPI's handles into the engine's values, and the engine's errors into
//! MPI's. It makes no decision about protocols. `osc` is the way in, and `window` has the calls.
//!
//! This crate is internal to rsrdma, and may change in any release.

pub mod datatype;
mod exposed;
mod fault;
mod gpu;
mod heaps;
mod loader;
mod log;
mod memory_hooks;
mod mpool;
pub mod ompi;
mod osc;
mod page_watch;
mod parameters;
mod process;
mod profile;
mod program_heap;
mod progress_thread;
mod report;
mod request;
mod stack;
mod survey;
mod ucx;
mod window;
