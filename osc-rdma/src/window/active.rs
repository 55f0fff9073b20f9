//! Active-target epochs: fence, and post, start, complete and wait.
//!
//! A signal that ends an epoch must not show before the epoch's operations. If those are messages, it
//! travels behind them and the flush behind it, which saves waiting for the flush before sending it.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use spin::{Yield, mutex::SpinMutex};

use super::epoch::{Access, Epochs, TargetEpoch};
use crate::{
    completion::FlushLevel,
    control::{Control, Signal, barrier::Step},
    error::{Awaited, EpochState, Error, Result},
    protocol::Origin,
};

/// What the active-target calls of a window remember. One thread at a time changes it.
pub(super) struct ActiveState {
    /// This rank's own block, where its signals arrive.
    control: Control,
    /// The group of `start`.
    started: SpinMutex<Vec<usize>, Yield>,
    /// A bit for each rank: whether an odd number of its posts has been consumed.
    post_parity: Box<[AtomicU64]>,
    is_posted: AtomicBool,
    /// The completions that all exposure epochs so far are owed.
    completions: AtomicU64,
    barriers: AtomicU32,
}

impl ActiveState {
    pub(super) fn new(control: Control, ranks: usize) -> Self {
        let (started, is_posted, completions, barriers) = Default::default();
        let post_parity = (0..ranks.div_ceil(64)).map(|_| 0.into()).collect();
        Self { control, started, post_parity, is_posted, completions, barriers }
    }
}

/// The active-target calls of a window. An error that an operation caused still ends its epoch.
pub struct Active<'a> {
    pub(super) origin: &'a Origin,
    pub(super) epochs: &'a Epochs,
    pub(super) state: &'a ActiveState,
}

