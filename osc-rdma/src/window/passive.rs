//! Passive-target epochs: `lock` and `lock_all`.
//!
//! A peer whose control block is mapped is locked on the spot. Any other is asked by a message that
//! leaves with the first operations, and the unlock leaves with the last, so that a short epoch is one
//! round trip. Where loads and stores could tell the difference, the call waits for the grant.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::epoch::{Access, Epochs, TargetEpoch};
use crate::{
    control::LockMode,
    error::{EpochState, Error, Result},
    protocol::{FlushLevel, Origin},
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
        let (epoch, mode) = match kind {
            _ if no_check => return epochs.open_lock(rank, TargetEpoch::Unchecked),
            LockKind::Shared => (TargetEpoch::Shared, LockMode::Shared),
            LockKind::Exclusive => (TargetEpoch::Exclusive, LockMode::Exclusive),
        };
        epochs.open_lock(rank, epoch)?;
        let outcome = origin.await_lazy_lock().and_then(|()| match peer.control {
            Some(control) => origin.acquire(rank, control, mode),
            None => origin.request_lock(
                rank,
                mode,
                !epochs.is_lenient && !origin.table.is_addressable(rank),
            ),
        });
        outcome.inspect_err(|_| epochs.close_lock(rank))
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
        let outcome = match (mode, peer.control) {
            (Some(mode), Some(control)) => {
                let outcome = origin.await_operations(rank, FlushLevel::Remote);
                control.lock().release(mode);
                // On x86 the release was a locked instruction, and so a full fence.
                if !cfg!(target_arch = "x86_64") {
                    fence(SeqCst);
                }
                origin.count_polling_call();
                outcome
            }
            (Some(_), None) => origin
                .request_unlock(rank)
                .and_then(|()| origin.flush(rank, peer, FlushLevel::Remote)),
            (None, _) => origin.flush(rank, peer, FlushLevel::Remote),
        };
        epochs.close_lock(rank);
        outcome
    }

    /// `MPI_Win_lock_all`. It sends nothing to a peer on another host until that peer is used.
    pub fn lock_all(&self, no_check: bool) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        self.check_allowed("Win_lock_all")?;
        epochs.check_no_access("Win_lock_all")?;
        if no_check {
            epochs.access.store(Access::LockAllUnchecked);
            return Ok(());
        }
        origin.await_lazy_lock()?;
        let table = &origin.table;
        for (index, &rank) in table.neighbours.iter().enumerate() {
            let rank = rank as usize;
            let outcome = match table.peer(rank).control {
                Some(control) => origin.acquire(rank, control, LockMode::All),
                None if table.is_addressable(rank) => {
                    origin.request_lock(rank, LockMode::All, false)
                }
                None => Ok(()),
            };
            if outcome.is_err() {
                self.release(&table.neighbours[..index]);
                return outcome.and(origin.request_unlock_all());
            }
        }
        epochs.access.store(Access::LockAll);
        Ok(())
    }

    /// `MPI_Win_unlock_all`.
    pub fn unlock_all(&self) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        let outcome = match epochs.access.load() {
            Access::LockAllUnchecked => origin.flush_all(FlushLevel::Remote),
            Access::LockAll => {
                let outcome =
                    origin.request_unlock_all().and_then(|()| origin.flush_all(FlushLevel::Remote));
                self.release(&origin.table.neighbours);
                outcome
            }
            other => return Err(other.forbids("Win_unlock_all")),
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

    /// Releases the locks that `lock_all` took in the mapped control blocks of these ranks.
    fn release(&self, ranks: &[u32]) {
        let mapped = ranks.iter().filter_map(|&rank| self.origin.table.peer(rank as usize).control);
        mapped.for_each(|control| control.lock().release(LockMode::All));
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
