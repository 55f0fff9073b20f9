//! What a rank knows of a window's ranks. It is read without the worker's lock.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64},
};

use smallvec::SmallVec;

use super::{kind::PeerKind, nic_atomics::NicAtomics, peer::Peer, store::PeerStore};
use crate::{
    btl::{Reach, RemoteRegion},
    control::barrier::Steps,
    memory::MappedRegions,
    span::Span,
    wire::WindowId,
    worker::{endpoint::EndpointId, interface::InterfaceId},
};

/// The ranks of a window.
pub(crate) struct PeerTable {
    pub(crate) peers: PeerStore,
    pub(crate) kinds: Box<[PeerKind]>,
    /// This process's own rank.
    pub(crate) rank: usize,
    /// The ranks on this host.
    pub(crate) neighbours: Box<[u32]>,
    /// What this rank does in a barrier.
    pub(crate) barrier: Steps,
    /// This host's BTL, and then the BTL to other hosts if that is another.
    pub(crate) btls: SmallVec<[WindowBtl; 2]>,
    /// By local rank, the neighbours' registrations with the second of those.
    pub(crate) fabric_regions: Box<[RemoteRegion]>,
    pub(crate) nic_atomics: NicAtomics,
    /// By local rank, the device memory that this rank's device can reach. It is empty if no rank has any.
    pub(crate) device_memory: Box<[Option<Span>]>,
    pub(crate) registered_device_memory: Option<RegisteredDeviceMemory>,
    /// In a dynamic window, the neighbours' regions that this rank has mapped.
    pub(crate) mapped_regions: Option<MappedRegions>,
    /// False only if no peer is busy.
    pub(crate) is_busy: AtomicBool,
    pub(crate) lock_waits: Arc<LockWaits>,
}

/// This rank's part of the window, if that is device memory which the last BTL has registered.
#[derive(Clone, Copy)]
pub(crate) struct RegisteredDeviceMemory {
    pub(crate) memory: Span,
    pub(crate) id: u64,
    /// The device's resets before that.
    pub(crate) resets: u64,
}

/// The requests that found a lock taken: this rank's on its own host, and other hosts' for this rank's.
#[derive(Default)]
pub(crate) struct LockWaits {
    pub(crate) own_requests: AtomicU64,
    pub(crate) remote_requests: AtomicU64,
    pub(crate) remote_nanos: AtomicU64,
}

/// A BTL with which all ranks that it reaches have registered, this rank among them.
#[derive(Clone, Copy)]
pub(crate) struct WindowBtl {
    pub(crate) name: &'static str,
    pub(crate) reach: Reach,
    pub(crate) interface: InterfaceId,
}

impl PeerTable {
    /// This process's name for the window.
    pub(crate) fn id(&self) -> WindowId {
        self.peer(self.rank).window
    }

    /// The number of ranks.
    #[inline]
    pub(crate) fn ranks(&self) -> usize {
        self.peers.ranks
    }

    #[inline]
    pub(crate) fn get(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)
    }

    /// A rank that is known to exist.
    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> &Peer {
        self.get(rank).expect("the window has this rank")
    }

    /// The interface of the last BTL, which reaches all ranks.
    #[inline]
    pub(crate) fn fabric_interface(&self) -> InterfaceId {
        self.btls.last().expect("a window has a BTL").interface
    }

    /// A rank's registration with the last BTL, which reaches all ranks.
    #[inline]
    pub(crate) fn fabric_region(&self, rank: usize) -> RemoteRegion {
        let peer = self.peer(rank);
        let is_by_fabric = usize::from(peer.btl) == self.btls.len() - 1;
        if is_by_fabric { peer.region } else { self.fabric_regions[peer.local_rank as usize] }
    }

    /// Whether some rank is served through this endpoint.
    pub(crate) fn has_endpoint(&self, endpoint: EndpointId) -> bool {
        (0..self.ranks()).any(|rank| self.peers.endpoint(rank) == endpoint)
    }

    pub(crate) fn maps_every_control(&self) -> bool {
        self.neighbours.len() == self.ranks()
            && (0..self.ranks()).all(|rank| self.peer(rank).control.is_some())
    }

    #[inline]
    pub(crate) fn device_memory(&self, rank: usize) -> Option<Span> {
        let peer = self.get(rank).filter(|peer| peer.control.is_some())?;
        *self.device_memory.get(peer.local_rank as usize)?
    }

    #[inline]
    pub(crate) fn kind(&self, peer: &Peer) -> &PeerKind {
        &self.kinds[usize::from(peer.kind)]
    }

    /// The BTL that serves `peer`.
    #[inline]
    pub(crate) fn btl(&self, peer: &Peer) -> &WindowBtl {
        &self.btls[usize::from(peer.btl)]
    }
}
