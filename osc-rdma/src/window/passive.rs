//! Passive-target epochs: `lock` and `lock_all`.
//!
//! A peer whose control block is mapped is locked on the spot. Any other is asked by a message that
//! leaves with the first operations, and the unlock leaves with the last, so that a short epoch is one
//! round trip. Where loads and stores could tell the difference, the call waits for the grant.

use std::{
    sync::atomic::{
        Ordering::{Relaxed, SeqCst},
        fence,
    },
    thread,
};

use super::{Flavor, Window, epoch::Access};
use crate::{
    Error, Result,
    control::{Control, LockMode},
    engine::{Cause, Wait},
    exchange::{Caller, Depth, Exchange},
    peer::{Peer, Permit},
};

/// The type of a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum LockKind {
    Shared,
    Exclusive,
}

impl Window {
    /// `MPI_Win_lock`.
    #[inline]
    pub fn lock(&self, rank: usize, kind: LockKind, no_check: bool) -> Result<()> {
        let peer = self.peer(rank)?;
        let (permit, mode) = match kind {
            LockKind::Shared => (Permit::Shared, LockMode::Shared),
            LockKind::Exclusive => (Permit::Exclusive, LockMode::Exclusive),
        };
        self.open_lock_epoch(rank, peer, if no_check { Permit::Unchecked } else { permit })?;
        if no_check {
            return Ok(());
        }
        let outcome = self.await_lazy_lock().and_then(|()| match peer.near {
            Some(near) => self.acquire(rank, near.control, mode),
            None => self.request_lock(rank, mode),
        });
        outcome.inspect_err(|_| self.close_lock_epoch(peer))
    }

