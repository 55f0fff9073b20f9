//! What can go wrong.

use std::fmt;

use crate::{Rank, RegionId, Threading, sys::out_of_line};

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. The window and the epoch stay usable, unless MPI itself has failed.
///
/// ```
/// # use rsrdma::*;
/// # fn demo(window: &mut Window<u8>) {
/// if let Err(error) = window.lock_all(|epoch| epoch.put(&[1, 2, 3], 1, 1000)) {
///     match error.kind() {
///         ErrorKind::OutOfRange { len, .. } => println!("rank 1 has only {len} elements"),
///         _ => println!("{error}"),
///     }
/// }
/// # }
/// ```
// Boxed, so that an operation's result fits a register.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<ErrorKind>);

impl Error {
    /// The cause, with its numbers.
    pub fn kind(&self) -> &ErrorKind {
        &self.0
    }
}

impl From<ErrorKind> for Error {
    #[inline(always)]
    fn from(kind: ErrorKind) -> Self {
        out_of_line(|| Self(Box::new(kind)))
    }
}

/// The message, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The cause of an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// MPI can be started only once.
    #[error("MPI is already initialised")]
    AlreadyInitialized,
    /// Open MPI cannot be given the engine.
    #[error("cannot set up the engine: {0}")]
    Engine(String),
    /// MPI's thread level, which this holds, does not allow the call.
    #[error("only the thread that initialised MPI may use windows at thread level {0:?}")]
    Threading(Threading),
    /// MPI has no windows over intercommunicators.
    #[error("a window needs an intracommunicator")]
    Intercommunicator,
    /// A shared window's ranks do not all share memory.
    #[error("a shared window needs all its ranks on one host")]
    SeveralHosts,
    /// Ranks asked for different element types, flavors or hints. All of them get this error.
    #[error("rank 0 asks for {expected}, but rank {rank} for {found}")]
    Disagreement {
        /// The first rank that differs from rank 0.
        rank: Rank,
        /// What rank 0 asked for.
        expected: String,
        /// What `rank` asked for.
        found: String,
    },
    /// A hint has a value that it cannot take.
    #[error("invalid hint: {0}")]
    Hint(String),
    /// A part of the window would not fit an address space. All ranks get this error.
    #[error("rank {rank} asks for {len} elements of {size} bytes, which no address space holds")]
    TooLarge {
        /// The first rank that asked for too much.
        rank: Rank,
        /// The number of elements that it asked for.
        len: usize,
        /// The size of one in bytes.
        size: usize,
    },
    /// MPI could not make the window at this other rank, whose own error says why.
    #[error("rank {0} could not make its part of the window")]
    PeerFailed(Rank),
    /// The window has no such rank.
    #[error("there is no rank {rank} in a window of {size} ranks")]
    NoSuchRank {
        /// The rank that was named.
        rank: Rank,
        /// The number of ranks.
        size: Rank,
    },
    /// A `usize` that was given as a target is no [`Rank`].
    #[error("there is no rank {0} in any window")]
    RankTooLarge(usize),
    /// This rank is not among those that the epoch was opened to.
    #[error("rank {0} is not a target of this epoch")]
    NotInEpoch(Rank),
    /// An access reaches past the end of the target's part or region.
    #[error("{span} elements from index {index} do not fit the {len} at rank {rank}")]
    OutOfRange {
        /// The target.
        rank: Rank,
        /// Where the access starts.
        index: usize,
        /// How many elements it spans, gaps included.
        span: usize,
        /// How many elements the target has.
        len: usize,
    },
    /// Two sides of a transfer hold different numbers of elements.
    #[error("a buffer of {buffer} elements does not match the {selected} selected at the target")]
    LengthMismatch {
        /// The number of elements in the local buffer.
        buffer: usize,
        /// The number selected at the target.
        selected: usize,
    },
    /// A layout reaches past the end of the local buffer that it was laid over.
    #[error("a layout that spans {span} elements does not fit a buffer of {len}")]
    BufferTooShort {
        /// How many elements the layout spans, gaps included.
        span: usize,
        /// How many the buffer has.
        len: usize,
    },
    /// A layout overlaps itself, leaves its array or is too large.
    #[error("invalid layout: {0}")]
    Layout(String),
    /// The window was made with [`no_locks`](crate::WindowBuilder::no_locks).
    #[error("the window was made with no_locks")]
    NoLocks,
    /// The window was made with fewer [`counters`](crate::WindowBuilder::counters).
    #[error("there is no counter {counter} in a window made with counters({counters})")]
    NoSuchCounter {
        /// The counter that was named.
        counter: usize,
        /// The number of counters.
        counters: usize,
    },
    /// The CUDA driver failed, or a GPU's memory cannot be used in this way.
    #[error("GPU memory: {0}")]
    Gpu(String),
    /// Only a shared window maps another rank's part.
    #[error("rank {0}'s part is not in this process's memory")]
    NotMapped(Rank),
    /// The region was detached, was never attached, or belongs to another window or rank.
    #[error("{0:?} is not attached here")]
    NoSuchRegion(RegionId),
    /// A region cannot be detached while it is open.
    #[error("{id:?} is still open {opens} times")]
    RegionInUse {
        /// The region.
        id: RegionId,
        /// The number of opens that no close has matched.
        opens: u64,
    },
    /// This rank has as many regions as [`max_regions`](crate::WindowBuilder::max_regions) allows.
    #[error("max_regions allows only {0} attached regions")]
    TooManyRegions(u32),
    /// The MPI library refused a call.
    #[error("{call} failed: {message}")]
    Mpi {
        /// What was called.
        call: &'static str,
        /// MPI's error code.
        code: i32,
        /// MPI's text for the code.
        message: String,
    },
}

/// An [`Error`], with the memory that the refused call was to take over. `?` turns it into the error.
///
/// ```
/// # use rsrdma::{*, flavor::Dynamic};
/// # fn demo(window: &Window<u8, Dynamic>) {
/// if let Err(Rejected { error, memory }) = window.attach(vec![7; 100]) {
///     println!("{error}; still holding {} bytes", memory.len());
/// }
/// # }
/// ```
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Rejected<T> {
    /// Why the call was refused.
    pub error: Error,
    /// The memory, unchanged.
    pub memory: Vec<T>,
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}
