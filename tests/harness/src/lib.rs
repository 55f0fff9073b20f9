//! Starts real `mpirun` jobs on private test hosts, each with a time limit.
//!
//! ```no_run
//! use rsrdma_harness::Job;
//!
//! // tests/programs/accumulate_to_all.c, on 2 hosts x 2 ranks, through libfabric alone.
//! Job::program("accumulate_to_all").on(2, 2).param("btls", "ofi").succeeds();
//! ```
//!
//! Even a job on one host gets a test host, so no job can reach the real network, and none outlives its test.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `RSRDMA_TEST_MPI` | Prefix of the MPI to test on | The one on `PATH` |
//! | `RSRDMA_TEST_OTHER_MPI` | Prefix of the MPI to test the preloaded library on | Debian's MPICH |
//! | `RSRDMA_TEST_STANDARD_ABI` | If set, programs for that one are built for `libmpi_abi` | Unset |
//! | `RSRDMA_TEST_BINARY` | The `rsrdma` command | The one that Cargo built in the test's own profile |
//! | `RSRDMA_TEST_WRAPPER` | Words to put before each rank's program, such as `valgrind -q` | None |
//! | `RSRDMA_TEST_PATIENCE` | Multiplies every time limit | 1 |
//!
//! Jobs inherit the environment, so `OMPI_MCA_*` and `FI_*` variables reach every rank.

#![forbid(unsafe_code)]

mod hosts;
mod job;
mod locations;
mod mpi;
mod programs;
mod route;
mod strict;
mod time_limit;

pub use hosts::{Hosts, Outcome, Session};
pub use job::{Job, Running};
pub use locations::{build_directory, rsrdma_binary, source_root};
pub use mpi::Mpi;
pub use programs::FABRIC_PROGRAMS;
pub use route::Route;
pub use strict::{strict_misuse, strict_providers};
pub use time_limit::{InTime, wait_in_time};
