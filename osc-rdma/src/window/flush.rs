//! Completion: the four flushes, and what every closing call shares with them.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, SeqCst},
    fence,
};

use super::{Window, epoch::Access};
use crate::{
    Error, Result,
    engine::{Cause, Wait},
    exchange::Depth,
    peer::{Peer, Permit},
};

/// A program that polls a window never waits in the engine, so one in so many of its calls takes a break.
const TICKS_PER_BREAK: u32 = 256;

impl Window {
    /// `MPI_Win_flush`.
    #[inline(always)]
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.flush_one(rank, Depth::Remote)
    }

    /// `MPI_Win_flush_local`.
    #[inline(always)]
    pub fn flush_local(&self, rank: usize) -> Result<()> {
        self.flush_one(rank, Depth::Local)
    }

    /// `MPI_Win_flush_all`.
    #[inline(always)]
    pub fn flush_all(&self) -> Result<()> {
        self.flush_every("Win_flush_all", Depth::Remote)
    }

    /// `MPI_Win_flush_local_all`.
    #[inline(always)]
    pub fn flush_local_all(&self) -> Result<()> {
        self.flush_every("Win_flush_local_all", Depth::Local)
    }

    /// `MPI_Win_sync`.
    #[inline]
    pub fn sync(&self) -> Result<()> {
        self.tick();
        fence(SeqCst);
        Ok(())
    }

    #[inline(always)]
    fn flush_one(&self, target: usize, depth: Depth) -> Result<()> {
        let is_locked = |peer: &&Peer| {
            self.epochs.access.load().is_lock_all()
                || !matches!(peer.permit.load(), Permit::None | Permit::Started)
        };
        let Some(peer) = self.roster.peers.get(target).filter(is_locked) else {
            return self.not_locked(target);
        };
        if peer.busy.load(Acquire) {
            return self.flush_busy(Some(target), depth);
        }
        self.end_flush(depth);
        Ok(())
    }

    #[inline(always)]
    fn flush_every(&self, call: &'static str, depth: Depth) -> Result<()> {
        match self.epochs.access.load() {
            Access::Locks | Access::LockAll | Access::LockAllUnchecked => {}
            other => return Err(other.forbids(call)),
        }
        if self.roster.busy.load(Acquire) {
            return self.flush_busy(None, depth);
        }
        self.end_flush(depth);
        Ok(())
    }

    #[cold]
    fn not_locked(&self, target: usize) -> Result<()> {
        self.peer(target).and(Err(Error::NotLocked { target }))
    }

    #[inline(never)]
    fn flush_busy(&self, target: Option<usize>, depth: Depth) -> Result<()> {
        let outcome = match target {
            Some(rank) => self.await_one(rank, depth),
            None => self.await_all(depth),
        };
        self.end_flush(depth);
        outcome
    }

    #[inline(always)]
    fn end_flush(&self, depth: Depth) {
        if depth == Depth::Remote {
            self.publish_stores();
        }
        fence(Acquire);
        self.tick();
    }

    /// Completes mapped operations: no later load may pass their stores.
    #[inline(always)]
    fn publish_stores(&self) {
        // Among threads the flag may have been cleared by one whose fence did nothing for this core.
        if self.threaded || self.unfenced.load(Relaxed) {
            self.unfenced.store(false, Relaxed);
            fence(SeqCst);
        }
    }

    #[inline(always)]
    pub(super) fn tick(&self) {
        let ticks = self.ticks.load(Relaxed).wrapping_add(1);
        self.ticks.store(ticks, Relaxed);
        if ticks.is_multiple_of(TICKS_PER_BREAK) {
            self.engine().take_break();
        }
    }

    /// Waits for the operations on all ranks, and reports an error that has come back from one.
    #[inline(always)]
    pub(super) fn reach_all(&self, depth: Depth) -> Result<()> {
        if self.roster.busy.load(Acquire) { self.await_all(depth) } else { Ok(()) }
    }

    /// As [`Self::reach_all`], for one rank.
    #[inline(always)]
    pub(super) fn reach(&self, rank: usize, depth: Depth) -> Result<()> {
        if self.roster.peers[rank].busy.load(Acquire) {
            self.await_one(rank, depth)
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn await_one(&self, rank: usize, depth: Depth) -> Result<()> {
        let peer = &self.roster.peers[rank];
        let mut goal = None;
        self.engine().wait_for(
            self.wait_on(rank, Cause::Completion),
            #[inline(always)]
            |exchange| {
                let goal = match goal {
                    Some(goal) => goal,
                    None => {
                        *goal.insert(exchange.dialogue(self.wiring.site, rank, peer).goal(depth))
                    }
                };
                match (exchange.has_reached(goal), depth) {
                    (false, _) => Ok(None),
                    (true, Depth::Transfers) => Ok(Some(())),
                    (true, Depth::Local | Depth::Remote) => exchange.settle(goal, peer).map(Some),
                }
            },
        )
    }

    #[inline(never)]
    fn await_all(&self, depth: Depth) -> Result<()> {
        let (engine, site) = (self.engine(), self.wiring.site);
        for (rank, goal) in engine.with(|exchange| exchange.goals(site, depth)) {
            let wait = Wait { site, cause: Cause::Completion(rank), lanes: self.wiring.lanes };
            engine.wait_for(wait, |exchange| Ok(exchange.has_reached(goal).then_some(())))?;
        }
        if depth == Depth::Transfers {
            Ok(())
        } else {
            engine.with(|exchange| exchange.settle_all(site))
        }
    }
}
