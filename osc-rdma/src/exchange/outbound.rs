//! What an origin has under way in one conversation, and how far it has got.
//!
//! Sent is not visible. A message's data is copied when it is appended, which frees the origin buffer,
//! but only an answer to it or to a later request shows that the target has applied it. Answers come in
//! order, so counting them is enough. Transfers end in any order, and are counted up to the first gap.

use std::collections::VecDeque;

use super::link::Port;
use crate::{
    Error, RequestId, Result,
    layout::{Buffer, Layout},
    memory::Span,
    operation::Operand,
    transfer::copy_contiguous,
    wire::{Fault, Reply},
};

/// How far a wait goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    /// Until a message can no longer overtake anything that was issued.
    Transfers,
    /// Until the origin's buffers are free and its results are there.
    Local,
    /// Until all is applied at the target.
    Remote,
}

/// A point in a conversation: so many answers have come, and so many transfers are over.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    answers: u64,
    transfers: u64,
}

impl Mark {
    #[inline]
    fn covers(self, other: Self) -> bool {
        self.answers >= other.answers && self.transfers >= other.transfers
    }
}

/// What has become of the lock, or the start, that the open epoch has asked the target for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Admission {
    #[default]
    None,
    /// Requests may follow it unconfirmed, as many bytes as the target can be expected to keep for us.
    Requested {
        queued: usize,
    },
    Granted,
}

/// An answer that is due.
#[derive(Clone, Copy)]
enum Answer {
    Flushed,
    Run(Span),
    /// Data for the next of [`Outbound::scatters`].
    Scattered,
}

/// Where fetched data goes that is not one run. The datatype may have been freed by then.
struct Scatter {
    base: Span,
    layout: Layout,
    count: usize,
    position: usize,
    len: usize,
}

struct Watcher {
    mark: Mark,
    request: RequestId,
    outcome: Result<()>,
}

#[derive(Default)]
pub(super) struct Outbound {
    /// Whether requests have been sent since the last one that will be answered.
    pub(super) unconfirmed: bool,
    pub(super) admission: Admission,
    reached: Mark,
    due: VecDeque<Answer>,
    scatters: VecDeque<Scatter>,
    /// How many answers will have come once the last fetched data is there.
    last_fetch: u64,
    /// Whether each transfer beyond `reached` is over.
    transfers: VecDeque<bool>,
    /// The first error that no synchronisation has reported yet.
    fault: Option<Box<Error>>,
    watchers: VecDeque<Watcher>,
}

impl Outbound {
    /// Notes that the request just appended will be answered by [`Reply::Flushed`].
    #[inline(always)]
    pub(super) fn expect_flush(&mut self, port: &mut Port<'_>) {
        self.expect(Answer::Flushed, port);
    }

    /// Notes that the request just appended will be answered by `len` bytes for `result`.
    ///
    /// # Safety
    /// They must stay writable until the answer has come or is abandoned.
    #[inline(always)]
    pub(super) unsafe fn expect_data(
        &mut self,
        result: Operand<'_>,
        len: usize,
        port: &mut Port<'_>,
    ) {
        let answer = match result {
            Operand::Run(start) => Answer::Run(Span::new(start, len)),
            Operand::Scattered { buffer: Buffer { base, count, layout }, position } => {
                self.scatters.push_back(Scatter {
                    base: Span::new(base, 0),
                    layout: layout.clone(),
                    count,
                    position,
                    len,
                });
                Answer::Scattered
            }
        };
        self.expect(answer, port);
        self.last_fetch = self.reached.answers + self.due.len() as u64;
    }

    #[inline(always)]
    fn expect(&mut self, answer: Answer, port: &mut Port<'_>) {
        self.due.push_back(answer);
        self.unconfirmed = false;
        port.await_answer();
    }

    /// Takes in a reply of `target`, and returns whether it was an answer that was due.
    #[inline(always)]
    pub(super) fn receive(&mut self, target: usize, reply: Reply, payload: &[u8]) -> bool {
        if let Reply::Refused { fetches: false, fault } = reply {
            self.note(refusal(target, fault), |_| false);
            return false;
        }
        // Nothing is due in a window that has been given up.
        let Some(answer) = self.due.pop_front() else { return false };
        match (reply, answer) {
            (Reply::Flushed, Answer::Flushed) => {}
            (Reply::Data { .. }, Answer::Run(result)) if result.len() == payload.len() => {
                // SAFETY: the caller of `expect_data` keeps the result writable until now.
                unsafe { copy_contiguous(result.start(), payload.as_ptr(), payload.len()) }
            }
            _ => self.receive_other(target, reply, answer, payload),
        }
        self.reached.answers += 1;
        if self.admission != Admission::None {
            self.admission = Admission::Granted;
        }
        true
    }

