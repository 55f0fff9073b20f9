//! What an origin has under way to one target, and how far it has got.
//!
//! Sent is not visible. A message's data is copied when it is appended, which frees the origin buffer,
//! but only a reply to it or to a later command shows that the target has applied it. Replies come in
//! order, so counting them is enough. Transfers end in any order, and are counted up to the first gap.

use std::{collections::VecDeque, ops::Range};

use thin_vec::ThinVec;

use crate::{
    error::{Error, Result},
    operation::{Operand, OwnedOperand},
    span::Span,
    wire::{Refusal, Reply},
};

/// The caller's name for an MPI request. See [`Window::watch`](crate::Window::watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

/// Requests with their outcomes, in the order in which they completed.
pub(crate) type Finished = VecDeque<(RequestId, Result<()>)>;

/// How far a flush goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FlushLevel {
    /// Until a new message can no longer overtake anything that was issued.
    Ordered,
    /// Until the origin's buffers are free and its results are there.
    Local,
    /// Until all is applied at the target.
    Remote,
}

/// A point in the traffic with one target: so many replies have come, and so many transfers are over.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    replies: u64,
    transfers: u64,
}

impl Counters {
    /// The same replies, and any transfers.
    pub(crate) fn only_replies(self) -> Self {
        Self { transfers: 0, ..self }
    }
}

/// A reply that is due.
#[derive(Clone, Copy)]
enum Expected {
    Flushed,
    Run(Span),
    /// So many bytes for the next of [`Outstanding::scattered`].
    Scattered(usize),
}

/// What a transfer keeps in use until it is over.
pub(crate) struct Holds {
    /// Whether that includes a buffer of the caller's. If not, its operation is locally complete already.
    pub(crate) buffer: bool,
    /// The bytes of the window on which a later atomic has to wait for it.
    pub(crate) atomics: Range<u64>,
}

impl Holds {
    /// For a transfer that is no atomic.
    pub(crate) fn buffer(buffer: bool) -> Self {
        Self { buffer, atomics: 0..0 }
    }
}

struct PendingRequest {
    done_at: Counters,
    id: RequestId,
    outcome: Result<()>,
}

#[derive(Default)]
pub(crate) struct Outstanding {
    /// Whether commands have been sent since the last one that will get a reply.
    pub(crate) is_unconfirmed: bool,
    reached: Counters,
    expected: VecDeque<Expected>,
    scattered: VecDeque<OwnedOperand>,
    /// How many replies will have come once the last fetched data is there.
    last_fetch: u64,
    /// For each transfer beyond `reached` that is not over, its [`Holds::atomics`].
    transfers: VecDeque<Option<Range<u64>>>,
    /// How many transfers will be over once none of them holds a buffer.
    last_buffer: u64,
    /// The first error that no synchronisation has reported yet.
    unreported: Option<Box<Error>>,
    /// The numbers of the replies that were refusals, once somebody watches for those.
    refused: Option<ThinVec<u64>>,
    requests: VecDeque<PendingRequest>,
}

impl Outstanding {
    /// Notes that the command just appended will get [`Reply::Flushed`].
    #[inline]
    pub(crate) fn expect_flushed(&mut self) {
        self.expected.push_back(Expected::Flushed);
        self.is_unconfirmed = false;
    }

    /// Notes that the command just appended will get `len` bytes for `result`.
    ///
    /// # Safety
    /// They must stay writable until the reply has come or is abandoned.
    #[inline]
    pub(crate) unsafe fn expect_data(&mut self, result: Operand<'_>, len: usize) {
        let expected = result.run(len).map(Expected::Run).unwrap_or_else(|| {
            self.scattered.push_back(OwnedOperand::new(result));
            Expected::Scattered(len)
        });
        self.expected.push_back(expected);
        self.is_unconfirmed = false;
        self.last_fetch = self.reached.replies + self.expected.len() as u64;
    }

    /// Takes in a reply of `target`, and returns whether it was one that was due.
    #[inline]
    pub(crate) fn handle_reply(&mut self, target: usize, reply: Reply, payload: &[u8]) -> bool {
        if let Reply::Refused { fetches: false, refusal } = reply {
            self.note_error(refused(target, refusal), |_| false);
            return false;
        }
        // Nothing is due in a window that has failed.
        let Some(expected) = self.expected.pop_front() else { return false };
        match (reply, expected) {
            (Reply::Flushed, Expected::Flushed) => {}
            (Reply::Data { .. }, Expected::Run(result)) if result.len() == payload.len() => {
                // SAFETY: the caller of `expect_data` keeps the result writable until now.
                unsafe {
                    crate::cpu::copy_contiguous(result.start(), payload.as_ptr(), payload.len())
                }
            }
            _ => self.handle_other_reply(target, reply, expected, payload),
        }
        self.reached.replies += 1;
        true
    }

    #[inline(never)]
    fn handle_other_reply(
        &mut self,
        target: usize,
        reply: Reply,
        expected: Expected,
        payload: &[u8],
    ) {
        let scattered = match expected {
            Expected::Scattered(len) => self.scattered.pop_front().filter(|_| len == payload.len()),
            Expected::Flushed | Expected::Run(_) => None,
        };
        let refusal = match (reply, scattered) {
            (Reply::Data { .. }, Some(result)) => {
                let data = Operand::Run(payload.as_ptr().cast_mut());
                // SAFETY: the caller of `expect_data` keeps the result writable until now.
                return unsafe { result.get().copy_from(data, payload.len()) };
            }
            (Reply::Refused { refusal, .. }, _) => refusal,
            _ => Refusal::Malformed,
        };
        let number = self.reached.replies;
        if let Some(refused) = &mut self.refused {
            refused.push(number);
        }
        self.note_error(refused(target, refusal), |done_at| done_at.replies > number);
    }

