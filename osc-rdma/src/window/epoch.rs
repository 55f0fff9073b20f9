//! Which epochs a rank has open on a window, and so which calls it may make.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::atomic::AtomicCell;
use spin::{Yield, mutex::SpinMutex};

use crate::{
    Error, Result,
    peer::{Peer, Permit},
};

/// The access epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Access {
    #[default]
    Closed,
    /// After a fence that no operation has followed. Only an operation makes it the start of an epoch.
    AfterFence,
    Started,
    Locks,
    Fence,
    LockAll,
    /// `lock_all` under `MPI_MODE_NOCHECK`.
    LockAllUnchecked,
}

impl Access {
    #[inline(always)]
    pub(super) fn is_lock_all(self) -> bool {
        matches!(self, Self::LockAll | Self::LockAllUnchecked)
    }

    /// The error for a call that this epoch does not allow.
    #[cold]
    pub(super) fn forbids(self, call: &'static str) -> Error {
        let state = match self {
            Self::Closed | Self::AfterFence => "no access epoch is open",
            Self::Started => "an epoch of Win_start is open",
            Self::Locks => "an epoch of Win_lock is open",
            Self::Fence => "operations await the next Win_fence",
            Self::LockAll | Self::LockAllUnchecked => "an epoch of Win_lock_all is open",
        };
        Error::WrongEpoch { call, state }
    }
}

/// MPI lets threads open and close locks on different targets at once, so in a threaded window those
/// changes go through `turnstile`. Every other change belongs to one thread at a time.
#[derive(Default)]
pub(super) struct Epochs {
    pub(super) access: AtomicCell<Access>,
    pub(super) turnstile: SpinMutex<(), Yield>,
    /// The number of targets in an epoch of `lock`.
    pub(super) locks: AtomicUsize,
    /// The group of `start`.
    pub(super) targets: SpinMutex<Vec<usize>, Yield>,
    pub(super) is_posted: AtomicBool,
    /// The completions that all exposure epochs so far are owed.
    pub(super) completions: AtomicU64,
    pub(super) barriers: AtomicU32,
}

impl Epochs {
    /// Whether an operation on `peer` may go ahead. The first after a fence begins its epoch.
    #[inline(always)]
    pub(super) fn admit(&self, peer: &Peer) -> bool {
        // One load, since another thread may begin the epoch meanwhile.
        let access = self.access.load();
        if matches!(access, Access::Fence | Access::LockAll | Access::LockAllUnchecked)
            || peer.permit.load() != Permit::None
        {
            return true;
        }
        let begins = access == Access::AfterFence;
        if begins {
            self.access.store(Access::Fence);
        }
        begins
    }

    /// Fails unless a new access epoch may begin.
    #[inline(always)]
    pub(super) fn check_no_access(&self, call: &'static str) -> Result<()> {
        match self.access.load() {
            Access::Closed | Access::AfterFence => Ok(()),
            open => Err(open.forbids(call)),
        }
    }

    /// Fails unless an exposure epoch is open, or unless none is.
    #[inline(always)]
    pub(super) fn check_posted(&self, call: &'static str, expected: bool) -> Result<()> {
        let state =
            if expected { "no epoch of Win_post is open" } else { "an epoch of Win_post is open" };
        if self.is_posted.load(Relaxed) == expected {
            Ok(())
        } else {
            Err(Error::WrongEpoch { call, state })
        }
    }

    pub(super) fn check_closed(&self, call: &'static str) -> Result<()> {
        self.check_no_access(call)?;
        self.check_posted(call, false)
    }
}
