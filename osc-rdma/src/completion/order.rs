//! Keeps operations on the same bytes in the order of their calls, when some are messages and others RDMA.
//!
//! MPI asks for that only of accumulates, but stock Open MPI gives it to all. Messages keep their order among
//! themselves. What is under way is remembered as one range for reads and one for writes, so an operation
//! may wait for another that it does not overlap.

use std::ops::Range;

use crate::operation::Outgoing;

/// The bytes of a target's window that the operations under way as messages, or by RDMA, may touch.
#[derive(Default)]
pub(crate) struct Touched {
    read: Range<u64>,
    written: Range<u64>,
}

/// The bytes that one operation may touch.
pub(crate) struct Access {
    bytes: Range<u64>,
    writes: bool,
}

impl Access {
    #[inline(always)]
    pub(crate) fn of(outgoing: &Outgoing<'_>) -> Self {
        let bytes = outgoing.target.bounds(outgoing.operation.len);
        Self { bytes, writes: outgoing.operation.action.writes() }
    }

    #[inline]
    fn overlaps(&self, other: &Range<u64>) -> bool {
        self.bytes.start < other.end && other.start < self.bytes.end
    }
}

impl Touched {
    #[inline]
    pub(crate) fn add(&mut self, Access { bytes, writes }: Access) {
        let all = if writes { &mut self.written } else { &mut self.read };
        *all =
            if all.is_empty() { bytes } else { all.start.min(bytes.start)..all.end.max(bytes.end) };
    }

    #[inline]
    pub(crate) fn has_writes(&self) -> bool {
        !self.written.is_empty()
    }

    /// Whether the order of an operation and these could change what either finds or leaves.
    #[inline]
    pub(crate) fn conflicts_with(&self, access: &Access) -> bool {
        access.overlaps(&self.written) || access.writes && access.overlaps(&self.read)
    }

    /// The same, but for two writes, which a NIC takes in order if it takes anything so.
    #[inline]
    pub(crate) fn crosses(&self, access: &Access) -> bool {
        access.overlaps(if access.writes { &self.read } else { &self.written })
    }
}
