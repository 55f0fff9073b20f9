//! Takes and releases locks, in a mapped control block or by messages. A call returns with its lock held.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::Origin;
use crate::{
    completion::{FlushLevel, Stage},
    control::Control,
    error::{Awaited, Result},
    locking::{Clock, LockMessage, LockMode, LockRequest, ROOT, Scope, Ticket, Writer},
    peers::Peer,
    protocol::{state::Context, target::locks},
    sync::fence_after_lock,
    worker::policy::Policy,
};

impl Origin {
    /// Takes a rank's lock. A call that `is_nested` in another lock passes a `lock_all` that waits, since
    /// that may be waiting for this very rank. Among threads it waits its turn: the other lock may be
    /// another thread's.
    #[inline]
    pub(crate) fn lock(
        &self,
        rank: usize,
        peer: &Peer,
        mode: LockMode,
        is_nested: bool,
    ) -> Result<()> {
        if self.try_lock(peer, mode) { Ok(()) } else { self.await_lock(rank, mode, is_nested) }
    }

    /// Takes a mapped lock if that needs no wait.
    #[inline(always)]
    pub(crate) fn try_lock(&self, peer: &Peer, mode: LockMode) -> bool {
        let own = self.table.rank;
        match (mode, peer.control, self.root) {
            (LockMode::Shared, Some(control), _) => {
                control.lock(Scope::Rank).try_acquire(mode, own)
            }
            (LockMode::Exclusive, Some(control), Some(root))
                if root.lock(Scope::Window).try_acquire(LockMode::Intent, own) =>
            {
                let holds = control.lock(Scope::Rank).try_acquire(mode, own);
                if !holds {
                    root.lock(Scope::Window).release(LockMode::Intent, own);
                }
                holds
            }
            _ => false,
        }
    }

    /// As [`Self::unlock`] if there is nothing to complete in this process, and returns whether it has.
    #[inline(always)]
    pub(crate) fn try_unlock(&self, peer: &Peer, mode: LockMode) -> bool {
        let (Some(control), Some(root)) = (peer.control, self.root) else { return false };
        let is_idle = !self.unflushed.may_have(Stage::Issued) && self.count_idle_flush();
        if is_idle {
            control.lock(Scope::Rank).release(mode, self.table.rank);
            if mode == LockMode::Exclusive {
                root.lock(Scope::Window).release(LockMode::Intent, self.table.rank);
            }
            fence_after_lock();
        }
        is_idle
    }

    #[inline(never)]
    fn await_lock(&self, rank: usize, mode: LockMode, is_nested: bool) -> Result<()> {
        let mut request = Request::new(self, rank, Scope::Rank, mode);
        if mode == LockMode::Shared {
            return request.wait(Awaited::Lock(rank));
        }
        let mut intent = Request::new(self, ROOT, Scope::Window, LockMode::Intent);
        intent.overtakes = is_nested && !self.is_threaded();
        let mut writer = Writer::default();
        self.spin_until(Awaited::Lock(rank), || {
            writer.poll(&mut intent, &mut request, self.clock())
        })
        .inspect_err(|_| [intent, request].iter_mut().for_each(Request::release))
    }

    /// Completes the operations on a rank, and releases its lock even if they have failed.
    #[inline]
    pub(crate) fn unlock(&self, rank: usize, peer: &Peer, mode: LockMode) -> Result<()> {
        let outcome = match peer.control {
            Some(control) => {
                let outcome = self.await_operations(rank, FlushLevel::Remote);
                control.lock(Scope::Rank).release(mode, self.table.rank);
                fence_after_lock();
                self.count_polling_call();
                outcome
            }
            None => self.unlock_by_message(rank, peer),
        };
        if mode == LockMode::Exclusive {
            self.release_window(LockMode::Intent);
        }
        outcome
    }

    /// With nothing to complete it waits for no answer, if a progress thread will see the message off.
    #[inline(never)]
    fn unlock_by_message(&self, rank: usize, peer: &Peer) -> Result<()> {
        let needs_flush = peer.is_busy.load(Acquire) || !self.worker.pool.has_progress_threads();
        let ordered = self.await_operations(rank, FlushLevel::Ordered);
        self.step(rank, |context| match needs_flush && context.window.failure.is_none() {
            true => locks::release_with_flush(context),
            false => locks::release(context, Scope::Rank, false),
        })?;
        ordered.and_then(|()| self.flush(rank, peer, FlushLevel::Remote))
    }

    /// Takes the window's lock, for `lock_all`.
    #[inline]
    pub(crate) fn lock_all(&self) -> Result<()> {
        let try_acquire =
            |root: Control| root.lock(Scope::Window).try_acquire(LockMode::Shared, self.table.rank);
        if self.root.is_some_and(try_acquire) {
            return Ok(());
        }
        Request::new(self, ROOT, Scope::Window, LockMode::Shared).wait(Awaited::LockAll)
    }

    /// Completes all operations, and releases the window's lock even if they have failed.
    #[inline]
    pub(crate) fn unlock_all(&self) -> Result<()> {
        let outcome = self.flush_all(FlushLevel::Remote);
        self.release_window(LockMode::Shared);
        outcome
    }

