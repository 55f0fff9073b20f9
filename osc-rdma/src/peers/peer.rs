//! What a rank knows of one rank of a window, which may be itself. It is read without the worker's lock.

use std::{
    ptr::NonNull,
    sync::atomic::{AtomicBool, AtomicU32},
};

use crate::{
    btl::RemoteRegion, control::Control, range_lock::RangeLocks, wire::WindowId,
    worker::endpoint::EndpointId,
};

pub(crate) struct Peer {
    /// The bytes in its window; zero in a dynamic one.
    pub(crate) size: u64,
    pub(crate) disp_unit: u32,
    /// Its own name for the window.
    pub(crate) window: WindowId,
    pub(crate) endpoint: EndpointId,
    /// Which of the window's BTLs has `endpoint`, and its registration there.
    pub(crate) btl: u8,
    pub(crate) region: RemoteRegion,
    /// Its rank among those of this host, if it is a neighbour.
    pub(crate) local_rank: u32,
    /// Which of the window's kinds of peer it is.
    pub(crate) kind: u8,
    /// Its control block, its range locks and its memory, as far as they are mapped here. The first two are
    /// mapped together.
    pub(crate) control: Option<Control>,
    pub(crate) range_locks: Option<NonNull<RangeLocks>>,
    pub(crate) memory: Option<NonNull<u8>>,
    /// For a neighbour, where its window starts in its own process. That is zero in a dynamic window.
    pub(crate) address: usize,
    /// The slot of its state in the worker plus one, or zero while it has none.
    pub(crate) state: AtomicU32,
    /// Whether a flush has anything to wait for or to report.
    pub(crate) is_busy: AtomicBool,
}

impl Peer {
    /// Where its whole window is mapped, while that shows the program's pages.
    #[inline(always)]
    pub(crate) fn mapping(&self) -> Option<*mut u8> {
        self.memory.filter(|_| !self.is_remapped()).map(NonNull::as_ptr)
    }

    /// Whether its program has put other pages in the place of those that are mapped here.
    #[inline(always)]
    fn is_remapped(&self) -> bool {
        self.control.is_some_and(|control| control.is_remapped())
    }
}

// SAFETY: its pointers are addresses, and whoever reads or writes through one answers for that access.
unsafe impl Send for Peer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Peer {}
