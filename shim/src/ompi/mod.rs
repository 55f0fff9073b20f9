//! Open MPI 4.1, 5.0 and 6.0 as a component sees them.
//!
//! Everything is declared by hand and resolved at run time, so one binary serves every series and
//! building it needs no MPI.

#[macro_use]
mod declare;

pub mod abi;
mod internals;
mod library;
mod memory_hooks;
pub mod mpi;
mod objects;
mod runtime;
mod selection;
mod traffic;
mod variables;
mod wrappers;

pub use library::{Library, Series, Unsupported, library, load};
pub use selection::CreateArguments;
pub use variables::Reader;
