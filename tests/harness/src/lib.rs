//! Starts MPI jobs on private test hosts.