    /// `MPI_Win_unlock`. An error that an operation caused still ends the epoch.
    #[inline]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let peer = self.peer(rank)?;
        let mode = match peer.permit.load() {
            Permit::Shared => Some(LockMode::Shared),
            Permit::Exclusive => Some(LockMode::Exclusive),
            Permit::Unchecked => None,
            Permit::None | Permit::Started => return Err(Error::NotLocked { target: rank }),
        };
        let outcome = match (mode, peer.near) {
            (Some(mode), Some(near)) => {
                let outcome = self.reach(rank, Depth::Remote);
                near.control.lock().release(mode);
                // On x86 the release was a locked instruction, and so a full fence.
                if !cfg!(target_arch = "x86_64") {
                    fence(SeqCst);
                }
                self.tick();
                outcome
            }
            (Some(_), None) => self.request_unlock(rank),
            (None, _) => self.flush(rank),
        };
        self.close_lock_epoch(peer);
        outcome
    }

    /// `MPI_Win_lock_all`. It sends nothing to a peer on another host until that peer is used.
    pub fn lock_all(&self, no_check: bool) -> Result<()> {
        self.check_locks_allowed("Win_lock_all")?;
        self.epochs.check_no_access("Win_lock_all")?;
        if no_check {
            self.epochs.access.store(Access::LockAllUnchecked);
            return Ok(());
        }
        self.await_lazy_lock()?;
        for (index, &rank) in self.wiring.neighbours.iter().enumerate() {
            let rank = rank as usize;
            match self.roster.peers[rank].near {
                Some(near) => self.acquire(rank, near.control, LockMode::Guest),
                None if self.is_in_view(rank) => self.request_lock(rank, LockMode::Guest),
                None => Ok(()),
            }
            .inspect_err(|_| self.release_guest_locks(&self.wiring.neighbours[..index]))?;
        }
        self.epochs.access.store(Access::LockAll);
        Ok(())
    }

    fn release_guest_locks(&self, ranks: &[u32]) {
        let near = ranks.iter().filter_map(|&rank| self.roster.peers[rank as usize].near);
        near.for_each(|near| near.control.lock().release(LockMode::Guest));
    }

    /// `MPI_Win_unlock_all`. An error that an operation caused still ends the epoch.
    pub fn unlock_all(&self) -> Result<()> {
        let outcome = match self.epochs.access.load() {
            Access::LockAllUnchecked => self.flush_all(),
            Access::LockAll => {
                let outcome = self.reach_all(Depth::Transfers).and_then(|()| {
                    if !self.wiring.signal_lanes.is_empty() {
                        self.engine()
                            .with(|exchange| exchange.request_guest_unlocks(self.wiring.site));
                    }
                    self.flush_all()
                });
                self.release_guest_locks(&self.wiring.neighbours);
                outcome
            }
            other => return Err(other.forbids("Win_unlock_all")),
        };
        self.epochs.access.store(Access::Closed);
        outcome
    }

    #[inline(always)]
    fn check_locks_allowed(&self, call: &'static str) -> Result<()> {
        if self.no_locks {
            Err(Error::WrongEpoch { call, state: "the window has no_locks set" })
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    fn open_lock_epoch(&self, target: usize, peer: &Peer, permit: Permit) -> Result<()> {
        self.check_locks_allowed("Win_lock")?;
        let epochs = &self.epochs;
        let _turn = self.threaded.then(|| epochs.turnstile.lock());
        let locks = epochs.locks.load(Relaxed);
        if locks == 0 {
            epochs.check_no_access("Win_lock")?;
        } else if peer.permit.load() != Permit::None {
            return Err(Error::AlreadyLocked { target });
        }
        peer.permit.store(permit);
        epochs.locks.store(locks + 1, Relaxed);
        epochs.access.store(Access::Locks);
        Ok(())
    }

    #[inline(always)]
    fn close_lock_epoch(&self, peer: &Peer) {
        let epochs = &self.epochs;
        let _turn = self.threaded.then(|| epochs.turnstile.lock());
        let locks = epochs.locks.load(Relaxed) - 1;
        peer.permit.store(Permit::None);
        epochs.locks.store(locks, Relaxed);
        if locks == 0 {
            epochs.access.store(Access::Closed);
        }
    }

    #[inline(always)]
    fn acquire(&self, rank: usize, control: Control, mode: LockMode) -> Result<()> {
        let mut ticket = control.lock().request(mode);
        if control.lock().try_acquire(&mut ticket) {
            return Ok(());
        }
        self.spin_until(Cause::Lock(rank), || control.lock().try_acquire(&mut ticket))
    }

    /// Whether the program can load and store a rank's memory although its control block is not mapped.
    pub(super) fn is_in_view(&self, rank: usize) -> bool {
        rank == self.rank || self.flavor == Flavor::Shared
    }

    #[inline(never)]
    fn request_lock(&self, rank: usize, mode: LockMode) -> Result<()> {
        if self.is_in_view(rank) {
            self.talk(rank, |dialogue| dialogue.request_lock(mode));
            return self.await_admission(rank, Cause::Lock);
        }
        self.talk(rank, |dialogue| {
            dialogue.request_lock(mode);
            dialogue.note_lazy_lock(self.caller());
            self.engine().has_lazy_locks.store(true, Relaxed);
        });
        Ok(())
    }

    fn caller(&self) -> Caller {
        self.threaded.then(|| thread::current().id())
    }

    /// Keeps a new lock from overtaking the one that this thread last asked for, in any window.
    #[inline(always)]
    fn await_lazy_lock(&self) -> Result<()> {
        if self.engine().has_lazy_locks.load(Relaxed) { self.await_grant() } else { Ok(()) }
    }

    #[inline(never)]
    fn await_grant(&self) -> Result<()> {
        let (engine, caller) = (self.engine(), self.caller());
        let awaited = |exchange: &mut Exchange| {
            let rank = exchange.awaited_grant(caller);
            engine.has_lazy_locks.store(exchange.has_lazy_locks(), Relaxed);
            rank
        };
        let Some(rank) = engine.with(awaited) else { return Ok(()) };
        let wait =
            Wait { site: self.wiring.site, cause: Cause::Lock(rank), lanes: self.wiring.lanes };
        engine.wait_for(wait, |exchange| Ok(awaited(exchange).is_none().then_some(())))
    }

    pub(super) fn await_admission(&self, rank: usize, cause: fn(usize) -> Cause) -> Result<()> {
        self.engine().wait_for(self.wait_on(rank, cause), |exchange| {
            Ok(self.dialogue(exchange, rank).confirm_admission().then_some(()))
        })
    }

    #[inline(never)]
    fn request_unlock(&self, rank: usize) -> Result<()> {
        self.reach(rank, Depth::Transfers)?;
        self.talk(rank, |dialogue| dialogue.request_unlock());
        self.flush(rank)
    }
}
