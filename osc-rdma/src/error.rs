//! What can go wrong, named by its cause.

use std::{fmt, time::Duration};

use crate::{
    btl::BtlError,
    layout::LayoutError,
    reduce::{Element, Op},
};

/// The MPI error class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ErrorClass {
    Arg,
    Count,
    Disp,
    NoMem,
    Op,
    Rank,
    RmaAttach,
    RmaFlavor,
    RmaRange,
    RmaShared,
    RmaSync,
    Type,
    Win,
    Other,
}

/// Why a call failed. A refused operation has written nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("there is no rank {rank} among the window's {ranks}")]
    NoSuchRank { rank: isize, ranks: usize },
    #[error("target {target}: displacement {displacement} is negative")]
    NegativeDisplacement { target: usize, displacement: isize },
    #[error(
        "target {target}: displacement {displacement} in units of {unit} reaches bytes {start}..{end}, \
         but its window has {size}"
    )]
    OutOfRange { target: usize, displacement: isize, unit: u32, start: i128, end: i128, size: u64 },
    #[error(
        "target {target}: not all that is accessed in {start:#x}..{end:#x} is part of its window"
    )]
    NotExposed { target: usize, start: u64, end: u64 },
    #[error("index {index}, at position {position}, is not among the window's {rows} rows")]
    NoSuchRow { position: usize, index: i64, rows: u64 },
    #[error("the row at position {position}: {cause}")]
    AtPosition { position: usize, cause: Box<Error> },
    #[error("a row's data is at bytes {low}..{high}, which is not within its extent of {extent}")]
    RowBeyondExtent { low: isize, high: isize, extent: isize },
    #[error("{op} is not defined on {}", elements(element))]
    UndefinedRowOp { op: Op, element: Option<Element> },
    #[error("a dynamic window takes no indexed calls, since only its targets know its bounds")]
    IndexedDynamic,
    #[error("target {target} could not make sense of a request")]
    Malformed { target: usize },
    #[error("{count} instances of the datatype do not fit the address space")]
    CountOverflow { count: usize },
    #[error("target {target}: {from} bytes of data do not match a buffer of {to}")]
    SizeMismatch { target: usize, from: usize, to: usize },
    #[error(
        "target {target}: {op} is not defined from {} to {}",
        elements(origin),
        elements(element)
    )]
    UndefinedOp { target: usize, op: Op, origin: Option<Element>, element: Option<Element> },
    #[error(
        "target {target}: compare-and-swap takes one integer, logical or byte, not {}",
        elements(element)
    )]
    NotComparable { target: usize, element: Option<Element> },
    #[error("the target datatype cannot be sent: {0}")]
    Undescribable(#[from] LayoutError),
    #[error(
        "target {target}: the window promised acc_single_intrinsic, but this accumulate of {elements} \
         elements would take {pieces} fabric atomics"
    )]
    NotIntrinsic { target: usize, elements: usize, pieces: usize },
    #[error("there is no notification counter {counter}; that rank has {number}")]
    NoSuchCounter { counter: usize, number: usize },
    #[error("a rank can have {} counters, not {number}", crate::control::MAX_COUNTERS)]
    TooManyCounters { number: usize },
    #[error("target {target} is in no access epoch of this rank")]
    NoEpoch { target: usize },
    #[error("target {target} is not locked by this rank")]
    NotLocked { target: usize },
    #[error("target {target} is already locked by this rank")]
    AlreadyLocked { target: usize },
    #[error("{call} is not allowed while {state}")]
    WrongEpoch { call: &'static str, state: EpochState },
    #[error("{0}; RSRDMA_LENIENT=1 would let this pass")]
    Tolerable(Box<Error>),
    #[error("only a dynamic window can attach and detach memory")]
    NotDynamic,
    #[error("cannot attach {len} bytes at {start:#x}: {reason}")]
    CannotAttach { start: usize, len: usize, reason: AttachRefusal },
    #[error("no attached region starts at {start:#x}")]
    NotAttached { start: usize },
    #[error("cannot create the window: {cause}")]
    Setup { class: ErrorClass, cause: String },
    #[error("{btl}: {cause}")]
    Transport { btl: &'static str, cause: BtlError },
    #[error("gave up after waiting {} s for {what}{details}", waited.as_secs())]
    Stalled { what: Awaited, waited: Duration, details: Box<str> },
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("target {target}: its device failed to apply an operation, or has been reset")]
    TargetDevice { target: usize },
    #[error("rsrdma has a bug and panicked earlier, so it can no longer communicate")]
    Panicked,
    #[error("the window was freed first")]
    WindowFreed,
    #[error("the engine has been shut down")]
    ShutDown,
}

