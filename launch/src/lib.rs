//! Carries the two libraries that hold the engine, and has a process load the one that suits its MPI.
//!
//! This crate is internal to rsrdma, and may change in any release.

#![forbid(unsafe_code)]

mod cache;
mod carried;
pub mod component;
mod environment;
mod error;
pub mod parameter_file;
mod route;

pub use self::{
    cache::unpack,
    carried::{COMPONENT, Carried, MPOOL_FILE, PRELOADED, SHARE_HEAP},
    environment::Variables,
    error::Error,
    route::Route,
};
