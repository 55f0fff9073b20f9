//! Bindings to the system's libfabric, with no link-time dependency on it.
//!
//! Most of libfabric's calls are inline functions over the tables of an open object; they are plain
//! functions here. The few that the library exports are fields of a [`Library`].
//!
//! This crate is internal to rsrdma, and may change in any release.

mod descriptors;
mod imports;
mod kernel_symbols;
mod library;
mod signals;

pub use bindings::*;
pub use descriptors::{keep_descriptors_from_children, on_our_behalf};
pub use imports::SharedObject;
pub use kernel_symbols::hide_kernel_symbols_without_nic;
pub use library::{Library, Version, keep_psm_loaded};
pub use signals::keeping_signal_handlers;

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::restriction)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
