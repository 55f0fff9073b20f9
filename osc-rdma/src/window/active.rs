//! Active-target epochs: fence, and post, start, complete and wait.
//!
//! A signal that ends an epoch must not show before the epoch's operations. If those are messages, it
//! travels behind them and the flush behind it, which saves waiting for the flush before sending it.
//!
//! Across a fabric no post is sent. The origin goes ahead, and the target keeps what comes before its
//! post, so that a short epoch is one round trip.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::{Window, epoch::Access};
use crate::{Result, btl::Reach, control::Signal, engine::Cause, exchange::Depth, peer::Permit};

impl Window {
    /// `MPI_Win_fence`, with `MPI_MODE_NOSUCCEED` if `no_succeed`; no other assertion would save anything.
    /// An error that an operation caused still ends the epoch, on all ranks.
    pub fn fence(&self, no_succeed: bool) -> Result<()> {
        if self.epochs.access.load() != Access::Fence {
            self.epochs.check_no_access("Win_fence")?;
        }
        self.epochs.check_posted("Win_fence", false)?;
        let next = (self.rank + 1) % self.roster.peers.len();
        let can_ride = next != self.rank
            && self.roster.busy.load(Acquire)
            && self.engine().with(|exchange| exchange.only_writes_to(self.wiring.site, next));
        if can_ride {
            self.signal_behind(next, Signal::Arrive { round: 0, barrier: self.next_barrier() })?;
        }
        let completed = self.reach_all(Depth::Remote);
        self.barrier(can_ride.into())?;
        self.epochs.access.store(if no_succeed { Access::Closed } else { Access::AfterFence });
        completed
    }

    /// `MPI_Win_post`.
    pub fn post(&self, origins: &[usize], no_check: bool) -> Result<()> {
        let epochs = &self.epochs;
        epochs.check_posted("Win_post", false)?;
        if epochs.access.load() == Access::Fence {
            return Err(Access::Fence.forbids("Win_post"));
        }
        self.check_ranks(origins)?;
        epochs.is_posted.store(true, Relaxed);
        epochs.completions.store(epochs.completions.load(Relaxed) + origins.len() as u64, Relaxed);
        if no_check {
            return Ok(());
        }
        for &rank in origins {
            if self.is_across_fabric(rank) {
                self.talk(rank, |dialogue| dialogue.post());
            } else {
                self.announce(rank, Signal::Post);
            }
        }
        Ok(())
    }

