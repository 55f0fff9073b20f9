//! Operations that the program has not flushed, and that stock Open MPI would have completed by now.
//!
//! Stock completes an operation within a host in its call, sends one to another host ahead of the
//! next message, and takes a local flush for a full one. Programs count on that. Here such operations
//! stay under way until this rank does something by which another could learn of them.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::{
    context::{Context, Flush, PeerState},
    dispatch::Dispatcher,
    outstanding::FlushLevel,
};
use crate::{
    error::{Awaited, Result},
    platform::Runtime,
    wire::WindowId,
    worker::{
        Locked, Worker,
        pool::Pool,
        wait::{Turn, Waiter},
    },
};

/// How far the program has taken such operations.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    /// They complete before a message, a collective, or the end of any window's epoch. Writes within the host
    /// also complete before their thread's next flag or read on another window.
    Issued,
    /// They also complete before a read of any other target, or a short write to it, which may be a flag.
    LocallyComplete,
}

impl Stage {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// The unflushed operations of a process.
#[repr(align(128))]
pub(crate) struct Unflushed {
    /// For each stage, the workers that may have some, one bit each. A worker's bit changes under its lock.
    workers: [AtomicU64; 2],
    /// How often all of them have been completed, as for a message or a collective.
    completions: AtomicU64,
    runtime: Arc<dyn Runtime>,
}

/// The stages at which a peer has such operations, and those whose list it is in, one bit each.
///
/// A flush takes no peer off a list, so that a loop of operations and flushes writes nothing that is shared.
#[derive(Default)]
pub(super) struct Marks {
    stages: u8,
    listed: u8,
}

impl Marks {
    pub(super) fn clear(&mut self) {
        self.stages = 0;
    }
}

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

impl Context<'_> {
    /// Notes that the peer has operations at this stage.
    #[inline]
    pub(super) fn note_unflushed(&mut self, stage: Stage) {
        self.peer.unflushed.stages |= stage.bit();
        if self.peer.unflushed.listed & stage.bit() == 0 {
            self.list_unflushed(stage);
        }
    }

    /// Notes that the program may take what is under way for complete.
    #[inline]
    pub(super) fn note_local_completion(&mut self) {
        if !self.peer.is_idle() {
            self.note_unflushed(Stage::Issued);
            self.note_unflushed(Stage::LocallyComplete);
        }
    }

    #[cold]
    fn list_unflushed(&mut self, stage: Stage) {
        self.peer.unflushed.listed |= stage.bit();
        self.queues.unflushed[stage as usize].push(self.peer.key);
        let Unflushed { workers, runtime, .. } = &*self.window.unflushed;
        workers[stage as usize].fetch_or(1 << self.window.worker, Relaxed);
        runtime.watch_traffic();
    }
}

impl Unflushed {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { workers: Default::default(), completions: AtomicU64::new(0), runtime }
    }

    /// False if there are none at this stage.
    #[inline(always)]
    pub(crate) fn may_have(&self, stage: Stage) -> bool {
        self.workers[stage as usize].load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn completions(&self) -> u64 {
        self.completions.load(Relaxed)
    }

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