    #[inline]
    fn release_window(&self, mode: LockMode) {
        match self.root {
            Some(root) => root.lock(Scope::Window).release(mode, self.table.rank),
            None => self.release_by_message(ROOT, Scope::Window),
        }
    }

    /// Only a progress thread can answer a recall while the program computes.
    #[inline(never)]
    fn release_by_message(&self, owner: usize, scope: Scope) {
        let may_keep = scope == Scope::Window && self.worker.pool.has_progress_threads();
        // A worker that has stopped has no windows.
        _ = self.step(owner, |context| locks::release(context, scope, may_keep));
    }

    /// Who holds what a wait is for, as far as this rank can see, for the end of a sentence.
    pub(super) fn describe_holder(&self, what: Awaited) -> Option<String> {
        let describe = |control: Option<Control>, scope| control?.lock(scope).describe_holder();
        match what {
            Awaited::Lock(rank) => {
                describe(self.table.peer(rank).control, Scope::Rank).or_else(|| {
                    let root = self.root.filter(|root| root.lock(Scope::Window).has_readers());
                    describe(root, Scope::Window)
                })
            }
            Awaited::LockAll => describe(self.root, Scope::Window),
            _ => None,
        }
    }

    fn clock(&self) -> Clock {
        Clock { now: self.worker.pool.runtime().now(), patience: Policy::LOCK_PATIENCE }
    }
}

/// One call's request for one lock. In a window that has failed it may never be granted, and the wait says why.
struct Request<'a> {
    origin: &'a Origin,
    owner: usize,
    scope: Scope,
    mode: LockMode,
    /// The owner's, if it is mapped.
    control: Option<Control>,
    overtakes: bool,
    state: State,
}

enum State {
    Idle,
    /// For a mapped lock.
    Queued(Ticket),
    Holds,
    /// For any other: it lets this rank's hold go back first, or is a user of it.
    Yields,
    Asked,
}

impl<'a> Request<'a> {
    fn new(origin: &'a Origin, owner: usize, scope: Scope, mode: LockMode) -> Self {
        let control = origin.table.peer(owner).control;
        Self { origin, owner, scope, mode, control, overtakes: false, state: State::Idle }
    }

    #[inline(never)]
    fn wait(&mut self, what: Awaited) -> Result<()> {
        let origin = self.origin;
        self.ask();
        origin.spin_until(what, || self.is_granted(origin.clock())).inspect_err(|_| self.release())
    }
}

impl LockRequest for Request<'_> {
    fn ask(&mut self) {
        let Self { origin, owner, scope, mode, overtakes, .. } = *self;
        let Some(control) = &self.control else {
            let ask = |context: &mut Context<'_>| -> Result<_> {
                context.window.check()?;
                if !overtakes && !context.peer.locks.may_join(scope, || origin.clock()) {
                    return Ok(State::Yields);
                }
                locks::request(context, scope, mode);
                Ok(State::Asked)
            };
            self.state = origin.step(owner, ask).flatten().unwrap_or(State::Idle);
            return;
        };
        let (lock, own) = (control.lock(scope), origin.table.rank);
        if lock.try_acquire(mode, own) || overtakes && lock.try_overtake(mode, own) {
            self.state = State::Holds;
        } else {
            origin.table.lock_waits.own_requests.fetch_add(1, Relaxed);
            self.state = State::Queued(lock.join());
        }
    }

    fn is_granted(&mut self, clock: Clock) -> bool {
        let Self { origin, owner, scope, mode, .. } = *self;
        match (&mut self.state, &self.control) {
            (State::Queued(ticket), Some(control)) => {
                let lock = control.lock(scope);
                if lock.retry(ticket, mode, origin.table.rank, clock) {
                    self.state = State::Holds;
                    return true;
                }
                if lock.needs_recall(ticket) {
                    _ = origin
                        .step(owner, |context| locks::send(context, scope, LockMessage::Wanted));
                }
                false
            }
            (State::Yields, _) => {
                self.ask();
                false
            }
            (State::Asked, _) => origin
                .step(owner, |context| context.peer.locks.hold(scope).is_granted())
                .unwrap_or(false),
            (state, _) => matches!(state, State::Holds),
        }
    }

    fn release(&mut self) {
        let Self { origin, owner, scope, mode, .. } = *self;
        match (std::mem::replace(&mut self.state, State::Idle), &self.control) {
            (State::Queued(ticket), Some(control)) => control.lock(scope).cancel(ticket),
            (State::Holds, Some(control)) => control.lock(scope).release(mode, origin.table.rank),
            (State::Asked, _) => origin.release_by_message(owner, scope),
            _ => {}
        }
    }

    fn is_wanted(&mut self) -> bool {
        let Self { origin, owner, scope, .. } = *self;
        match &self.control {
            Some(control) => control.lock(scope).has_waiters(),
            None => origin
                .step(owner, |context| context.peer.locks.hold(scope).is_recalled())
                .unwrap_or(false),
        }
    }
}
