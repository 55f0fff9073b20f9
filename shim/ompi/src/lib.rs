//! The face for Open MPI 4.1, 5.0 and 6.0: the osc and mpool components that it loads.
//!
//! Everything is declared by hand and resolved at run time, so one binary serves every series and building it needs
//! no MPI. `osc` is the way in, and `module` has a window's table of calls.
//!
//! This crate is internal to rsrdma, and may change in any release.

pub mod abi;
mod counters;
mod face;
mod info;
mod internals;
mod library;
mod memory_hooks;
mod module;
mod mpool;
mod objects;
mod osc;
mod page_watch;
mod parameters;
mod selection;
mod subscriptions;
mod traffic;
mod variables;
mod wrappers;
