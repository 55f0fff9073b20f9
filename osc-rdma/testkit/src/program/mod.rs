//! Seeded random programs, and the sequential model that says what they must compute.
//!
//! A program is a series of epochs on one window. In each, every rank's memory is cut into zones, and
//! each zone is only read, or updated by all with one commutative operation, or used in any way by a
//! single origin. So the outcome does not depend on timing, and the model can run as the program is made.
//! An epoch of indexed calls takes all ranks' memory as one table, and deals out its rows in the same three ways.

mod datatype;
mod generate;
mod model;
mod run;

use std::ops::Range;

use datatype::Datatype;
use osc_rdma::{LockKind, reduce::Op};

use crate::{Flavor, setting};

/// The seeds to try: `quick` of them, or `RSRDMA_TEST_PROGRAMS`, from `RSRDMA_TEST_SEED` on.
pub fn seeds(quick: u64) -> Range<u64> {
    let first = setting("RSRDMA_TEST_SEED").unwrap_or(0);
    first..first + setting("RSRDMA_TEST_PROGRAMS").unwrap_or(quick)
}

/// What every rank does, and what it must see.
pub struct Program {
    seed: u64,
    flavor: Flavor,
    single_intrinsic: bool,
    /// For each rank, its displacement unit and what its window starts with.
    windows: Vec<(usize, Vec<u8>)>,
    epochs: Vec<Epoch>,
}

struct Epoch {
    style: Style,
    /// By origin.
    steps: Vec<Vec<Step>>,
    /// By target: its memory afterwards.
    outcome: Vec<Vec<u8>>,
}

#[derive(Clone, Debug)]
enum Style {
    /// If it is `continued`, its closing fence opens the next epoch, and nobody may look in between.
    Fence { continued: bool },
    /// By origin, the targets in its group.
    PostStart(Vec<Vec<usize>>),
    /// The steps take the locks.
    Passive,
}

/// A target of `None` means all.
enum Step {
    Access(Box<Access>),
    /// One call for all these rows, which have the same verb and datatype.
    Indexed(Vec<Access>),
    Lock(Option<(usize, LockKind)>),
    Unlock(Option<usize>),
    Flush(Option<usize>),
    FlushLocal(Option<usize>),
    /// Waits for the access before as for a request.
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Put,
    Get,
    Accumulate(Op),
    GetAccumulate(Op),
    CompareSwap,
}

struct Access {
    verb: Verb,
    rank: usize,
    /// The byte of the window that the target datatype is relative to.
    offset: usize,
    target: Datatype,
    origin: Local,
    /// The value to compare with.
    compare: Vec<u8>,
    result: Local,
    /// The result's memory afterwards.
    expected: Vec<u8>,
}

/// A buffer of the origin's.
struct Local {
    datatype: Datatype,
    memory: Vec<u8>,
}
