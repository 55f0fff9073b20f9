//! Stands before MPI's calls, under both their names, whatever the ABI. All arguments are words.
//!
//! # Safety
//! Each handler of a [`Call`] relies on the program's keeping MPI's rules for that call's arguments.

mod call;
mod collectives;
mod constructors;
mod messages;
mod requests;
mod transfers;
mod windows;

pub use self::call::Call;
pub(crate) use self::call::exports;