fn elements(element: &Option<Element>) -> String {
    let Some(element) = element else { return "mixed or non-numeric elements".into() };
    format!("{}-byte {}", element.size(), element.family())
}

/// A device's failure, in its driver's words.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

impl DeviceError {
    /// For what a device had before it was reset.
    pub fn reset() -> Self {
        Self("the GPU has been reset or its context destroyed, and the window's GPU memory went with it".into())
    }
}

/// The state of a window that rules a call out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum EpochState {
    #[error("no access epoch is open")]
    NoAccess,
    #[error("an epoch of Win_start is open")]
    Started,
    #[error("an epoch of Win_lock is open")]
    Locked,
    #[error("an epoch of Win_lock_all is open")]
    LockedAll,
    #[error("operations await the next Win_fence")]
    InFence,
    #[error("an epoch of Win_post is open")]
    Posted,
    #[error("no epoch of Win_post is open")]
    NotPosted,
    #[error("the window has no_locks set")]
    NoLocks,
}

/// Why memory cannot be attached to a dynamic window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum AttachRefusal {
    #[error("they do not fit the address space")]
    Wraps,
    #[error("they overlap an attached region")]
    Overlaps,
    #[error("the window has as many regions as max_attach allows")]
    TooMany,
}

/// What a wait is for, with the rank that has to act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Awaited {
    Credit(usize),
    Completion(usize),
    Lock(usize),
    LockAll,
    Barrier(usize),
    Post(usize),
    Complete,
    Notification { counter: usize },
    Streams,
    Device,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Credit(rank) => write!(f, "rank {rank} to accept more operations"),
            Self::Completion(rank) => write!(f, "rank {rank} to complete operations"),
            Self::Lock(rank) => write!(f, "the lock on rank {rank}"),
            Self::LockAll => write!(f, "the locks on all ranks"),
            Self::Barrier(rank) => {
                write!(f, "rank {rank}, or a rank that it waits for, to call Win_fence or Win_free")
            }
            Self::Post(rank) => write!(f, "rank {rank} to call Win_post"),
            Self::Complete => write!(f, "the origins of an exposure epoch to call Win_complete"),
            Self::Notification { counter } => write!(f, "notifications on counter {counter}"),
            Self::Streams => write!(f, "the operations and waits that are queued on streams"),
            Self::Device => {
                write!(f, "this rank's GPU, which other kernels keep from applying operations")
            }
        }
    }
}

impl Error {
    /// The class that MPI has for it.
    pub fn class(&self) -> ErrorClass {
        match self {
            Self::NoSuchRank { .. } => ErrorClass::Rank,
            Self::NegativeDisplacement { .. } => ErrorClass::Disp,
            Self::OutOfRange { .. }
            | Self::NoSuchRow { .. }
            | Self::NotExposed { .. }
            | Self::NotAttached { .. } => ErrorClass::RmaRange,
            Self::CountOverflow { .. } => ErrorClass::Count,
            Self::SizeMismatch { .. }
            | Self::RowBeyondExtent { .. }
            | Self::NotComparable { .. }
            | Self::Undescribable(_) => ErrorClass::Type,
            Self::UndefinedOp { .. } | Self::UndefinedRowOp { .. } => ErrorClass::Op,
            Self::NotIntrinsic { .. }
            | Self::NoSuchCounter { .. }
            | Self::TooManyCounters { .. } => ErrorClass::Arg,
            Self::NoEpoch { .. }
            | Self::NotLocked { .. }
            | Self::AlreadyLocked { .. }
            | Self::WrongEpoch { .. } => ErrorClass::RmaSync,
            Self::NotDynamic | Self::IndexedDynamic => ErrorClass::RmaFlavor,
            Self::CannotAttach { .. } => ErrorClass::RmaAttach,
            Self::WindowFreed => ErrorClass::Win,
            Self::Setup { class, .. } => *class,
            Self::Tolerable(error) | Self::AtPosition { cause: error, .. } => error.class(),
            Self::Malformed { .. }
            | Self::Transport { .. }
            | Self::Stalled { .. }
            | Self::Device(_)
            | Self::TargetDevice { .. }
            | Self::Panicked
            | Self::ShutDown => ErrorClass::Other,
        }
    }
}

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn operations_and_elements_are_named_in_a_users_words() {
        let error = Error::UndefinedOp {
            target: 1,
            op: Op::BitOr,
            origin: Some(Element::F64),
            element: None,
        };
        assert_eq!(
            error.to_string(),
            "target 1: MPI_BOR is not defined from 8-byte reals to mixed or non-numeric elements"
        );
    }
}