    #[inline(never)]
    fn receive_other(&mut self, target: usize, reply: Reply, answer: Answer, payload: &[u8]) {
        let scatter =
            matches!(answer, Answer::Scattered).then(|| self.scatters.pop_front()).flatten();
        let fault = match (reply, scatter) {
            (Reply::Data { .. }, Some(Scatter { base, layout, count, position, len }))
                if len == payload.len() =>
            {
                let result = Operand::Scattered {
                    buffer: Buffer { base: base.start(), count, layout: &layout },
                    position,
                };
                // SAFETY: the caller of `expect_data` keeps the result writable until now.
                return unsafe { result.copy_from(Operand::Run(payload.as_ptr().cast_mut()), len) };
            }
            (Reply::Refused { fault, .. }, _) => fault,
            _ => Fault::Malformed,
        };
        let number = self.reached.answers;
        self.note(refusal(target, fault), |mark| mark.answers > number);
    }

    /// Returns the number of a transfer that has just started.
    pub(super) fn start_transfer(&mut self) -> u64 {
        self.transfers.push_back(false);
        self.mark(Depth::Transfers).transfers - 1
    }

    pub(super) fn finish_transfer(&mut self, number: u64, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.note(error, |mark| mark.transfers > number);
        }
        self.transfers[(number - self.reached.transfers) as usize] = true;
        while self.transfers.front() == Some(&true) {
            self.transfers.pop_front();
            self.reached.transfers += 1;
        }
    }

    /// The point at which all that has been issued, and confirmed if need be, is done to this depth.
    #[inline]
    pub(super) fn mark(&self, depth: Depth) -> Mark {
        let answers = match depth {
            Depth::Transfers => 0,
            Depth::Local => self.last_fetch,
            Depth::Remote => self.reached.answers + self.due.len() as u64,
        };
        Mark { answers, transfers: self.reached.transfers + self.transfers.len() as u64 }
    }

    #[inline]
    pub(super) fn has_reached(&self, mark: Mark) -> bool {
        self.reached.covers(mark)
    }

    #[inline]
    pub(super) fn awaits_data(&self) -> bool {
        self.reached.answers < self.last_fetch
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        !self.unconfirmed && self.due.is_empty() && self.transfers.is_empty()
    }

    /// Notes an error for the next synchronisation, and for the request that it may belong to.
    #[cold]
    fn note(&mut self, error: Error, belongs_to: impl Fn(Mark) -> bool) {
        if let Some(watcher) = self.watchers.iter_mut().find(|watcher| belongs_to(watcher.mark)) {
            watcher.outcome = Err(error.clone());
        }
        self.fault.get_or_insert_with(|| error.into());
    }

    #[inline]
    pub(super) fn report(&mut self) -> Result<()> {
        self.fault.take().map_or(Ok(()), |error| Err(*error))
    }

    pub(super) fn watch(&mut self, mark: Mark, request: RequestId) {
        self.watchers.push_back(Watcher { mark, request, outcome: Ok(()) });
    }

    /// Moves the requests whose mark has been reached to `finished`.
    #[inline]
    pub(super) fn finish_requests(&mut self, finished: &mut VecDeque<(RequestId, Result<()>)>) {
        while self.watchers.front().is_some_and(|watcher| self.reached.covers(watcher.mark)) {
            finished.extend(
                self.watchers.pop_front().map(|watcher| (watcher.request, watcher.outcome)),
            );
        }
    }

    pub(super) fn take_requests(&mut self) -> impl Iterator<Item = RequestId> {
        self.watchers.drain(..).map(|watcher| watcher.request)
    }

    /// Stops waiting for answers, and returns how many were due.
    pub(super) fn abandon(&mut self) -> usize {
        self.scatters.clear();
        self.due.drain(..).count()
    }
}

#[cold]
fn refusal(target: usize, fault: Fault) -> Error {
    match fault {
        Fault::NotExposed { start, end } => Error::NotExposed { target, start, end },
        Fault::Malformed => Error::Malformed { target },
    }
}
