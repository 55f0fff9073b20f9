//! What a rank knows of each rank of a window, itself included. It is read without the engine's lock.

use std::{
    ptr::NonNull,
    sync::atomic::{AtomicBool, AtomicU32},
};

use crossbeam_utils::atomic::AtomicCell;

use crate::{
    btl::RemoteRegion, control::Control, exchange::LinkId, statistics::Tally, wire::WindowId,
};

/// The part of a window that the application's calls and the exchange both see.
pub(crate) struct Roster {
    pub(crate) peers: Box<[Peer]>,
    /// False only if no peer is busy.
    pub(crate) busy: AtomicBool,
    pub(crate) mapped: Tally,
}

pub(crate) struct Peer {
    /// The bytes in its window; zero in a dynamic one.
    pub(crate) size: u64,
    pub(crate) disp_unit: u32,
    /// Its own name for the window.
    pub(crate) window: WindowId,
    pub(crate) link: LinkId,
    /// Which of the window's registries belongs to the BTL of `link`, and the peer's place in it.
    pub(crate) registry: u8,
    pub(crate) slot: u32,
    /// A shortcut, beside the link and the registrations.
    pub(crate) near: Option<Near>,
    /// The index of the conversation with it plus one, or zero while there has been none.
    pub(crate) conversation: AtomicU32,
    pub(crate) permit: AtomicCell<Permit>,
    /// Whether a flush has anything to wait for or to report.
    pub(crate) busy: AtomicBool,
    /// Whether an odd number of its posts has been taken up.
    pub(crate) post_parity: AtomicBool,
}

impl Peer {
    #[inline(always)]
    pub(crate) fn mapping(&self) -> Option<Mapping> {
        let near = self.near?;
        Some((near.control, near.memory?))
    }
}

/// A peer's control block, and the start of its memory.
pub(crate) type Mapping = (Control, NonNull<u8>);

// A peer of this host in a window that spans hosts costs the most: it has two registrations.
const _: () = assert!(size_of::<Peer>() + 2 * size_of::<RemoteRegion>() <= 128);

/// What is mapped of a peer on this host.
#[derive(Clone, Copy)]
pub(crate) struct Near {
    pub(crate) control: Control,
    /// Absent if its window is in private memory.
    pub(crate) memory: Option<NonNull<u8>>,
}

// SAFETY: `memory` is an address, and whoever reads or writes through it answers for that access.
unsafe impl Send for Near {}
// SAFETY: as for `Send`.
unsafe impl Sync for Near {}

/// What allows access to one peer, in epochs that name their targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permit {
    None,
    Started,
    Shared,
    Exclusive,
    /// A lock under `MPI_MODE_NOCHECK`, which takes no lock.
    Unchecked,
}
