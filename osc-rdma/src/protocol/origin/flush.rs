//! Completes operations.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, SeqCst},
    fence,
};

use smallvec::SmallVec;

use super::{Except, Origin};
use crate::{
    btl::Posted,
    completion::{FlushLevel, RequestId, Stage},
    error::{Awaited, Result},
    peers::Peer,
    protocol::{state::Context, target::Dispatcher},
    sync::fence_after_lock,
    worker::Locked,
};

impl Origin {
    /// Completes the operations on one rank, and reports an error that has come back from one.
    #[inline(always)]
    pub(crate) fn flush(&self, rank: usize, peer: &Peer, level: FlushLevel) -> Result<()> {
        if peer.is_busy.load(Acquire) {
            self.flush_busy(rank, level)?;
        } else {
            self.serve_poller(level == FlushLevel::Remote && rank == self.table.rank);
        }
        self.after_flush(level);
        Ok(())
    }

    /// As [`Self::flush`], for all ranks.
    #[inline(always)]
    pub(crate) fn flush_all(&self, level: FlushLevel) -> Result<()> {
        if self.table.is_busy.load(Acquire) {
            self.flush_all_busy(level)?;
        } else {
            self.serve_poller(false);
        }
        self.after_flush(level);
        Ok(())
    }

    /// Does either of those if it takes no call, and returns whether it has.
    #[inline(always)]
    pub(crate) fn try_flush_at_once(&self, rank: Option<usize>, level: FlushLevel) -> bool {
        let is_done =
            rank.is_none_or(|rank| self.nearby(rank).is_some()) && self.count_idle_flush();
        if is_done {
            self.fence_mapped(level, false);
        }
        is_done
    }

    /// Counts a flush if it has nothing to wait for, and no progress to drive.
    #[inline(always)]
    pub(super) fn count_idle_flush(&self) -> bool {
        self.flushes_at_once.load(Relaxed)
            && !self.table.is_busy.load(Acquire)
            && self.serial.count_flush_unless_due()
    }

    /// As [`Self::flush`], but without the memory fence, for a caller that releases a lock or signal next.
    #[inline]
    pub(crate) fn await_operations(&self, rank: usize, level: FlushLevel) -> Result<()> {
        if self.table.peer(rank).is_busy.load(Acquire) {
            self.flush_busy(rank, level)
        } else {
            Ok(())
        }
    }

    /// As [`Self::await_operations`], for all ranks.
    #[inline]
    pub(crate) fn await_all_operations(&self, level: FlushLevel) -> Result<()> {
        if self.table.is_busy.load(Acquire) { self.flush_all_busy(level) } else { Ok(()) }
    }

    /// Whether all operations on a rank are locally complete. If not, and a request is named,
    /// [`Dispatcher::finished_request`] gives it once they are.
    #[inline]
    pub(crate) fn test_local(
        &self,
        rank: usize,
        peer: &Peer,
        request: Option<RequestId>,
    ) -> Result<Posted> {
        let is_complete = !peer.is_busy.load(Acquire) || self.test_busy(rank, request)?;
        if is_complete {
            self.after_flush(FlushLevel::Local);
        }
        Ok(if is_complete { Posted::Done } else { Posted::Pending })
    }

    #[inline(never)]
    fn test_busy(&self, rank: usize, request: Option<RequestId>) -> Result<bool> {
        self.worker.with(|locked| {
            locked.handler.check(self.slot)?;
            let mut context = self.context(locked, rank);
            let is_complete = context.is_locally_complete();
            match request {
                _ if is_complete => context.send_soon(),
                Some(request) => context.add_request(request),
                None => {}
            }
            Ok(is_complete)
        })
    }

    /// Makes this rank's stores visible, behind the operations that it has completed locally.
    #[inline]
    pub(crate) fn sync(&self) {
        self.complete_unflushed_at(Stage::LocallyComplete, Except::Nothing);
        self.serve_poller(true);
        self.count_polling_call();
        fence(SeqCst);
    }

    #[inline]
    fn after_flush(&self, level: FlushLevel) {
        self.fence_mapped(level, self.is_threaded());
        self.count_polling_call();
    }

