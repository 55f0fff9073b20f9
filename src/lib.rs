//! MPI one-sided communication in Rust.
