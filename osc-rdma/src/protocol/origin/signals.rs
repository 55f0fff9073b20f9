//! Signals and locks, in a mapped control block or by messages.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::Origin;
use crate::{
    control::{Control, LockMode, Signal},
    error::{Awaited, Result},
    protocol::{
        dispatch::{self, Dispatcher, LockTicket},
        outstanding::FlushLevel,
        synchronisation,
        thread::PendingLock,
    },
    wire::Command,
    worker::{Locked, Worker, policy::Policy},
};

impl Origin {
    /// Signals a rank at once, in no order with operations.
    #[inline]
    pub(crate) fn announce(&self, rank: usize, signal: Signal) -> Result<()> {
        let Some(control) = self.table.peer(rank).control else {
            return self.step(rank, |context| synchronisation::announce(context, signal));
        };
        control.signals().raise(signal, self.table.rank);
        Ok(())
    }

    /// Signals a rank behind all operations on it. Unless it `pushes`, the signal leaves with the next flush.
    #[inline]
    pub(crate) fn signal_behind(&self, rank: usize, signal: Signal, pushes: bool) -> Result<()> {
        self.burst.end();
        let peer = self.table.peer(rank);
        // A notification is an operation, so the next flush has to cover it.
        if !peer.is_busy.load(Acquire) && (peer.control.is_some() || !pushes) {
            return self.announce(rank, signal);
        }
        self.await_operations(rank, FlushLevel::Ordered)?;
        self.step(rank, |context| {
            synchronisation::signal(context, signal);
            if pushes {
                context.endpoint.push();
            }
        })
    }

    /// Asks a rank how many notification counters it has.
    pub(crate) fn ask_for_counters(&self, rank: usize) -> Result<usize> {
        let (mut answer, mut answered_at) = ([0], None);
        self.wait_on(rank, Awaited::Completion(rank), |context| {
            // SAFETY: the wait lasts until the reply has come or the window has failed.
            let ask = || unsafe { context.request(Command::CountersRequest, &[], &mut answer) };
            let point = *answered_at.get_or_insert_with(ask);
            Ok(context.peer.outstanding.has_reached(point))
        })?;
        Ok(answer[0].into())
    }

    /// Lets in an origin that uses [`Self::request_start`].
    pub(crate) fn post(&self, rank: usize) -> Result<()> {
        self.step(rank, dispatch::post)
    }

    /// Has the target defer what follows until it has posted. Unless the start is lazy, waits for that.
    pub(crate) fn request_start(&self, rank: usize, is_lazy: bool) -> Result<()> {
        self.step(rank, |context| synchronisation::open_epoch(context, Command::Start))?;
        if is_lazy { Ok(()) } else { self.await_grant(rank, Awaited::Post(rank)) }
    }

    /// Ends the epoch of [`Self::request_start`], behind all operations. The next flush sends it.
    pub(crate) fn request_complete(&self, rank: usize) -> Result<()> {
        self.close_epoch(rank, Command::Signal(Signal::Complete))
    }

    /// Gives back the lock of [`Self::request_lock`], behind all operations. The next flush sends it.
    pub(crate) fn request_unlock(&self, rank: usize) -> Result<()> {
        self.close_epoch(rank, Command::Unlock)
    }

    /// It does so even if the window has failed, so that no ticket is left at the target.
    fn close_epoch(&self, rank: usize, command: Command) -> Result<()> {
        let ordered = self.await_operations(rank, FlushLevel::Ordered);
        ordered.and(self.step(rank, |context| synchronisation::close_epoch(context, command)))
    }

    /// As [`Self::request_unlock`], for every lock that `lock_all` has asked for.
    pub(crate) fn request_unlock_all(&self) -> Result<()> {
        let ordered = self.await_all_operations(FlushLevel::Ordered);
        if self.signal_interfaces.is_empty() {
            return ordered;
        }
        ordered.and(self.worker.with(|Locked { network, handler }| {
            while let Some(key) = handler.windows[self.key].locked_by_lock_all.pop() {
                synchronisation::close_epoch(&mut handler.context(network, key), Command::Unlock);
            }
            Ok(())
        }))
    }

    /// Asks a rank for its lock by a message. A lazy lock is not waited for, until this thread's next.
    pub(crate) fn request_lock(&self, rank: usize, mode: LockMode, is_lazy: bool) -> Result<()> {
        let number = self.step(rank, |context| {
            synchronisation::request_lock(context, mode);
            context.peer.lock_requests
        })?;
        if is_lazy {
            let (worker, window) = (self.worker.index, self.table.peer(self.table.rank).window);
            self.thread().set_lazy_lock(PendingLock { worker, window, rank, number });
            return Ok(());
        }
        // The unlock follows the request, so the target releases the lock as soon as it grants it.
        self.await_grant(rank, Awaited::Lock(rank)).inspect_err(|_| {
            if mode != LockMode::All {
                _ = self.request_unlock(rank);
            }
        })
    }

    /// Waits until the lock or start that a rank was asked for is granted.
    fn await_grant(&self, rank: usize, what: Awaited) -> Result<()> {
        self.wait_on(rank, what, |context| Ok(context.is_granted()))
    }

    /// Waits for the lock that this thread last asked for, in any window. Programs that all lock in one
    /// order expect no deadlock, so a new lock must not overtake it.
    #[inline]
    pub(crate) fn await_lazy_lock(&self) -> Result<()> {
        self.thread().take_lazy_lock().map_or(Ok(()), |lock| self.await_earlier_lock(lock))
    }

    #[inline(never)]
    fn await_earlier_lock(&self, lock: PendingLock) -> Result<()> {
        let worker: &Worker<_> =
            self.worker.pool.workers().nth(lock.worker).expect("a worker stays");
        let is_settled = |Locked { network, handler }: &mut Locked<Dispatcher>| {
            let alive =
                handler.find_window(lock.window).filter(|&window| handler.check(window).is_ok());
            let Some(window) = alive else { return Ok(true) };
            let key = handler.windows[window].table.peer(lock.rank).state.load(Relaxed) - 1;
            let mut context = handler.context(network, key);
            Ok(context.peer.lock_requests != lock.number || context.is_granted())
        };
        self.spin_until(Awaited::Lock(lock.rank), || {
            worker.progress();
            worker.with(is_settled).unwrap_or(true)
        })
    }

    /// Takes the lock in a mapped control block.
    #[inline]
    pub(crate) fn acquire(&self, rank: usize, control: Control, mode: LockMode) -> Result<()> {
        let mut ticket = control.lock().request(mode);
        if !control.lock().try_acquire(&mut ticket) {
            self.await_ticket(rank, LockTicket { window: self.key, control, mode, ticket })?;
        }
        control.lock().note_holder(self.table.rank);
        Ok(())
    }

    #[inline(never)]
    fn await_ticket(&self, rank: usize, mut queued: LockTicket) -> Result<()> {
        self.table.lock_waits.own_requests.fetch_add(1, Relaxed);
        let (runtime, LockTicket { control, ticket, .. }) =
            (self.worker.pool.runtime(), &mut queued);
        let is_held = || control.lock().retry(ticket, runtime.now(), Policy::LOCK_PATIENCE);
        self.spin_until(Awaited::Lock(rank), is_held).inspect_err(|_| {
            // The tickets behind this one could never have their turn.
            _ = self.worker.with(|locked| {
                locked.handler.abandoned.push(queued);
                self.context(locked, rank).endpoint.start_send_timer();
                Ok(())
            });
        })
    }
}
