//! Finds a process's MPI library at run time, and knows its handles and constants.
//!
//! The three ABIs share their functions' names, and all arguments are integers or pointers. So one binary
//! serves them all: a handle is a word, and an [`Abi`] is a table. Building needs no MPI.
//!
//! This crate is internal to rsrdma, and may change in any release.

mod abi;
mod calls;
mod handles;
pub mod launcher;
mod library;
pub mod loader;
mod mpich;
mod open_mpi;
mod series;
mod standard;
mod symbols;

pub use self::{
    abi::{Abi, Constants, SUCCESS},
    calls::{Calls, CopyAttr, DeleteAttr, LargeCountCalls, do_not_copy},
    handles::{Aint, Comm, Count, Datatype, Errhandler, Group, Info, Op, Request, Status, Win},
    library::{Handles, Library, Unsupported, is_part_of_mpi},
    mpich::MPICH,
    open_mpi::OPEN_MPI,
    series::Series,
    standard::STANDARD,
    symbols::{MissingSymbol, Symbols},
};
