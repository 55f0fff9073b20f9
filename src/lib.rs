//! MPI one-sided communication in Rust.

#[cfg(feature = "engine")]
pub mod component;
