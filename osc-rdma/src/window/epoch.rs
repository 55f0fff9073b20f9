//! Which access epoch a rank has open on a window, and so which calls it may make.
//!
//! | [`Access`] | Entered by | Left by | Targets |
//! |---|---|---|---|
//! | `Closed` | the end of any other | any opening call | none |
//! | `AfterFence` | `fence` | any opening call; an operation, to `Fence` | all |
//! | `Fence` | an operation after a fence | `fence` | all |
//! | `Started` | `start` | `complete` | those that are [`TargetEpoch::Started`] |
//! | `Locks` | the first `lock` | the last `unlock` | those that are locked |
//! | `LockAll`, `LockAllUnchecked` | `lock_all` | `unlock_all` | all |

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::atomic::AtomicCell;
use spin::{Yield, mutex::SpinMutex};

use crate::error::{EpochState, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Closed,
    AfterFence,
    Started,
    Locks,
    Fence,
    LockAll,
    /// Under `MPI_MODE_NOCHECK`, which takes no lock.
    LockAllUnchecked,
}

impl Access {
    #[inline]
    pub(super) fn is_lock_all(self) -> bool {
        matches!(self, Self::LockAll | Self::LockAllUnchecked)
    }

    #[inline]
    pub(super) fn is_passive(self) -> bool {
        self == Self::Locks || self.is_lock_all()
    }

    /// The error for a call that this epoch does not allow.
    #[cold]
    pub(super) fn forbids(self, call: &'static str) -> Error {
        let state = match self {
            Self::Closed | Self::AfterFence => EpochState::NoAccess,
            Self::Started => EpochState::Started,
            Self::Locks => EpochState::Locked,
            Self::Fence => EpochState::InFence,
            Self::LockAll | Self::LockAllUnchecked => EpochState::LockedAll,
        };
        Error::WrongEpoch { call, state }
    }
}

/// The epoch on one target, in epochs that name their targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TargetEpoch {
    None,
    Started,
    Shared,
    Exclusive,
    /// A lock under `MPI_MODE_NOCHECK`.
    Unchecked,
}

/// MPI lets threads open and close locks on different targets at once, so in a threaded window those
/// changes take a mutex. Every other change belongs to one thread at a time.
pub(super) struct Epochs {
    pub(super) access: AtomicCell<Access>,
    pub(super) targets: Box<[AtomicCell<TargetEpoch>]>,
    /// The number of targets that are locked.
    locks: AtomicUsize,
    mutex: Option<SpinMutex<(), Yield>>,
    pub(super) is_lenient: bool,
    /// The last error that was let pass, for the checker.
    pub(super) tolerated: SpinMutex<Option<Box<Error>>, Yield>,
}

impl Epochs {
    pub(super) fn new(ranks: usize, is_threaded: bool, is_lenient: bool) -> Self {
        Self {
            access: Access::Closed.into(),
            targets: (0..ranks).map(|_| TargetEpoch::None.into()).collect(),
            locks: 0.into(),
            mutex: is_threaded.then(SpinMutex::default),
            is_lenient,
            tolerated: SpinMutex::default(),
        }
    }

    /// Whether an operation on `rank` is in an epoch. The first after a fence begins one.
    #[inline]
    pub(super) fn admit(&self, rank: usize) -> bool {
        // One load, since another thread may begin the epoch meanwhile.
        let access = self.access.load();
        if access == Access::Fence || access.is_lock_all() || self.target(rank) != TargetEpoch::None
        {
            return true;
        }
        let begins = access == Access::AfterFence;
        if begins {
            self.access.store(Access::Fence);
        }
        begins
    }

    /// Whether [`Self::admit`] would say so of every rank, and change nothing.
    #[inline]
    pub(super) fn admits_all(&self) -> bool {
        let access = self.access.load();
        access == Access::Fence || access.is_lock_all()
    }

    #[inline]
    pub(super) fn target(&self, rank: usize) -> TargetEpoch {
        self.targets.get(rank).map_or(TargetEpoch::None, AtomicCell::load)
    }

    #[inline]
    pub(super) fn is_locked(&self, rank: usize) -> bool {
        self.access.load().is_lock_all()
            || !matches!(self.target(rank), TargetEpoch::None | TargetEpoch::Started)
    }

    /// Fails unless a new access epoch may begin.
    #[inline]
    pub(super) fn check_no_access(&self, call: &'static str) -> Result<()> {
        match self.access.load() {
            Access::Closed | Access::AfterFence => Ok(()),
            open => Err(open.forbids(call)),
        }
    }

    /// Lets an erroneous call with an evident meaning pass, or says that it could.
    #[cold]
    pub(super) fn tolerate(&self, error: Error) -> Result<()> {
        if !self.is_lenient {
            return Err(Error::Tolerable(error.into()));
        }
        *self.tolerated.lock() = Some(error.into());
        Ok(())
    }

    /// Returns how many other targets are locked.
    #[inline]
    pub(super) fn open_lock(&self, target: usize, epoch: TargetEpoch) -> Result<usize> {
        let _guard = self.mutex.as_ref().map(SpinMutex::lock);
        let locks = self.locks.load(Relaxed);
        if locks == 0 {
            self.check_no_access("Win_lock")?;
        } else if self.target(target) != TargetEpoch::None {
            return Err(Error::AlreadyLocked { target });
        }
        self.add_lock(target, epoch, locks);
        Ok(locks)
    }

    /// Opens the only epoch of a window whose calls take turns, if `acquire` then gets its lock.
    #[inline(always)]
    pub(super) fn try_open_lock(
        &self,
        target: usize,
        epoch: TargetEpoch,
        acquire: impl FnOnce() -> bool,
    ) -> bool {
        let may_open = self.mutex.is_none()
            && matches!(self.access.load(), Access::Closed | Access::AfterFence);
        let holds = may_open && acquire();
        if holds {
            self.add_lock(target, epoch, 0);
        }
        holds
    }

    #[inline(always)]
    fn add_lock(&self, target: usize, epoch: TargetEpoch, others: usize) {
        self.targets[target].store(epoch);
        self.locks.store(others + 1, Relaxed);
        self.access.store(Access::Locks);
    }

    #[inline]
    pub(super) fn close_lock(&self, target: usize) {
        let _guard = self.mutex.as_ref().map(SpinMutex::lock);
        let locks = self.locks.load(Relaxed) - 1;
        self.targets[target].store(TargetEpoch::None);
        self.locks.store(locks, Relaxed);
        if locks == 0 {
            self.access.store(Access::Closed);
        }
    }
}