    /// Completes mapped operations: no later load may pass their stores, or run ahead of their loads.
    #[inline(always)]
    fn fence_mapped(&self, level: FlushLevel, is_threaded: bool) {
        if level == FlushLevel::Remote && self.is_unfenced.load(Relaxed) {
            if !is_threaded {
                self.is_unfenced.store(false, Relaxed);
            }
            fence(SeqCst);
        }
        fence(Acquire);
    }

    /// Serves peers in a call that had nothing to wait for. The program may be polling its window, with naps
    /// in between. If that `is_likely`, the runtime gets a turn too, as it does from stock Open MPI.
    #[inline]
    fn serve_poller(&self, is_likely: bool) {
        let pool = &self.worker.pool;
        if !self.is_all_mapped && is_likely {
            self.worker.progress_eagerly();
            pool.take_break();
        } else if !pool.has_progress_threads() {
            pool.progress();
        }
    }

    /// Drives progress now and then, for a program that polls its window and so never waits here.
    #[inline]
    pub(crate) fn count_polling_call(&self) {
        if self.thread().is_due_for_break() {
            self.worker.pool.take_break();
        }
    }

    /// Has this thread's next fetch return with its result.
    #[inline]
    pub(crate) fn note_synchronisation(&self) {
        self.thread().recent.note_synchronisation();
    }

    /// Waits for the operations on a rank, and leaves their errors to the program's own flush.
    #[inline(never)]
    pub(super) fn await_quietly(&self, rank: usize, level: FlushLevel) -> Result<()> {
        self.await_flush(rank, level, |context| {
            // The program's own flush will find nothing to do, and so not end the run of operations.
            context.peer.while_away = 0;
            context.update_busy();
            Ok(())
        })
    }

    #[inline(never)]
    fn flush_busy(&self, rank: usize, level: FlushLevel) -> Result<()> {
        self.note_flush(level);
        self.await_flush(rank, level, |context| context.end_flush(level))
    }

    /// Even if it fails it is a full fence, which a copy by the kernel needs as much as a mapped write does.
    #[inline(always)]
    fn await_flush(
        &self,
        rank: usize,
        level: FlushLevel,
        end: impl Fn(&mut Context<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut flush = None;
        let outcome = self.wait_on(rank, Awaited::Completion(rank), |context| {
            let flush = flush.get_or_insert_with(|| context.begin_flush(level));
            if context.is_flushed(flush) { end(context).map(|()| true) } else { Ok(false) }
        });
        fence_after_lock();
        outcome
    }

    #[inline]
    fn note_flush(&self, level: FlushLevel) {
        if level == FlushLevel::Local {
            self.thread().recent.has_flushed_locally.store(true, Relaxed);
        }
    }

    /// As [`Self::flush_busy`], for all ranks.
    #[inline(never)]
    fn flush_all_busy(&self, level: FlushLevel) -> Result<()> {
        self.note_flush(level);
        // All are asked before any is waited for.
        let mut ahead = SmallVec::<[_; 16]>::new();
        self.worker.with(|Locked { network, handler }| {
            for index in 0..handler.windows[self.slot].active.len() {
                let mut context =
                    handler.context(network, handler.windows[self.slot].active[index]);
                let mut flush = context.begin_flush(level);
                if !context.is_flushed(&mut flush) {
                    ahead.push((context.peer.rank, flush));
                }
            }
            Ok(())
        })?;
        for (rank, mut flush) in ahead {
            self.wait(rank, Awaited::Completion(rank), self.interfaces, |context| {
                Ok(context.is_flushed(&mut flush))
            })?;
        }
        if level == FlushLevel::Ordered {
            return Ok(());
        }
        self.worker.with(|Locked { network, handler }| {
            fence_after_lock();
            handler.end_flush_all(network, self.slot, level)
        })
    }

    /// Whether there is something under way, and all of it ends at `rank`. A fetch ends here instead,
    /// perhaps in memory that other ranks will read.
    pub(crate) fn only_writes_to(&self, rank: usize) -> bool {
        let only_writes = |Locked { handler, .. }: &mut Locked<Dispatcher>| {
            let mut active =
                handler.windows[self.slot].active.iter().map(|&slot| &handler.peers[slot as usize]);
            Ok(active.all(|peer| {
                peer.rank == rank && !peer.outstanding.awaits_data() && !peer.has_queue()
            }))
        };
        self.table.is_busy.load(Acquire) && self.worker.with(only_writes).unwrap_or(false)
    }
}
