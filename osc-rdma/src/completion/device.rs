//! What this rank's device has yet to do for operations that have left the queue to one peer.
//!
//! Each counts as a transfer, so flushes and requests wait for it, and later operations need not.

use std::{collections::VecDeque, ops::Range};

use super::outstanding::Counters;
use crate::{
    memory::device::{DeviceQueue, Pinned, Submission},
    operation::OwnedOperand,
};

/// A fetch on its way to pinned memory, from where it goes to a result buffer on the device.
pub(crate) struct Arriving {
    pub(crate) data: Pinned,
    pub(crate) result: OwnedOperand,
    /// The point at which the data is there, and the numbers of the replies that bring it.
    pub(crate) arrived_at: Counters,
    pub(crate) replies: Range<u64>,
}

/// An operation on the device, and what follows it.
pub(crate) struct Running {
    pub(crate) submission: Submission,
    /// The result buffer, if it is in host memory. The box keeps the usual entry short.
    pub(crate) result: Option<Box<OwnedOperand>>,
    /// The counter to raise in the peer's mapped control block.
    pub(crate) notify: Option<u8>,
    /// The bytes of pinned memory that it holds.
    pub(crate) pinned: usize,
}

/// Each with the number of its transfer.
#[derive(Default)]
pub(crate) struct DeviceTransfers {
    pub(crate) arriving: VecDeque<(u64, Arriving)>,
    pub(crate) running: VecDeque<(u64, Running)>,
    pub(crate) pinned: usize,
}

impl DeviceTransfers {
    const MAX_RUNNING: usize = 4096;
    const MAX_PINNED: usize = 4 * DeviceQueue::BLOCK_LEN;

    pub(crate) fn is_empty(&self) -> bool {
        self.arriving.is_empty() && self.running.is_empty()
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.arriving.len() + self.running.len() >= Self::MAX_RUNNING
            || self.pinned >= Self::MAX_PINNED
    }
}