    /// `MPI_Win_start`. It waits for the posts of the targets that share memory with this rank.
    pub fn start(&self, targets: &[usize], no_check: bool) -> Result<()> {
        self.epochs.check_no_access("Win_start")?;
        self.check_ranks(targets)?;
        self.epochs.access.store(Access::Started);
        targets.clone_into(&mut self.epochs.targets.lock());
        for &rank in targets {
            self.roster.peers[rank].permit.store(Permit::Started);
            if !no_check {
                self.start_on(rank)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn start_on(&self, rank: usize) -> Result<()> {
        if self.is_across_fabric(rank) {
            self.talk(rank, |dialogue| dialogue.request_start());
            return if self.is_in_view(rank) {
                self.await_admission(rank, Cause::Post)
            } else {
                Ok(())
            };
        }
        let (taken, signals) =
            (&self.roster.peers[rank].post_parity, self.storage.control.signals());
        let parity = !taken.load(Relaxed);
        taken.store(parity, Relaxed);
        self.spin_until(Cause::Post(rank), || signals.post_parity(rank) == parity)
    }

    /// Two ranks always answer this alike of each other.
    #[inline]
    fn is_across_fabric(&self, rank: usize) -> bool {
        self.wiring.registry(&self.roster.peers[rank]).reach == Reach::Anywhere
    }

    /// `MPI_Win_complete`. An error that an operation caused still ends the epoch.
    pub fn complete(&self) -> Result<()> {
        match self.epochs.access.load() {
            Access::Started => self.epochs.access.store(Access::Closed),
            other => return Err(other.forbids("Win_complete")),
        }
        // Taken out, since no lock may be held across a wait, and put back for its capacity.
        let targets = std::mem::take(&mut *self.epochs.targets.lock());
        let mut outcome = Ok(());
        for &rank in &targets {
            self.roster.peers[rank].permit.store(Permit::None);
            outcome = outcome.and(self.complete_on(rank));
        }
        *self.epochs.targets.lock() = targets;
        outcome.and(self.reach_all(Depth::Remote))
    }

    #[inline]
    fn complete_on(&self, rank: usize) -> Result<()> {
        if self.is_across_fabric(rank) {
            self.reach(rank, Depth::Transfers)?;
            self.talk(rank, |dialogue| dialogue.request_complete());
            return Ok(());
        }
        self.signal_behind(rank, Signal::Complete)
    }

    /// `MPI_Win_wait`.
    pub fn wait(&self) -> Result<()> {
        self.epochs.check_posted("Win_wait", true)?;
        self.spin_until(Cause::Complete, || self.end_exposure())
    }

    /// `MPI_Win_test`.
    pub fn test(&self) -> Result<bool> {
        self.epochs.check_posted("Win_test", true)?;
        self.engine().poll(self.wiring.signal_lanes);
        if self.end_exposure() {
            return Ok(true);
        }
        self.engine().take_break();
        self.engine().with(|exchange| exchange.check(self.wiring.site))?;
        Ok(false)
    }

    /// Ends the exposure epoch if all its origins have completed.
    #[inline]
    fn end_exposure(&self) -> bool {
        let is_over =
            self.storage.control.signals().completions() >= self.epochs.completions.load(Relaxed);
        if is_over {
            self.epochs.is_posted.store(false, Relaxed);
        }
        is_over
    }

    fn check_ranks(&self, ranks: &[usize]) -> Result<()> {
        ranks.iter().try_for_each(|&rank| self.peer(rank).map(drop))
    }

    fn next_barrier(&self) -> u32 {
        self.epochs.barriers.load(Relaxed).wrapping_add(1)
    }

    /// A dissemination barrier, of whose rounds the first `rounds_sent` have been signalled already.
    ///
    /// A rank leaves only when every signal meant for it has come, so it may then free its block.
    pub(super) fn barrier(&self, rounds_sent: u8) -> Result<()> {
        let (ranks, barrier) = (self.roster.peers.len(), self.next_barrier());
        self.epochs.barriers.store(barrier, Relaxed);
        let signals = self.storage.control.signals();
        let wrap = |rank: usize| if rank < ranks { rank } else { rank - ranks };
        for round in 0..ranks.next_power_of_two().ilog2() as u8 {
            let distance = 1 << round;
            if round >= rounds_sent {
                self.announce(wrap(self.rank + distance), Signal::Arrive { round, barrier });
            }
            let sender = wrap(self.rank + ranks - distance);
            self.spin_until(Cause::Barrier(sender), || signals.has_arrived(round, barrier))?;
        }
        Ok(())
    }

    /// Signals a rank at once, in no order with operations.
    #[inline]
    fn announce(&self, rank: usize, signal: Signal) {
        match self.roster.peers[rank].near {
            Some(near) => near.control.signals().raise(signal, self.rank),
            None => self.talk(rank, |dialogue| dialogue.announce(signal)),
        }
    }

    /// Signals a rank behind all operations on it. The caller has to complete them remotely.
    #[inline]
    fn signal_behind(&self, rank: usize, signal: Signal) -> Result<()> {
        if self.roster.peers[rank].busy.load(Acquire) {
            self.reach(rank, Depth::Transfers)?;
            self.talk(rank, |dialogue| dialogue.signal(signal));
        } else {
            self.announce(rank, signal);
        }
        Ok(())
    }
}