impl Active<'_> {
    /// `MPI_Win_fence`, with `MPI_MODE_NOSUCCEED` if `no_succeed`; no other assertion would save anything.
    pub fn fence(&self, no_succeed: bool) -> Result<()> {
        let Self { origin, epochs, .. } = self;
        self.check_posted("Win_fence", false)?;
        let after = match epochs.access.load() {
            Access::Started => return Err(Access::Started.forbids("Win_fence")),
            locked if locked.is_passive() => {
                epochs.tolerate(locked.forbids("Win_fence")).map(|()| locked)?
            }
            _ if no_succeed => Access::Closed,
            _ => Access::AfterFence,
        };
        origin.note_synchronisation();
        origin.complete_unflushed(None);
        // If only the rank that gets the barrier's first signal has been written to, it shares that message.
        let mut steps_done = 0;
        if let Some(&Step::Signal { to, round }) = origin.table.barrier.first()
            && origin.only_writes_to(to as usize)
        {
            let signal = Signal::Arrive { round, barrier: self.next_barrier() };
            origin.signal_behind(to as usize, signal, false)?;
            steps_done = 1;
        }
        let completed = origin.await_all_operations(FlushLevel::Remote);
        self.barrier(steps_done)?;
        epochs.access.store(after);
        completed
    }

    /// `MPI_Win_post`.
    pub fn post(&self, origins: &[usize], no_check: bool) -> Result<()> {
        let Self { origin, epochs, state } = self;
        self.check_posted("Win_post", false)?;
        if epochs.access.load() == Access::Fence {
            return Err(Access::Fence.forbids("Win_post"));
        }
        self.check_ranks(origins)?;
        origin.complete_all_unflushed();
        state.is_posted.store(true, Relaxed);
        state.completions.store(state.completions.load(Relaxed) + origins.len() as u64, Relaxed);
        if no_check {
            return Ok(());
        }
        origins.iter().try_for_each(|&rank| origin.announce(rank, Signal::Post))
    }

    /// `MPI_Win_start`. It waits for the targets' posts, as stock Open MPI does.
    pub fn start(&self, targets: &[usize], no_check: bool) -> Result<()> {
        self.epochs.check_no_access("Win_start")?;
        self.check_ranks(targets)?;
        self.origin.note_synchronisation();
        self.epochs.access.store(Access::Started);
        targets.clone_into(&mut self.state.started.lock());
        for &rank in targets {
            self.epochs.targets[rank].store(TargetEpoch::Started);
            if !no_check {
                self.await_post(rank)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn await_post(&self, rank: usize) -> Result<()> {
        let Self { origin, state, .. } = self;
        let (consumed, bit) = (&state.post_parity[rank / 64], 1 << (rank % 64));
        consumed.store(consumed.load(Relaxed) ^ bit, Relaxed);
        let (parity, signals) = (consumed.load(Relaxed) & bit != 0, state.control.signals());
        origin.spin_until(Awaited::Post(rank), || signals.post_parity(rank) == parity)
    }

    /// `MPI_Win_complete`.
    pub fn complete(&self) -> Result<()> {
        let Self { origin, epochs, state } = self;
        match epochs.access.load() {
            Access::Started => epochs.access.store(Access::Closed),
            other => return Err(other.forbids("Win_complete")),
        }
        origin.complete_unflushed(None);
        // Taken out, since no lock may be held across a wait, and put back for its capacity.
        let targets = std::mem::take(&mut *state.started.lock());
        let mut outcome = Ok(());
        for &rank in &targets {
            epochs.targets[rank].store(TargetEpoch::None);
            outcome = outcome.and(origin.signal_behind(rank, Signal::Complete, false));
        }
        *state.started.lock() = targets;
        outcome.and(origin.await_all_operations(FlushLevel::Remote))
    }

    /// `MPI_Win_wait`.
    pub fn wait(&self) -> Result<()> {
        self.check_posted("Win_wait", true)?;
        self.origin.spin_until(Awaited::Complete, || self.end_exposure())
    }

    /// `MPI_Win_test`.
    pub fn test(&self) -> Result<bool> {
        self.check_posted("Win_test", true)?;
        self.origin.poll_signals()?;
        Ok(self.end_exposure() || self.origin.take_break().map(|()| false)?)
    }

    /// Ends the exposure epoch if all its origins have completed.
    #[inline]
    fn end_exposure(&self) -> bool {
        let state = self.state;
        let is_over = state.control.signals().completions() >= state.completions.load(Relaxed);
        if is_over {
            state.is_posted.store(false, Relaxed);
        }
        is_over
    }

    /// Fails unless an exposure epoch is open, or unless none is.
    #[inline]
    pub(super) fn check_posted(&self, call: &'static str, expected: bool) -> Result<()> {
        let state = if expected { EpochState::NotPosted } else { EpochState::Posted };
        let is_as_expected = self.state.is_posted.load(Relaxed) == expected;
        if is_as_expected { Ok(()) } else { Err(Error::WrongEpoch { call, state }) }
    }

    fn check_ranks(&self, ranks: &[usize]) -> Result<()> {
        ranks.iter().try_for_each(|&rank| self.origin.peer(rank).map(drop))
    }

    fn next_barrier(&self) -> u32 {
        self.state.barriers.load(Relaxed).wrapping_add(1)
    }

    /// A barrier, of whose steps some are done already.
    ///
    /// A rank leaves only when every signal meant for it has come, so it may then free its block.
    pub(super) fn barrier(&self, steps_done: usize) -> Result<()> {
        let Self { origin, state, .. } = self;
        let (barrier, signals) = (self.next_barrier(), state.control.signals());
        state.barriers.store(barrier, Relaxed);
        for &step in &origin.table.barrier[steps_done..] {
            match step {
                Step::Signal { to, round } => {
                    origin.announce(to as usize, Signal::Arrive { round, barrier })?
                }
                Step::Await { from, round } => {
                    let what = Awaited::Barrier(from as usize);
                    origin.spin_until(what, || signals.has_arrived(round, barrier))?
                }
            }
        }
        Ok(())
    }
}
