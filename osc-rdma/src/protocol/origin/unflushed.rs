//! Completes the [`Unflushed`] operations of a process, on whichever windows and workers they are.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{Mode, Origin};
use crate::{
    completion::{FlushLevel, Stage, Unflushed},
    error::{Awaited, Result},
    protocol::{
        state::{Flush, PeerState},
        target::Dispatcher,
    },
    wire::WindowId,
    worker::{
        Locked, Worker,
        pool::Pool,
        wait::{Turn, Waiter},
    },
};

/// Where the call itself is bound for. Nothing overtakes a message there, so only transfers have to be over.
#[derive(Clone, Copy)]
pub(crate) enum Except {
    Nothing,
    Window(WindowId),
    Peer(WindowId, usize),
}

impl Except {
    fn covers(self, window: WindowId, rank: usize) -> bool {
        match self {
            Self::Nothing => false,
            Self::Window(own) => own == window,
            Self::Peer(own, target) => (own, target) == (window, rank),
        }
    }
}

impl Origin {
    /// Completes the unflushed operations of this process, since a call is about to let another rank go on.
    /// The call itself sees to those on `own_target`, or on this whole window if it names none.
    #[inline]
    pub(crate) fn complete_unflushed(&self, own_target: Option<usize>) {
        let except = own_target.map_or(Except::Window(self.id), |rank| Except::Peer(self.id, rank));
        self.complete_unflushed_at(Stage::Issued, except);
    }

    /// As [`Self::complete_unflushed`], for a call that completes nothing by itself.
    #[inline]
    pub(crate) fn complete_all_unflushed(&self) {
        self.complete_unflushed_at(Stage::Issued, Except::Nothing);
    }

    #[inline(always)]
    pub(super) fn complete_unflushed_at(&self, stage: Stage, except: Except) {
        if self.unflushed.may_have(stage) {
            self.unflushed.complete(&self.worker.pool, stage, except);
        }
    }

    /// Keeps a flag or a read on a rank from overtaking the writes that would be complete on stock.
    #[inline]
    pub(super) fn follow_writes(&self, rank: usize, mode: Mode) {
        if self.unflushed.may_have(Stage::LocallyComplete) {
            self.follow_local_completion(rank, mode);
        }
        if self.thread().recent.has_nearby_writes_beside(self.id) && !mode.is_request {
            self.follow_other_windows();
        }
    }

    /// A request waits only where a local flush would have waited before it. Short requests are locally complete
    /// at once, and a batch of them to several targets must not take turns.
    #[cold]
    fn follow_local_completion(&self, rank: usize, mode: Mode) {
        let has_flushed_locally = &self.thread().recent.has_flushed_locally;
        if !mode.is_request || has_flushed_locally.load(Relaxed) {
            self.complete_unflushed_at(Stage::LocallyComplete, Except::Peer(self.id, rank));
            if !self.unflushed.may_have(Stage::LocallyComplete) {
                has_flushed_locally.store(false, Relaxed);
            }
        }
    }

    #[cold]
    fn follow_other_windows(&self) {
        self.complete_all_unflushed();
        self.thread().recent.forget_nearby_writes();
    }
}

impl Unflushed {
    /// Completes those of a stage. Their errors are left for their windows' own synchronisation.
    ///
    /// It does not drive the runtime, from within whose progress it may be called.
    #[cold]
    pub(crate) fn complete(&self, pool: &Pool<Dispatcher>, stage: Stage, except: Except) {
        if let (Stage::Issued, Except::Nothing) = (stage, except) {
            self.completions.fetch_add(1, Relaxed);
        }
        let workers = &self.workers[stage as usize];
        for (index, worker) in pool.workers().enumerate() {
            if workers.load(Relaxed) >> index & 1 == 1 {
                let when_none_is_left = || _ = workers.fetch_and(!(1 << index), Relaxed);
                // A worker that has stopped has nothing under way.
                _ = complete_on(pool, worker, stage, except, when_none_is_left);
            }
        }
    }
}

fn complete_on(
    pool: &Pool<Dispatcher>,
    worker: &Worker<Dispatcher>,
    stage: Stage,
    except: Except,
    when_none_is_left: impl Fn(),
) -> Result<()> {
    let unlist = |handler: &mut Dispatcher| {
        if unlist_flushed(handler, stage) {
            when_none_is_left();
        }
    };
    // Another thread may free a window meanwhile, so they go by its name.
    let mut ahead = SmallVec::<[_; 4]>::new();
    worker.with(|Locked { network, handler }| {
        unlist(handler);
        for index in 0..handler.queues.unflushed[stage as usize].len() {
            let slot = handler.queues.unflushed[stage as usize][index];
            let mut context = handler.context(network, slot);
            let (window, rank) = (context.window.table.id(), context.peer.rank);
            let level =
                if except.covers(window, rank) { FlushLevel::Ordered } else { FlushLevel::Remote };
            // What is queued for another host are requests, which stock would not have completed either.
            let mut flush = match context.window.table.peer(rank).control {
                Some(_) => context.begin_flush(level),
                None => Flush::of_what_has_left(level),
            };
            if !context.is_flushed(&mut flush) {
                ahead.push((window, rank, slot, flush));
            }
        }
        Ok(())
    })?;
    let mut waiter = Waiter::without_runtime(pool, worker);
    while let Some(&(window, rank, ..)) = ahead.first() {
        let turn = waiter.turn();
        let stall = match turn {
            Turn::Stalled(waited) => Some((waited, pool.runtime().describe_caller())),
            _ => None,
        };
        worker.with(|locked| {
            if let Some((waited, caller)) = stall {
                let details = format!(" that the program has not flushed{caller}");
                let failure = pool.report_stall(Awaited::Completion(rank), waited, details);
                if let Some((error, window)) = failure.zip(locked.handler.find_window(window)) {
                    locked.handler.fail_window(&mut locked.network, window, &error);
                }
            }
            locked.poll_once(locked.network.all_interfaces(), pool.runtime());
            let Locked { network, handler } = locked;
            ahead.retain(|(window, _, slot, flush)| {
                handler.find_window(*window).is_some_and(|window| handler.check(window).is_ok())
                    && !handler.context(network, *slot).is_flushed(flush)
            });
            network.push_all();
            if ahead.is_empty() {
                unlist(handler);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Takes the peers that have none any more off a stage's list, and returns whether that is empty.
fn unlist_flushed(handler: &mut Dispatcher, stage: Stage) -> bool {
    let Dispatcher { queues, peers, windows, .. } = handler;
    let list = &mut queues.unflushed[stage as usize];
    list.retain(|&slot| {
        let peer: &mut PeerState = &mut peers[slot as usize];
        if peer.is_idle() || windows[peer.window].failure.is_some() {
            peer.unflushed.clear();
        }
        peer.unflushed.listed &= peer.unflushed.stages | !stage.bit();
        peer.unflushed.listed & stage.bit() != 0
    });
    list.is_empty()
}
