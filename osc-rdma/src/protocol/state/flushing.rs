//! How far an origin's operations on one peer are complete.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::context::Context;
use crate::{
    completion::{Counters, FlushLevel, RequestId, Stage, Unflushed},
    error::Result,
};

/// A flush of one peer: first the queue has to get this far, and then the counters.
#[derive(Clone, Copy)]
pub(crate) struct Flush {
    level: FlushLevel,
    dequeued: u64,
    counters: Option<Counters>,
}

impl Flush {
    /// One that does not wait for the queue.
    pub(crate) fn of_what_has_left(level: FlushLevel) -> Self {
        Self { level, dequeued: 0, counters: None }
    }
}

impl Context<'_> {
    pub(crate) fn has_dequeued(&self, count: u64) -> bool {
        self.peer.queue.dequeued >= count
    }

    /// Starts to flush all that has been issued so far.
    #[inline]
    pub(crate) fn begin_flush(&self, level: FlushLevel) -> Flush {
        Flush { level, dequeued: self.peer.queue.end(), counters: None }
    }

    /// Whether a flush is over. If not, what it waits for has been asked for.
    #[inline]
    pub(crate) fn is_flushed(&mut self, flush: &mut Flush) -> bool {
        let counters = match flush.counters {
            Some(counters) => counters,
            None if !self.has_dequeued(flush.dequeued) => return false,
            None => {
                if flush.level == FlushLevel::Remote {
                    self.confirm();
                }
                // Then the transfers in its way are another window's.
                if self.endpoint.state.transfers.are_under_way()
                    && !self.peer.outstanding.has_transfers()
                {
                    self.endpoint.throttle();
                }
                *flush.counters.insert(self.peer.outstanding.counters(flush.level))
            }
        };
        self.peer.outstanding.has_reached(counters)
    }

    /// Ends a flush: reports an error that has come back, and lets the next flush skip an idle peer.
    #[inline]
    pub(crate) fn end_flush(&mut self, level: FlushLevel) -> Result<()> {
        match level {
            FlushLevel::Ordered => return Ok(()),
            FlushLevel::Local => self.send_soon(),
            FlushLevel::Remote => {}
        }
        self.peer.while_away = 0;
        if self.window.has_many_peers() && self.peer.is_idle() {
            self.peer.shrink();
        }
        let outcome = self.peer.outstanding.report();
        self.update_busy();
        outcome
    }

    /// Lets the next flush skip this peer, if it would have nothing to wait for or to report.
    #[inline]
    pub(crate) fn update_busy(&mut self) {
        let is_busy = !self.peer.is_idle() || self.peer.outstanding.has_error();
        if !is_busy {
            self.peer.unflushed.clear();
        }
        self.window.table.peer(self.peer.rank).is_busy.store(is_busy, Release);
    }

    /// Sees to it that locally complete operations leave even if the application now computes.
    ///
    /// This is Nagle's rule. A lone one leaves at once, and takes along the flush that is likely to
    /// follow. While that is unanswered, later ones share messages, and a timer sends the last.
    pub(crate) fn send_soon(&mut self) {
        self.note_local_completion();
        if self.peer.outstanding.has_transfers() {
            // The NIC's transport may have had to put one off. It serves a neighbour's atomics too.
            let interface = self.window.table.fabric_interface();
            self.endpoint.start_timer_of(interface);
        }
        if !self.endpoint.has_unsent() {
            return;
        }
        if !self.peer.outstanding.awaits_reply() {
            self.confirm();
        }
        if self.endpoint.has_unsent() {
            self.endpoint.start_send_timer();
        }
    }

    /// Whether all that has been issued is locally complete.
    pub(crate) fn is_locally_complete(&self) -> bool {
        let outstanding = &self.peer.outstanding;
        !self.peer.has_queue() && outstanding.has_reached(outstanding.counters(FlushLevel::Local))
    }

    /// Has a request finish when all that has been issued is locally complete, which it is not yet.
    pub(crate) fn add_request(&mut self, request: RequestId) {
        match self.peer.queue.waiting.back_mut() {
            Some(last) => {
                last.requests.push(request);
                self.endpoint.start_send_timer();
            }
            None => {
                if self.has_writing_messages() {
                    self.note_local_completion();
                }
                self.peer.outstanding.add_request(request, Ok(()));
            }
        }
    }

    /// Notes that the peer has operations at this stage.
    #[inline]
    pub(crate) fn note_unflushed(&mut self, stage: Stage) {
        self.peer.unflushed.stages |= stage.bit();
        if self.peer.unflushed.listed & stage.bit() == 0 {
            self.list_unflushed(stage);
        }
    }

    /// Notes that the program may take what is under way for complete.
    #[inline]
    pub(crate) fn note_local_completion(&mut self) {
        if !self.peer.is_idle() {
            self.note_unflushed(Stage::Issued);
            self.note_unflushed(Stage::LocallyComplete);
        }
    }

    #[cold]
    fn list_unflushed(&mut self, stage: Stage) {
        self.peer.unflushed.listed |= stage.bit();
        self.queues.unflushed[stage as usize].push(self.peer.slot);
        let Unflushed { workers, runtime, .. } = &*self.window.unflushed;
        workers[stage as usize].fetch_or(1 << self.window.worker, Relaxed);
        runtime.watch_traffic();
    }
}
