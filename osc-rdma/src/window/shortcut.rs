//! The usual calls on mapped memory, in a few dozen instructions.
//!
//! Each does all of its call or nothing, and says which. With no error to describe and no other way to take, it
//! keeps its values in registers.

use super::{Call, LockKind, Target, Window, epoch::TargetEpoch};
use crate::{completion::FlushLevel, locking::LockMode, peers::Peer};

/// A rank whose whole window is mapped.
pub struct MappedRank<'a> {
    window: &'a Window,
    peer: &'a Peer,
}

impl MappedRank<'_> {
    /// As [`Window::try_issue`], for an operation that is complete locally when this returns.
    ///
    /// # Safety
    /// As for that, and the target must be this rank.
    #[inline(always)]
    pub unsafe fn try_issue(self, call: Call<'_>, target: Target<'_>) -> bool {
        let Self { window, peer } = self;
        // SAFETY: the caller's promise.
        let checked = unsafe { window.check_run(peer, call, target) };
        matches!(checked, Some(checked) if window.origin.try_at_once(peer, &checked))
    }
}

impl Window {
    /// That rank, if it is one.
    #[inline(always)]
    pub fn mapped_rank(&self, rank: usize) -> Option<MappedRank<'_>> {
        let peer = self.origin.nearby(rank).filter(|peer| peer.memory.is_some())?;
        Some(MappedRank { window: self, peer })
    }

    /// `MPI_Win_lock` without assertions, for a mapped lock that is free.
    #[inline(always)]
    pub fn try_lock(&self, rank: usize, kind: LockKind) -> bool {
        let Some(peer) = self.origin.nearby(rank).filter(|_| !self.no_locks) else { return false };
        let (epoch, mode) = match kind {
            LockKind::Shared => (TargetEpoch::Shared, LockMode::Shared),
            LockKind::Exclusive => (TargetEpoch::Exclusive, LockMode::Exclusive),
        };
        let holds = self.epochs.try_open_lock(rank, epoch, || self.origin.try_lock(peer, mode));
        self.origin.note_synchronisation();
        holds
    }

    /// `MPI_Win_unlock` that has only mapped operations to complete.
    #[inline(always)]
    pub fn try_unlock(&self, rank: usize) -> bool {
        let is_released =
            self.origin.nearby(rank).is_some_and(|peer| match self.epochs.target(rank) {
                TargetEpoch::Shared => self.origin.try_unlock(peer, LockMode::Shared),
                TargetEpoch::Exclusive => self.origin.try_unlock(peer, LockMode::Exclusive),
                _ => false,
            });
        if is_released {
            self.epochs.close_lock(rank);
        }
        is_released
    }

    /// A flush of one rank or all, that has only mapped operations to complete.
    #[inline(always)]
    pub fn try_flush(&self, rank: Option<usize>, is_local: bool) -> bool {
        let is_locked = match rank {
            Some(rank) => self.epochs.is_locked(rank),
            None => self.epochs.access.load().is_passive(),
        };
        let level = if is_local { FlushLevel::Local } else { FlushLevel::Remote };
        is_locked && self.origin.try_flush_at_once(rank, level)
    }
}
