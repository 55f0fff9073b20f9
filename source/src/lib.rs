//! Finds the user's own file and line, in C, C++, Fortran and Python.
//!
//! That takes three steps, each slower than the one before:
//!
//! | Type | Is | Holds |
//! |---|---|---|
//! | [`Site`], [`Stack`] | an address, or a line of Python | in this process |
//! | [`Location`] | a file, and an offset or a line | in any process |
//! | [`Name`] | a function, a source file and a line, by a [`Namer`] | for people |
//!
//! This crate is internal to rsrdma, and may change in any release. It calls no MPI.

#![deny(unsafe_code)]

mod demangle;
mod location;
mod name;
mod objects;
mod python;
mod site;
mod unwind;

pub use self::{
    location::{Binary, Location, PythonLine},
    name::{Name, Namer},
    site::{Site, Stack},
    unwind::find_exported_caller,
};
