//! What a one-sided race is, and how it is reported.
//!
//! An access lasts from its call until MPI guarantees that it is complete. Two accesses race if they conflict, share a
//! byte, and neither is known to be over when the other starts. Vector clocks say what is known.
//!
//! This crate is plain data and rules. `check/layer` shows it a window's calls, and `check/preload` all else.
//!
//! | Modules | Job |
//! |---|---|
//! | `clock`, `actors` | logical time, and the threads of a rank that keep it |
//! | `bytes`, `intervals` | sets of bytes, and finding those that meet |
//! | `access`, `history` | which accesses conflict, and comparing each with the earlier ones |
//! | `finding`, `summary`, `suppressions` | what the user reads, and what they have asked not to |
//!
//! This crate is internal to rsrdma, and may change in any release.

#![forbid(unsafe_code)]

mod access;
mod actors;
mod bytes;
mod clock;
mod finding;
mod history;
mod intervals;
mod summary;
mod suppressions;

pub use self::{
    access::{Access, Atomic, Conflict, End, Epoch, Kind, What},
    actors::{Actors, SLOTS, Slot},
    bytes::Bytes,
    clock::{Clock, Stamp, Time},
    finding::{Category, Finding, Memory, Place, Side},
    history::History,
    intervals::Intervals,
    summary::{Counts, Summary},
    suppressions::Suppressions,
};
