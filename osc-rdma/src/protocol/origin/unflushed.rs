//! Completes the [`Unflushed`] operations of a process, on whichever windows and workers they are.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use crate::{
    error::{Awaited, Result},
    protocol::{
        state::{Flush, FlushLevel, PeerState, Stage, Unflushed},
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
            let key = handler.queues.unflushed[stage as usize][index];
            let mut context = handler.context(network, key);
            let (window, rank) = (context.window.table.id(), context.peer.rank);
            let level =
                if except.covers(window, rank) { FlushLevel::Ordered } else { FlushLevel::Remote };
            // What is queued for another host are requests, which stock would not have completed either.
            let mut flush = match context.window.table.peer(rank).control {
                Some(_) => context.begin_flush(level),
                None => Flush::of_what_has_left(level),
            };
            if !context.is_flushed(&mut flush) {
                ahead.push((window, rank, key, flush));
            }
        }
        Ok(())
    })?;
    let mut waiter = Waiter::without_runtime(pool, worker);
    while let Some(&(window, rank, ..)) = ahead.first() {
        let turn = waiter.turn();
        worker.with(|locked| {
            if let Turn::Stalled(waited) = turn {
                let details = " that the program has not flushed".into();
                let failure = pool.report_stall(Awaited::Completion(rank), waited, details);
                if let Some((error, window)) = failure.zip(locked.handler.find_window(window)) {
                    locked.handler.fail_window(&mut locked.network, window, &error);
                }
            }
            locked.poll_once(locked.network.all_interfaces(), pool.runtime());
            let Locked { network, handler } = locked;
            ahead.retain(|(window, _, key, flush)| {
                handler.find_window(*window).is_some_and(|window| handler.check(window).is_ok())
                    && !handler.context(network, *key).is_flushed(flush)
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
    list.retain(|&key| {
        let peer: &mut PeerState = &mut peers[key as usize];
        if peer.is_idle() || windows[peer.window].failure.is_some() {
            peer.unflushed.clear();
        }
        peer.unflushed.listed &= peer.unflushed.stages | !stage.bit();
        peer.unflushed.listed & stage.bit() != 0
    });
    list.is_empty()
}
