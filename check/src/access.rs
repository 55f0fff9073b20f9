//! An access to memory, and MPI's rules for which two must not overlap in time.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Stamp, Time};

/// What an accumulate or its kin works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Atomic {
    /// The engine's number for its predefined datatype. `None` is `MPI_BYTE`.
    pub element: Option<u8>,
    /// Two elements that overlap must start a multiple of this apart.
    pub alignment: u8,
    /// False for `MPI_NO_OP`.
    pub writes: bool,
    /// Whether it is short enough for a flag or a counter.
    pub is_word: bool,
}

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    Load,
    Store,
    /// An operation's use of its origin buffer.
    BufferRead,
    /// An operation's use of its result buffer.
    BufferWrite,
    Get,
    Put,
    Atomic(Atomic),
    /// A lock's epoch, on a byte that stands for the lock. `MPI_MODE_NOCHECK` asserts that no other is in its way.
    Lock {
        is_exclusive: bool,
        no_check: bool,
    },
}

impl Kind {
    /// Whether it changes its bytes.
    pub fn writes(self) -> bool {
        match self {
            Self::Load | Self::BufferRead | Self::Get => false,
            Self::Store | Self::BufferWrite | Self::Put => true,
            Self::Atomic(atomic) => atomic.writes,
            Self::Lock { is_exclusive, .. } => is_exclusive,
        }
    }

    /// Whether it is the program's own, and over at once.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Load | Self::Store)
    }

    fn is_buffer(self) -> bool {
        matches!(self, Self::BufferRead | Self::BufferWrite)
    }
}

/// The kind of epoch that an operation is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Epoch {
    /// That of a load or a store.
    None,
    Fence,
    Started,
    Passive,
}

/// An access without its times.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct What {
    /// The rank in the job that makes it.
    pub rank: u32,
    /// That rank's number for the call or the instruction.
    pub site: u32,
    /// What it does.
    pub kind: Kind,
    /// The epoch that it is in.
    pub epoch: Epoch,
    /// The window that its bytes are in, if any.
    pub window: Option<u64>,
    /// Addresses of the rank that owns the memory. So windows on the same memory meet, and so do buffers within them.
    pub bytes: Bytes,
}

/// From when an access is sure to be over.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    /// The call that completes it.
    pub completed: Stamp,
    /// What a rank learns by seeing its effect: a notification, or the value of an atomic word.
    pub observed: Option<Stamp>,
}

impl End {
    /// Whether it is known to be past at that time.
    pub fn is_before(self, time: &Time) -> bool {
        time.knows(self.completed) || self.observed.is_some_and(|stamp| time.knows(stamp))
    }
}

impl From<Stamp> for End {
    fn from(completed: Stamp) -> Self {
        Self { completed, observed: None }
    }
}

/// One access.
#[derive(Clone, Debug)]
pub struct Access {
    /// Which.
    pub what: What,
    /// What its actor knew when it began.
    pub start: Time,
    /// When it is over.
    pub end: End,
}

/// Why two accesses must not be concurrent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// One writes, and they are not both atomic.
    Plain,
    /// Both are atomic, but on different elements.
    MixedElements,
    /// As that, for one origin's bytes beside its typed elements. Libraries keep their order, and ARMCI-MPI counts on it.
    BytesBesideElements,
    /// A load meets an accumulated word in a passive epoch. The unified model allows that to a rank that polls.
    Poll,
    /// Two locks exclude each other, and one asserts that nothing does.
    UncheckedLock,
}

impl What {
    /// Whether the kinds alone leave room for a conflict.
    pub fn may_conflict(&self, other: &Self) -> bool {
        let (own, other) = (self.kind, other.kind);
        (own.writes() || other.writes()) && !(own.is_direct() && other.is_direct())
    }

    /// Why the two must not be concurrent, and the first bytes that are at fault.
    pub fn conflict(&self, other: &Self) -> Option<(Conflict, Range<u64>)> {
        if !self.may_conflict(other) {
            return None;
        }
        let mut meetings = self.bytes.meetings(&other.bytes);
        let is_polled = |what: &Self| {
            matches!(what.kind, Kind::Atomic(Atomic { is_word: true, .. }))
                && what.epoch == Epoch::Passive
        };
        let conflict = match (self.kind, other.kind) {
            (Kind::Atomic(own), Kind::Atomic(theirs)) if own.element == theirs.element => {
                let is_shifted = |[a, b]: &[Range<u64>; 2]| {
                    !a.start.abs_diff(b.start).is_multiple_of(own.alignment.into())
                };
                return Some((Conflict::MixedElements, common(meetings.find(is_shifted)?)));
            }
            (Kind::Atomic(own), Kind::Atomic(theirs)) => {
                match self.rank == other.rank && own.element.and(theirs.element).is_none() {
                    true => Conflict::BytesBesideElements,
                    false => Conflict::MixedElements,
                }
            }
            (Kind::Lock { no_check: false, .. }, Kind::Lock { no_check: false, .. }) => {
                return None;
            }
            (Kind::Lock { .. }, _) => Conflict::UncheckedLock,
            (Kind::Load, _) if is_polled(other) => Conflict::Poll,
            (_, Kind::Load) if is_polled(self) => Conflict::Poll,
            _ => Conflict::Plain,
        };
        Some((conflict, common(meetings.next()?)))
    }
}