    /// Returns the number of a transfer that has just started.
    pub(crate) fn start_transfer(&mut self, Holds { buffer, atomics }: Holds) -> u64 {
        self.transfers.push_back(Some(atomics));
        let started = self.counters(FlushLevel::Ordered).transfers;
        if buffer {
            self.last_buffer = started;
        }
        started - 1
    }

    /// The point at which no atomic that is under way touches these bytes any more.
    pub(crate) fn after_atomics_on(&self, bytes: &Range<u64>) -> Counters {
        let overlaps = |other: &Range<u64>| other.start < bytes.end && bytes.start < other.end;
        let last = self.transfers.iter().rposition(|held| held.as_ref().is_some_and(overlaps));
        let transfers = last.map_or(0, |index| self.reached.transfers + index as u64 + 1);
        Counters { replies: 0, transfers }
    }

    pub(crate) fn finish_transfer(&mut self, number: u64, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.note_error(error, |done_at| done_at.transfers > number);
        }
        self.transfers[(number - self.reached.transfers) as usize] = None;
        while self.transfers.front() == Some(&None) {
            self.transfers.pop_front();
            self.reached.transfers += 1;
        }
    }

    /// The point at which all that has been sent, and confirmed if need be, is done to this level.
    #[inline]
    pub(crate) fn counters(&self, level: FlushLevel) -> Counters {
        let started = self.reached.transfers + self.transfers.len() as u64;
        let (replies, transfers) = match level {
            FlushLevel::Ordered => (0, started),
            FlushLevel::Local => (self.last_fetch, self.last_buffer),
            FlushLevel::Remote => (self.reached.replies + self.expected.len() as u64, started),
        };
        Counters { replies, transfers }
    }

    #[inline]
    pub(crate) fn has_reached(&self, point: Counters) -> bool {
        self.reached.replies >= point.replies && self.reached.transfers >= point.transfers
    }

    #[inline]
    pub(crate) fn awaits_data(&self) -> bool {
        self.reached.replies < self.last_fetch
    }

    #[inline]
    pub(crate) fn awaits_reply(&self) -> bool {
        !self.expected.is_empty()
    }

    #[inline]
    pub(crate) fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    /// Whether some messages may not have been applied yet.
    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        self.is_unconfirmed || self.awaits_reply()
    }

    #[inline]
    pub(crate) fn has_error(&self) -> bool {
        self.unreported.is_some()
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        !self.has_messages() && !self.has_transfers()
    }

    /// Gives back the room of its queues.
    pub(crate) fn shrink(&mut self) {
        self.expected.shrink_to_fit();
        self.transfers.shrink_to_fit();
        self.scattered.shrink_to_fit();
        self.requests.shrink_to_fit();
    }

    /// Notes an error for the next synchronisation, and for the first request that it may belong to.
    #[cold]
    pub(crate) fn note_error(&mut self, error: Error, belongs_to: impl Fn(Counters) -> bool) {
        if let Some(request) = self.requests.iter_mut().find(|request| belongs_to(request.done_at))
        {
            request.outcome = Err(error.clone());
        }
        self.unreported.get_or_insert_with(|| error.into());
    }

    /// The number that the next expected reply will have. Refusals are remembered from now on.
    pub(crate) fn watch_replies(&mut self) -> u64 {
        self.refused.get_or_insert_default();
        self.counters(FlushLevel::Remote).replies
    }

    /// Whether any of these replies, which have come, was a refusal. It forgets them and all before them.
    pub(crate) fn take_refused(&mut self, replies: Range<u64>) -> bool {
        let refused = self.refused.get_or_insert_default();
        let over = refused.partition_point(|&number| number < replies.end);
        refused.drain(..over).any(|number| number >= replies.start)
    }

    #[inline]
    pub(crate) fn report(&mut self) -> Result<()> {
        self.unreported.take().map_or(Ok(()), |error| Err(*error))
    }

    /// Has a request finish when all that has been sent is locally complete.
    pub(crate) fn add_request(&mut self, id: RequestId, outcome: Result<()>) {
        let done_at = self.counters(FlushLevel::Local);
        self.requests.push_back(PendingRequest { done_at, id, outcome });
    }

    /// Moves the requests that have completed to `finished`.
    #[inline]
    pub(crate) fn finish_requests(&mut self, finished: &mut Finished) {
        while self.requests.front().is_some_and(|request| self.has_reached(request.done_at)) {
            finished.extend(self.requests.pop_front().map(|request| (request.id, request.outcome)));
        }
    }

    /// Fails the requests and stops waiting for replies. Returns how many were due.
    pub(crate) fn abandon(&mut self, error: &Error, finished: &mut Finished) -> usize {
        finished.extend(self.requests.drain(..).map(|request| (request.id, Err(error.clone()))));
        self.scattered.clear();
        self.expected.drain(..).count()
    }
}

#[cold]
fn refused(target: usize, refusal: Refusal) -> Error {
    match refusal {
        Refusal::NotExposed { start, end } => Error::NotExposed { target, start, end },
        Refusal::Malformed => Error::Malformed { target },
        Refusal::Device => Error::TargetDevice { target },
    }
}
