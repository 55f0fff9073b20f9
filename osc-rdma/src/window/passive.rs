//! Passive-target epochs: `lock` and `lock_all`.

use super::epoch::{Access, Epochs, TargetEpoch};
use crate::{
    completion::FlushLevel,
    error::{EpochState, Error, Result},
    locking::LockMode,
    protocol::Origin,
};

/// The type of a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum LockKind {
    Shared,
    Exclusive,
}

/// The passive-target calls of a window. An error that an operation caused still ends its epoch.
pub struct Passive<'a> {
    pub(super) origin: &'a Origin,
    pub(super) epochs: &'a Epochs,
    pub(super) no_locks: bool,
}

impl Passive<'_> {
    /// `MPI_Win_lock`.
    #[inline]
    pub fn lock(&self, rank: usize, kind: LockKind, no_check: bool) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        let peer = origin.peer(rank)?;
        self.check_allowed("Win_lock")?;
        origin.note_synchronisation();
        let (epoch, mode) = match kind {
            _ if no_check => return epochs.open_lock(rank, TargetEpoch::Unchecked).map(drop),
            LockKind::Shared => (TargetEpoch::Shared, LockMode::Shared),
            LockKind::Exclusive => (TargetEpoch::Exclusive, LockMode::Exclusive),
        };
        let is_nested = epochs.open_lock(rank, epoch)? > 0;
        origin.lock(rank, peer, mode, is_nested).inspect_err(|_| epochs.close_lock(rank))
    }

    /// `MPI_Win_unlock`.
    #[inline]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        let peer = origin.peer(rank)?;
        let mode = match epochs.targets[rank].load() {
            TargetEpoch::Shared => Some(LockMode::Shared),
            TargetEpoch::Exclusive => Some(LockMode::Exclusive),
            TargetEpoch::Unchecked => None,
            TargetEpoch::None | TargetEpoch::Started => {
                return Err(Error::NotLocked { target: rank });
            }
        };
        origin.note_synchronisation();
        origin.complete_unflushed(Some(rank));
        let outcome = match mode {
            Some(mode) => origin.unlock(rank, peer, mode),
            None => origin.flush(rank, peer, FlushLevel::Remote),
        };
        epochs.close_lock(rank);
        outcome
    }

    /// `MPI_Win_lock_all`.
    pub fn lock_all(&self, no_check: bool) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        self.check_allowed("Win_lock_all")?;
        epochs.check_no_access("Win_lock_all")?;
        origin.note_synchronisation();
        if !no_check {
            origin.lock_all()?;
        }
        epochs.access.store(if no_check { Access::LockAllUnchecked } else { Access::LockAll });
        Ok(())
    }

    /// `MPI_Win_unlock_all`.
    pub fn unlock_all(&self) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        let access = epochs.access.load();
        if !access.is_lock_all() {
            return Err(access.forbids("Win_unlock_all"));
        }
        origin.note_synchronisation();
        origin.complete_unflushed(None);
        let outcome = match access {
            Access::LockAll => origin.unlock_all(),
            _ => origin.flush_all(FlushLevel::Remote),
        };
        epochs.access.store(Access::Closed);
        outcome
    }

    /// Ends whichever passive epochs are open.
    pub(super) fn unlock_any(&self) -> Result<()> {
        if self.epochs.access.load() != Access::Locks {
            return self.unlock_all();
        }
        let locked = (0..self.epochs.targets.len()).filter(|&rank| self.epochs.is_locked(rank));
        locked.map(|rank| self.unlock(rank)).fold(Ok(()), Result::and)
    }

    #[inline]
    fn check_allowed(&self, call: &'static str) -> Result<()> {
        if self.no_locks {
            Err(Error::WrongEpoch { call, state: EpochState::NoLocks })
        } else {
            Ok(())
        }
    }
}