fn common([one, other]: [Range<u64>; 2]) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

impl Access {
    /// Whether this began before the other, as far as MPI guarantees.
    pub fn begins_before(&self, other: &Self) -> bool {
        other.start.knows(self.start.own)
    }

    /// What would order this access, whose call has the given name, before a concurrent one.
    pub fn missing_before(&self, call: &str, other: &Self, conflict: Conflict) -> String {
        let (own, theirs) = (&self.what, &other.what);
        let is_local = own.kind.is_buffer() || own.kind == Kind::Get;
        let completion = match own.epoch {
            Epoch::Fence | Epoch::None => "MPI_Win_fence",
            Epoch::Started if is_local => "MPI_Win_complete",
            Epoch::Started => "MPI_Win_complete, and the target's MPI_Win_wait",
            Epoch::Passive if is_local => "MPI_Win_flush_local, MPI_Win_flush or MPI_Win_unlock",
            Epoch::Passive => "MPI_Win_flush or MPI_Win_unlock",
        };
        let has_request = is_local && (call.starts_with("MPI_R") || call.starts_with("RSRDMA_R"));
        let wait = if has_request { "MPI_Wait, " } else { "" };
        let has_epoch = |epoch| own.epoch == epoch || theirs.epoch == epoch;
        let order = if self.begins_before(other) && !own.kind.is_direct() {
            format!(
                "completion of rank {}'s {call} before the other access, by {wait}{completion}",
                own.rank
            )
        } else if own.rank == theirs.rank {
            "synchronisation between the rank's threads, such as a barrier or a mutex".into()
        } else if has_epoch(Epoch::Fence) {
            "an MPI_Win_fence between the two".into()
        } else if has_epoch(Epoch::Started) {
            "an MPI_Win_wait or MPI_Win_post of the target between the two".into()
        } else {
            "exclusive locks around both, or a flush and then a message or a barrier between them"
                .into()
        };
        match conflict {
            Conflict::MixedElements => {
                format!("the same datatype and element boundaries in both, or {order}")
            }
            Conflict::Poll => format!("MPI_Win_sync if the load polls, or else {order}"),
            _ => order,
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn what(rank: u32, kind: Kind, bytes: Range<u64>) -> What {
        What {
            rank,
            site: 0,
            kind,
            epoch: Epoch::Fence,
            window: None,
            bytes: Bytes::run(bytes).unwrap(),
        }
    }

    fn sum(element: Option<u8>, alignment: u8) -> Kind {
        Kind::Atomic(Atomic { element, alignment, writes: true, is_word: true })
    }

    #[test]
    fn accumulates_conflict_only_on_different_elements() {
        let ints = what(0, sum(Some(2), 4), 0..16);
        let against = |rank, kind, bytes| ints.conflict(&what(rank, kind, bytes));
        assert_eq!(against(1, sum(Some(2), 4), 4..20), None);
        assert_eq!(against(1, sum(Some(2), 4), 1..17), Some((Conflict::MixedElements, 1..16)));
        assert_eq!(against(0, sum(Some(11), 4), 0..4), Some((Conflict::MixedElements, 0..4)));
        assert_eq!(against(1, sum(None, 1), 0..4), Some((Conflict::MixedElements, 0..4)));
        assert_eq!(against(0, sum(None, 1), 0..4), Some((Conflict::BytesBesideElements, 0..4)));
        assert_eq!(against(1, Kind::Get, 12..20), Some((Conflict::Plain, 12..16)));
        assert_eq!(against(1, Kind::Put, 16..20), None);
    }

    #[test]
    fn reads_agree_and_the_programs_own_accesses_are_its_own_affair() {
        let conflicts = |one, other| what(0, one, 0..4).conflict(&what(1, other, 0..4)).is_some();
        assert!(!conflicts(Kind::Get, Kind::Load) && !conflicts(Kind::BufferRead, Kind::Get));
        assert!(!conflicts(Kind::Store, Kind::Store));
        assert!(conflicts(Kind::Store, Kind::Get) && conflicts(Kind::BufferWrite, Kind::Load));
    }
}
