//! What a rank knows of each rank of a window, itself included. It is read without the worker's lock.

use std::{
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64},
    },
};

use smallvec::SmallVec;

use super::peer_store::PeerStore;
use crate::{
    btl::{AtomicKind, Btl, Reach, RemoteRegion},
    control::{Control, barrier::Steps},
    operation::Action,
    range_lock::RangeLocks,
    reduce::{Element, Op, Reduction},
    span::Span,
    wire::WindowId,
    worker::{endpoint::EndpointId, interface::InterfaceId},
};

/// With more peers in use than this, each has to cost little: an idle one gives back the room of its queues,
/// and holds one datatype.
pub(super) const FEW_PEERS: usize = 32;

/// The ranks of a window.
pub(crate) struct PeerTable {
    pub(crate) peers: PeerStore,
    /// This process's own rank.
    pub(crate) rank: usize,
    /// The ranks on this host.
    pub(crate) neighbours: Box<[u32]>,
    /// What this rank does in a barrier.
    pub(crate) barrier: Steps,
    /// For this host's BTL, and then for the BTL to other hosts if that is another.
    pub(crate) keys: SmallVec<[RemoteKeys; 2]>,
    /// By place, the neighbours' registrations with the second of those.
    pub(crate) fabric_regions: Box<[RemoteRegion]>,
    pub(crate) nic_atomics: NicAtomics,
    /// By place, the device memory that this rank's device can reach. It is empty if no rank has any.
    pub(crate) device_memory: Box<[Option<Span>]>,
    /// False only if no peer is busy.
    pub(crate) is_busy: AtomicBool,
    pub(crate) lock_waits: Arc<LockWaits>,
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
pub(crate) struct RemoteKeys {
    pub(crate) btl: &'static str,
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

    /// A rank's registration with the BTL that serves it.
    #[inline]
    pub(crate) fn region(&self, rank: usize) -> RemoteRegion {
        self.peer(rank).region
    }

    /// A rank's registration with the last BTL, which reaches all ranks.
    #[inline]
    pub(crate) fn fabric_region(&self, rank: usize) -> RemoteRegion {
        let peer = self.peer(rank);
        let is_by_fabric = usize::from(peer.keys) == self.keys.len() - 1;
        if is_by_fabric { peer.region } else { self.fabric_regions[peer.place as usize] }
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
        *self.device_memory.get(peer.place as usize)?
    }

    /// The keys of the BTL that serves `peer`.
    #[inline]
    pub(crate) fn keys(&self, peer: &Peer) -> &RemoteKeys {
        &self.keys[usize::from(peer.keys)]
    }
}

pub(crate) struct Peer {
    /// The bytes in its window; zero in a dynamic one.
    pub(crate) size: u64,
    pub(crate) disp_unit: u32,
    /// Its own name for the window.
    pub(crate) window: WindowId,
    pub(crate) endpoint: EndpointId,
    /// Which of [`PeerTable::keys`] is for the BTL of `endpoint`, and its registration there.
    pub(crate) keys: u8,
    pub(crate) region: RemoteRegion,
    /// Its place in [`PeerTable::neighbours`], if it is one.
    pub(crate) place: u32,
    /// Which of the window's protocol tables is for it, and the classes that this gives to the mapped
    /// protocol whatever their buffers, one bit each.
    pub(crate) table: u8,
    pub(crate) mapped_classes: u8,
    /// Its control block, its range locks and its memory, as far as they are mapped here. The first two are
    /// mapped together.
    pub(crate) control: Option<Control>,
    pub(crate) range_locks: Option<NonNull<RangeLocks>>,
    pub(crate) memory: Option<NonNull<u8>>,
    /// For a neighbour, where its window starts in its own process. That is zero in a dynamic window.
    pub(crate) address: usize,
    /// The key of its state in the worker plus one, or zero while it has none.
    pub(crate) state: AtomicU32,
    /// Whether a flush has anything to wait for or to report.
    pub(crate) is_busy: AtomicBool,
}

impl Peer {
    /// Whether its program has put other pages in the place of those that are mapped here.
    #[inline(always)]
    pub(crate) fn is_remapped(&self) -> bool {
        self.control.is_some_and(|control| control.is_remapped())
    }
}

// SAFETY: its pointers are addresses, and whoever reads or writes through one answers for that access.
unsafe impl Send for Peer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Peer {}

/// The elements that the NIC applies atomics to, in one window.
///
/// CPU and NIC are not atomic against each other, and MPI promises atomicity between accesses with the
/// same element. So an element goes to the NIC with all its operations, on all ranks, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NicAtomics {
    /// One bit for each element's code.
    pub(crate) elements: u64,
    /// How many elements any one of those atomics may cover.
    pub(crate) limit: u32,
}

const _: () = assert!(Element::ALL.len() <= u64::BITS as usize);

impl NicAtomics {
    pub(crate) const NONE: Self = Self { elements: 0, limit: u32::MAX };

    pub(crate) fn offered_by(btl: &dyn Btl) -> Self {
        let mut offer = Self::NONE;
        for element in Element::ALL {
            let ops = Op::ALL.into_iter().filter(|&op| Reduction::new(op, Some(element)).is_some());
            let updates = ops.clone().filter(|&op| op != Op::NoOp).map(AtomicKind::Update);
            let kinds = updates.chain(ops.map(AtomicKind::Fetch));
            let limits: Vec<_> = kinds.map(|kind| btl.atomic_limit(kind, element)).collect();
            let native = || limits.iter().copied().filter(|&limit| limit > 0);
            let swaps = |element| btl.atomic_limit(AtomicKind::CompareSwap, element) > 0;
            // A loop of compare-and-swap is slower than a message, so it should be the exception.
            let has_all = native().count() == limits.len()
                || 2 * native().count() > limits.len()
                    && Element::unsigned_of_size(element.size()).is_some_and(swaps);
            if let Some(limit) = native().min()
                && has_all
                && (!element.is_comparable() || swaps(element))
            {
                offer.elements |= 1 << element.code();
                offer.limit = offer.limit.min(limit.try_into().unwrap_or(u32::MAX));
            }
        }
        offer
    }

    /// What two ranks can both do.
    pub(crate) fn intersect(self, other: Self) -> Self {
        Self { elements: self.elements & other.elements, limit: self.limit.min(other.limit) }
    }

    #[inline]
    pub(crate) fn has(self, element: Element) -> bool {
        self.elements >> element.code() & 1 == 1
    }

    #[inline]
    pub(super) fn serve(self, action: Action) -> bool {
        self.elements != 0 && action.element().is_some_and(|element| self.has(element))
    }
}
