//! What a worker keeps for a window, and for all its windows.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use slab::Slab;

use crate::{
    completion::{Finished, Unflushed},
    control::Control,
    error::{Error, Result},
    memory::{ListedRegions, device::DeviceQueue, process_locks::ProcessLocks, region::Regions},
    peers::{PeerTable, region_keys::RegionKeys},
    warnings::Warnings,
    worker::{endpoint::EndpointId, policy::Policy},
};

pub(crate) struct WindowState {
    pub(crate) table: Arc<PeerTable>,
    pub(crate) regions: Regions,
    pub(crate) device: Option<DeviceQueue>,
    pub(crate) control: Control,
    pub(crate) range_locks: Arc<ProcessLocks>,
    /// The slots of its peers' states: all, the busy ones with some that no longer are, and those that the
    /// window's lock has been lent to since the last recall.
    pub(crate) peers: Vec<u32>,
    pub(crate) active: Vec<u32>,
    pub(crate) borrowers: Vec<u32>,
    /// Those of the process, and the index of this worker there.
    pub(crate) unflushed: Arc<Unflushed>,
    pub(crate) worker: usize,
    pub(crate) stall_after: Duration,
    pub(crate) warnings: Arc<Warnings>,
    /// Whether accumulates on the same bytes take effect in the order of their calls.
    pub(crate) orders_accumulates: bool,
    /// Of a dynamic window, once a NIC needs them.
    pub(crate) region_keys: Option<Box<RegionKeys>>,
    /// Of a dynamic window, if neighbours can read the list.
    pub(crate) listed: Option<Box<ListedRegions>>,
    /// Why nothing more can be promised of this window.
    pub(crate) failure: Option<Error>,
}

impl WindowState {
    /// Whether a peer should give its room back when it falls idle.
    #[inline]
    pub(crate) fn has_many_peers(&self) -> bool {
        self.peers.len() > Policy::FEW_PEERS
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }
}

/// A transfer under way. It has no peer once its window is gone.
pub(crate) struct Transfer {
    pub(crate) peer: Option<(u32, u64)>,
    pub(crate) endpoint: EndpointId,
    pub(crate) len: usize,
}

/// What the windows of a worker have in common.
#[derive(Default)]
pub(crate) struct Queues {
    /// By token.
    pub(crate) transfers: Slab<Transfer>,
    /// The peers whose queue, lock request or device operations progress has to go on with.
    pub(crate) pending: VecDeque<u32>,
    /// The peers to recall a window's lock from.
    pub(crate) recalls: Vec<u32>,
    /// By stage, the peers that may have [`Unflushed`] operations.
    pub(crate) unflushed: [Vec<u32>; 2],
    pub(crate) finished: Finished,
    /// The operations that would have been mapped, had their target's memory been shareable.
    pub(crate) private_operations: u64,
}
