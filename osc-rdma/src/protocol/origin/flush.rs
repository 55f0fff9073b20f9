//! Completes operations.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, SeqCst},
    fence,
};

use smallvec::SmallVec;

use super::{Except, Mode, Origin};
use crate::{
    btl::Posted,
    error::{Awaited, Result},
    protocol::{
        state::{FlushLevel, Peer, RequestId, Stage},
        target::Dispatcher,
    },
    worker::Locked,
};

impl Origin {
    /// Completes the operations on one rank, and reports an error that has come back from one.
    #[inline(always)]
    pub(crate) fn flush(&self, rank: usize, peer: &Peer, level: FlushLevel) -> Result<()> {
        if peer.is_busy.load(Acquire) {
            self.note_flush(level);
            self.flush_busy(rank, level).inspect_err(|_| self.after_failed_flush(level))?;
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
            self.note_flush(level);
            self.flush_all_busy(level).inspect_err(|_| self.after_failed_flush(level))?;
        } else {
            self.serve_poller(false);
        }
        self.after_flush(level);
        Ok(())
    }

    #[inline]
    fn note_flush(&self, level: FlushLevel) {
        if level == FlushLevel::Local {
            self.thread().has_flushed_locally.store(true, Relaxed);
        }
    }

    /// One operation's error leaves the others complete.
    #[cold]
    fn after_failed_flush(&self, level: FlushLevel) {
        self.after_flush(level);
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
            locked.handler.check(self.key)?;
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
        if self.unflushed.may_have(Stage::LocallyComplete) {
            self.unflushed.complete(&self.worker.pool, Stage::LocallyComplete, Except::Nothing);
        }
        self.serve_poller(true);
        self.count_polling_call();
        fence(SeqCst);
    }

    /// Completes the unflushed operations of this process, since a call is about to let another rank go on.
    /// The call itself sees to those on `own_target`, or on this whole window if it names none.
    #[inline]
    pub(crate) fn complete_unflushed(&self, own_target: Option<usize>) {
        if self.unflushed.may_have(Stage::Issued) {
            let except =
                own_target.map_or(Except::Window(self.id), |rank| Except::Peer(self.id, rank));
            self.unflushed.complete(&self.worker.pool, Stage::Issued, except);
        }
    }

    /// As [`Self::complete_unflushed`], for a call that completes nothing by itself.
    #[inline]
    pub(crate) fn complete_all_unflushed(&self) {
        if self.unflushed.may_have(Stage::Issued) {
            self.unflushed.complete(&self.worker.pool, Stage::Issued, Except::Nothing);
        }
    }

    /// Keeps a flag or a read on a rank from overtaking the writes that would be complete on stock.
    #[inline]
    pub(super) fn follow_writes(&self, rank: usize, mode: Mode) {
        if self.unflushed.may_have(Stage::LocallyComplete) {
            self.follow_local_completion(rank, mode);
        }
        if self.thread().has_nearby_writes_beside(self.id) && !mode.is_request {
            self.follow_other_windows();
        }
    }

    /// A request waits only where a local flush would have waited before it. Short requests are locally complete
    /// at once, and a batch of them to several targets must not take turns.
    #[cold]
    fn follow_local_completion(&self, rank: usize, mode: Mode) {
        let has_flushed_locally = &self.thread().has_flushed_locally;
        if !mode.is_request || has_flushed_locally.load(Relaxed) {
            let except = Except::Peer(self.id, rank);
            self.unflushed.complete(&self.worker.pool, Stage::LocallyComplete, except);
            if !self.unflushed.may_have(Stage::LocallyComplete) {
                has_flushed_locally.store(false, Relaxed);
            }
        }
    }

    #[cold]
    fn follow_other_windows(&self) {
        self.complete_all_unflushed();
        self.thread().forget_nearby_writes();
    }

    /// Completes mapped operations: no later load may pass their stores, or run ahead of their loads.
    #[inline]
    fn after_flush(&self, level: FlushLevel) {
        if level == FlushLevel::Remote && self.is_unfenced.load(Relaxed) {
            if !self.is_threaded() {
                self.is_unfenced.store(false, Relaxed);
            }
            fence(SeqCst);
        }
        fence(Acquire);
        self.count_polling_call();
    }

    /// Serves peers in a call that had nothing to wait for. The program may be polling its window, with naps
    /// in between. If that `is_likely`, the runtime gets a turn too, as it does from stock Open MPI.
    #[inline]
    fn serve_poller(&self, is_likely: bool) {
        let pool = &self.worker.pool;
        if !self.is_all_mapped && is_likely {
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
        self.thread().note_synchronisation();
    }

    /// Waits for the operations on a rank, and leaves their errors to the program's own flush.
    #[inline(never)]
    pub(super) fn await_quietly(&self, rank: usize, level: FlushLevel) -> Result<()> {
        let mut flush = None;
        self.wait_on(rank, Awaited::Completion(rank), |context| {
            let flush = flush.get_or_insert_with(|| context.begin_flush(level));
            let is_flushed = context.is_flushed(flush);
            if is_flushed {
                context.update_busy();
            }
            Ok(is_flushed)
        })
    }

    #[inline(never)]
    fn flush_busy(&self, rank: usize, level: FlushLevel) -> Result<()> {
        let mut flush = None;
        self.wait_on(rank, Awaited::Completion(rank), |context| {
            let flush = flush.get_or_insert_with(|| context.begin_flush(level));
            if context.is_flushed(flush) {
                context.end_flush(level).map(|()| true)
            } else {
                Ok(false)
            }
        })
    }

    #[inline(never)]
    fn flush_all_busy(&self, level: FlushLevel) -> Result<()> {
        // All are asked before any is waited for.
        let mut ahead = SmallVec::<[_; 16]>::new();
        self.worker.with(|Locked { network, handler }| {
            for index in 0..handler.windows[self.key].active.len() {
                let mut context = handler.context(network, handler.windows[self.key].active[index]);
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
        self.worker
            .with(|Locked { network, handler }| handler.end_flush_all(network, self.key, level))
    }

    /// Whether there is something under way, and all of it ends at `rank`. A fetch ends here instead,
    /// perhaps in memory that other ranks will read.
    pub(crate) fn only_writes_to(&self, rank: usize) -> bool {
        let only_writes = |Locked { handler, .. }: &mut Locked<Dispatcher>| {
            let mut active =
                handler.windows[self.key].active.iter().map(|&key| &handler.peers[key as usize]);
            Ok(active.all(|peer| {
                peer.rank == rank && !peer.outstanding.awaits_data() && !peer.has_queue()
            }))
        };
        self.table.is_busy.load(Acquire) && self.worker.with(only_writes).unwrap_or(false)
    }
}
