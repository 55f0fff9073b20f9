//! What travels beside the program's calls.

use std::ffi::c_int;

use rsrdma_check::{Clock, Side, Stamp};
use serde::{Deserialize, Serialize};

/// Notes from one rank on one channel keep their order. The first field is the communicator's or the window's id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Channel {
    /// With its tag.
    Message(u64, c_int),
    /// With its number.
    Collective(u64, u64),
    Post(u64),
    Complete(u64),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Note {
    pub clock: Clock,
    /// The sender's function, in a blocking collective.
    pub call: String,
    /// Its assertions.
    pub modes: c_int,
    /// Of a fence, the ranks that have asserted `MPI_MODE_NOPUT`.
    pub no_put: Vec<u32>,
    /// Of a post, its own moment and the end of its epoch.
    pub stamps: Option<[Stamp; 2]>,
}

/// Goes from each waiting rank to the one that it waits for. If it comes back, they are deadlocked.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    /// Each with the rank that it waits for, and the number of notes that it has had from that.
    pub waiting: Vec<(Side, u32, u64)>,
}
