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
    peer::Permit,
};

/// A program that polls a window never waits in the engine, so one in so many of its calls takes a break.
const TICKS_PER_BREAK: u32 = 256;

impl Window {
    /// `MPI_Win_flush`.
    #[inline(always)]
    pub fn flush(&self, rank: usize) -> Result<()> {
        self.check_locked(rank)?;
        self.publish_stores();
        self.complete_one(rank, Depth::Remote)
    }

    /// `MPI_Win_flush_local`.
    #[inline(always)]
    pub fn flush_local(&self, rank: usize) -> Result<()> {
        self.check_locked(rank)?;
        self.complete_one(rank, Depth::Local)
    }

    /// `MPI_Win_flush_all`.
    #[inline(always)]
    pub fn flush_all(&self) -> Result<()> {
        self.check_passive("Win_flush_all")?;
        self.publish_stores();
        self.complete_all(Depth::Remote)
    }

    /// `MPI_Win_flush_local_all`.
    #[inline(always)]
    pub fn flush_local_all(&self) -> Result<()> {
        self.check_passive("Win_flush_local_all")?;
        self.complete_all(Depth::Local)
    }

    /// `MPI_Win_sync`.
    #[inline]
    pub fn sync(&self) -> Result<()> {
        self.tick();
        fence(SeqCst);
        Ok(())
    }

    #[inline(always)]
    fn check_locked(&self, target: usize) -> Result<()> {
        let peer = self.peer(target)?;
        let is_locked = self.epochs.access.load().is_lock_all()
            || !matches!(peer.permit.load(), Permit::None | Permit::Started);
        if is_locked { Ok(()) } else { Err(Error::NotLocked { target }) }
    }

    #[inline(always)]
    fn check_passive(&self, call: &'static str) -> Result<()> {
        match self.epochs.access.load() {
            Access::Locks | Access::LockAll | Access::LockAllUnchecked => Ok(()),
            other => Err(other.forbids(call)),
        }
    }

    /// Completes mapped operations: no later load may pass their stores.
    #[inline(always)]
    pub(super) fn publish_stores(&self) {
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

    /// Waits for the operations on one rank, and reports an error that has come back from it.
    #[inline(always)]
    pub(super) fn complete_one(&self, rank: usize, depth: Depth) -> Result<()> {
        let outcome = self.reach(rank, depth);
        fence(Acquire);
        self.tick();
        outcome
    }

    /// As [`Self::complete_one`], for all ranks at once.
    #[inline(always)]
    pub(super) fn complete_all(&self, depth: Depth) -> Result<()> {
        let outcome = if self.roster.busy.load(Acquire) { self.await_all(depth) } else { Ok(()) };
        fence(Acquire);
        self.tick();
        outcome
    }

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
        let mut goal = None;
        self.engine().wait_for(
            self.wait_on(&self.roster.peers[rank], Cause::Completion(rank)),
            |exchange| {
                let conversation = exchange.conversation(self.wiring.site, rank);
                let goal = *goal.get_or_insert_with(|| exchange.goal(conversation, depth));
                match (exchange.has_reached(goal), depth) {
                    (false, _) => Ok(None),
                    (true, Depth::Transfers) => Ok(Some(())),
                    (true, Depth::Local | Depth::Remote) => exchange.settle(conversation).map(Some),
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
