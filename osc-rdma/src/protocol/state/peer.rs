//! What a worker keeps for one rank of a window.

use std::collections::VecDeque;

use super::task::{Queue, Queued};
use crate::{
    completion::{DeviceTransfers, Finished, Marks, Outstanding, Touched},
    control::Signal,
    error::{DeviceError, Error},
    locking::{LockMode, PeerLocks, Scope},
    memory::{device::Submission, region::RefusedOperations},
    wire::Reply,
    worker::endpoint::EndpointId,
};

/// How a target tells others that a peer's operations are applied. It is deferred while the device has earlier ones.
pub(crate) enum Completion {
    /// An operation on device memory, to be answered when it is over.
    Applying {
        submission: Result<Submission, DeviceError>,
        fetches: bool,
        notify: Option<u8>,
    },
    Reply(Reply, Vec<u8>),
    Signal(Signal),
    Unlock(Scope, LockMode),
}

/// What a window has going on with one rank, in both directions. It is made on first use.
///
/// There may be thousands, so the lists that are mostly empty take one word.
pub(crate) struct PeerState {
    /// Its slot in the worker, and that of its window.
    pub(crate) slot: u32,
    pub(crate) window: usize,
    pub(crate) rank: usize,
    pub(crate) endpoint: EndpointId,
    /// Whether it is in its window's list of busy peers, and in the worker's of pending ones.
    pub(crate) is_active: bool,
    pub(crate) is_pending: bool,

    pub(crate) locks: PeerLocks,

    // As an origin.
    pub(crate) outstanding: Outstanding,
    pub(crate) unflushed: Marks,
    /// What its messages and its transfers touch, each since none was under way.
    pub(super) by_messages: Touched,
    pub(super) by_transfers: Touched,
    /// How many operations since the last flush have gone past its CPU because that was away.
    pub(crate) while_away: u8,
    pub(crate) queue: Queue,
    /// Changes whenever a queued operation moves.
    pub(crate) advances: u32,
    pub(crate) device_transfers: Option<Box<DeviceTransfers>>,

    // As a target.
    pub(crate) refused: RefusedOperations,
    pub(super) deferred: VecDeque<Completion>,
}

impl PeerState {
    pub(crate) fn new(slot: u32, window: usize, rank: usize, endpoint: EndpointId) -> Self {
        let (locks, outstanding, unflushed, queue, refused, deferred) = Default::default();
        let (by_messages, by_transfers) = Default::default();
        Self {
            slot,
            window,
            rank,
            endpoint,
            locks,
            outstanding,
            unflushed,
            by_messages,
            by_transfers,
            queue,
            refused,
            deferred,
            is_active: false,
            is_pending: false,
            while_away: 0,
            advances: 0,
            device_transfers: None,
        }
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.outstanding.is_idle() && self.queue.waiting.is_empty()
    }

    /// Gives back the room of an idle origin's queues.
    #[inline(never)]
    pub(super) fn shrink(&mut self) {
        self.queue.waiting.shrink_to_fit();
        self.outstanding.shrink();
        self.device_transfers.take_if(|transfers| transfers.is_empty());
    }

    pub(crate) fn queue_len(&self) -> usize {
        self.queue.waiting.len()
    }

    #[inline]
    pub(crate) fn has_queue(&self) -> bool {
        !self.queue.waiting.is_empty()
    }

    /// Whether it has work that no event will announce.
    pub(crate) fn has_pending(&self) -> bool {
        self.has_queue()
            || self.has_deferred()
            || self.locks.has_waiting_claim()
            || self.device_transfers.as_ref().is_some_and(|transfers| !transfers.is_empty())
    }

    /// Whether replies have to wait for the device.
    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Fails its requests and drops its queue. Returns how many replies it no longer waits for.
    pub(crate) fn abandon(&mut self, error: &Error, finished: &mut Finished) -> usize {
        for Queued { task, requests, .. } in self.queue.waiting.drain(..) {
            requests.into_iter().for_each(|request| self.outstanding.add_request(request, Ok(())));
            // A transfer that nobody waits for any more may yet write to a buffer in the task's state.
            std::mem::forget(task);
        }
        std::mem::forget(self.device_transfers.take());
        self.outstanding.abandon(error, finished)
    }
}
