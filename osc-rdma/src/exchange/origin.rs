//! The origin's side of a conversation: what it sends, and how it learns that this has happened.
//!
//! Sent is not visible. A message's data is copied when it is appended, which frees the origin buffer,
//! but only an answer to it or to a later request shows that the target has applied it. Answers come in
//! order, so counting them is enough. Transfers end in any order, and are counted up to the first gap.

use std::{
    collections::VecDeque,
    sync::atomic::Ordering::{Relaxed, Release},
};

use smallvec::SmallVec;

use super::{
    ConversationId, Exchange, LaneId, SiteId,
    link::{Port, RECORD_COST},
};
use crate::{
    Error, RequestId, Result,
    btl::{Btl, BtlError, Posted, Token},
    control::{LockMode, Signal},
    layout::{Buffer, Layout},
    memory::Span,
    operation::{Operand, Operation, Place},
    wire::{Access, Fault, MAX_OVERHEAD, Part, Record, Reply, Request, Then},
};

/// How many transfers a process keeps under way.
const MAX_TRANSFERS: usize = 256;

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

/// A point in a conversation to wait for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    conversation: ConversationId,
    answers: u64,
    transfers: u64,
}

/// An operation on its way out in fragments.
pub(crate) struct Outgoing<'a> {
    pub(crate) operation: Operation<'a>,
    pub(crate) place: Place<'a>,
    pub(crate) notify: Option<u8>,
    /// The bytes of it that have been appended.
    pub(crate) sent: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RemoteLock {
    #[default]
    None,
    /// Requests may follow it unconfirmed, as many as the target can be expected to keep for us.
    Requested {
        queued: usize,
    },
    Held,
}

/// An answer that is due.
enum Answer {
    Flushed,
    Run(Span),
    Scattered { base: Span, layout: Layout, count: usize, position: usize, len: usize },
}

impl Answer {
    #[inline(always)]
    fn data(to: Operand<'_>, len: usize) -> Self {
        match to {
            Operand::Run(start) => Self::Run(Span::new(start, len)),
            Operand::Scattered { buffer: Buffer { base, count, layout }, position } => {
                Self::Scattered {
                    base: Span::new(base, 0),
                    layout: layout.clone(),
                    count,
                    position,
                    len,
                }
            }
        }
    }

    /// Where the data goes and how much of it, if data is due.
    #[inline(always)]
    fn destination(&self) -> Option<(Operand<'_>, usize)> {
        match *self {
            Self::Flushed => None,
            Self::Run(span) => Some((Operand::Run(span.start()), span.len())),
            Self::Scattered { base, ref layout, count, position, len } => Some((
                Operand::Scattered {
                    buffer: Buffer { base: base.start(), count, layout },
                    position,
                },
                len,
            )),
        }
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    /// Whether requests have been sent since the last one that will be answered.
    unconfirmed: bool,
    due: VecDeque<Answer>,
    answered: u64,
    /// The value of `answered` at which the last fetched data is there.
    last_fetch: u64,
    /// Whether each transfer, from number `transferred` on, is over.
    transfers: VecDeque<bool>,
    transferred: u64,
    lock: RemoteLock,
    /// The first error that no synchronisation has reported yet.
    fault: Option<Error>,
    /// Whether the conversation is in its site's `active`.
    listed: bool,
    requests: VecDeque<Watcher>,
}

struct Watcher {
    mark: Mark,
    request: RequestId,
    outcome: Result<()>,
}

impl Outbound {
    #[inline]
    fn expect(&mut self, answer: Answer, port: &mut Port<'_>) {
        let fetches = !matches!(answer, Answer::Flushed);
        self.due.push_back(answer);
        self.unconfirmed = false;
        if fetches {
            self.last_fetch = self.answered + self.due.len() as u64;
        }
        port.await_answer();
    }

    /// Makes sure that an answer will cover every request so far.
    #[inline]
    fn confirm(&mut self, port: &mut Port<'_>) {
        if self.unconfirmed {
            port.append(Record::Request(Request::Flush));
            self.expect(Answer::Flushed, port);
        }
    }

    /// Whether `cost` more bytes may be sent, as far as the lock goes.
    #[inline]
    fn lock_admits(&mut self, cost: usize, port: &mut Port<'_>) -> bool {
        match &mut self.lock {
            RemoteLock::Requested { queued } if *queued + cost > port.lane.credit / 8 => {
                self.confirm(port);
                return false;
            }
            RemoteLock::Requested { queued } => *queued += cost,
            RemoteLock::None | RemoteLock::Held => {}
        }
        true
    }

    #[inline]
    fn has_reached(&self, mark: Mark) -> bool {
        self.answered >= mark.answers && self.transferred >= mark.transfers
    }

    #[inline]
    fn is_idle(&self) -> bool {
        !self.unconfirmed && self.due.is_empty() && self.transfers.is_empty()
    }

    /// Notes an error for the next synchronisation, and for the request that it may belong to.
    #[cold]
    fn note(&mut self, error: Error, belongs_to: impl Fn(Mark) -> bool) {
        if let Some(watcher) = self.requests.iter_mut().find(|watcher| belongs_to(watcher.mark)) {
            watcher.outcome = Err(error.clone());
        }
        self.fault.get_or_insert(error);
    }

    #[inline]
    fn finish_requests(&mut self, finished: &mut VecDeque<(RequestId, Result<()>)>) {
        while self.requests.front().is_some_and(|watcher| self.has_reached(watcher.mark)) {
            finished.extend(
                self.requests.pop_front().map(|watcher| (watcher.request, watcher.outcome)),
            );
        }
    }

    pub(super) fn take_requests(&mut self) -> impl Iterator<Item = RequestId> {
        self.requests.drain(..).map(|watcher| watcher.request)
    }

    /// Stops waiting for answers, and returns how many were due.
    pub(super) fn abandon(&mut self) -> usize {
        self.due.drain(..).count()
    }
}

/// The most target bytes that one record carries: whole units, and whole cache lines if possible.
fn fragment_len(max_message: usize, unit: usize) -> usize {
    let room = max_message - MAX_OVERHEAD;
    let step = if room >= 64 * unit { 64 * unit } else { unit };
    room - room % step
}

impl Exchange {
    /// The conversation with `rank`, which flushes now have to look at.
    #[inline(always)]
    pub(crate) fn engage(&mut self, site: SiteId, rank: usize) -> ConversationId {
        let id = self.conversation(site, rank);
        let site = &mut self.sites[site.0];
        site.roster.peers[rank].busy.store(true, Relaxed);
        let outbound = &mut self.conversations[id.0].outbound;
        if !outbound.listed {
            outbound.listed = true;
            site.active.push(id);
            site.roster.busy.store(true, Relaxed);
        }
        id
    }

    /// Appends a request that the next flush confirms.
    fn request(&mut self, id: ConversationId, request: Request) {
        let conversation = &mut self.conversations[id.0];
        conversation.port(&mut self.network).append(Record::Request(request));
        conversation.outbound.unconfirmed = true;
    }

    /// Asks for the lock unless that has been done. The request leaves with whatever follows it.
    #[inline]
    pub(crate) fn request_lock(&mut self, id: ConversationId, mode: LockMode) {
        let conversation = &mut self.conversations[id.0];
        if conversation.outbound.lock == RemoteLock::None {
            conversation.outbound.lock = RemoteLock::Requested { queued: 0 };
            if mode == LockMode::Guest {
                self.sites[conversation.site.0].guests.push(id);
            }
            self.request(id, Request::Lock(mode));
        }
    }

    /// Whether any lock that was asked for is known to be held. If not, an answer is on its way.
    pub(crate) fn confirm_lock(&mut self, id: ConversationId) -> bool {
        let conversation = &mut self.conversations[id.0];
        let is_open = matches!(conversation.outbound.lock, RemoteLock::Requested { .. });
        if is_open && conversation.outbound.unconfirmed {
            let mut port = conversation.port(&mut self.network);
            conversation.outbound.confirm(&mut port);
        }
        !is_open
    }

    /// Gives the lock back, behind all messages. No transfer may be under way.
    pub(crate) fn request_unlock(&mut self, site: SiteId, rank: usize) {
        let id = self.engage(site, rank);
        self.conversations[id.0].outbound.lock = RemoteLock::None;
        self.request(id, Request::Unlock);
    }

    /// As [`Self::request_unlock`], for every lock that `lock_all` has asked for.
    pub(crate) fn request_guest_unlocks(&mut self, site: SiteId) {
        while let Some(id) = self.sites[site.0].guests.pop() {
            self.request_unlock(site, self.conversations[id.0].rank);
        }
    }

    /// Appends a signal behind all messages, to be confirmed by the next flush.
    pub(crate) fn signal(&mut self, site: SiteId, rank: usize, signal: Signal) {
        let id = self.engage(site, rank);
        self.request(id, Request::Signal(signal));
    }

    /// Sends a signal at once. Only its receiver waits for it.
    pub(crate) fn announce(&mut self, site: SiteId, rank: usize, signal: Signal) {
        let id = self.conversation(site, rank);
        let mut port = self.conversations[id.0].port(&mut self.network);
        port.append(Record::Request(Request::Signal(signal)));
        port.push();
    }

    /// Appends as much of a non-empty operation as credit and room allow.
    ///
    /// # Safety
    /// Its origin operand must be readable, and its result writable until it is locally complete.
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        id: ConversationId,
        outgoing: &mut Outgoing<'_>,
    ) -> Result<()> {
        let Outgoing {
            operation: Operation { action, origin, result, len: total },
            place,
            notify,
            ..
        } = *outgoing;
        let conversation = &mut self.conversations[id.0];
        let mut port = conversation.port(&mut self.network);
        let outbound = &mut conversation.outbound;
        let is_whole = port.can_carry(total);
        let most = if is_whole {
            total
        } else {
            fragment_len(port.lane.limits.max_message, action.unit())
        };
        // A lone operation too large for a batch is likely to be flushed next, so it takes the flush along.
        let last_then = match notify {
            Some(counter) => Then::Notify { counter },
            None if total >= port.lane.batch_len && !action.fetches() && outbound.is_idle() => {
                Then::Flush
            }
            None => Then::Nothing,
        };

        while outgoing.sent < total {
            let position = outgoing.sent;
            let len = most.min(total - position);
            let cost = len + RECORD_COST;
            if port.is_congested()
                || !port.has_credit(cost)
                || !outbound.lock_admits(cost, &mut port)
            {
                return Ok(());
            }
            let part = |layout, count: usize| {
                Some(Part { layout, count: count as u64, position: position as u64 })
            };
            let part = match place.shape {
                None if is_whole => None,
                None => part(None, total),
                Some((layout, count)) => part(Some(port.describe(layout)?), count),
            };
            let then = if position + len == total { last_then } else { Then::Nothing };
            let access = Access { action, offset: place.offset, len: len as u32, part, then };
            port.append_with(Record::Request(Request::Access(access)), |payload| {
                // SAFETY: the payload is as long as this fragment's operand, which the caller vouches for.
                unsafe {
                    Operand::Run(payload.as_mut_ptr())
                        .copy_from(origin.skip(position), payload.len())
                }
            });
            outbound.unconfirmed = true;
            if action.fetches() {
                outbound.expect(Answer::data(result.skip(position), len), &mut port);
            } else if then == Then::Flush {
                outbound.expect(Answer::Flushed, &mut port);
            }
            port.spend(cost);
            outgoing.sent += len;
        }
        if notify.is_some() {
            port.push();
        }
        Ok(())
    }

    /// Whether a transfer may start: unlike a message, it would not wait for the lock at the target.
    pub(crate) fn may_transfer(&mut self, id: ConversationId) -> bool {
        self.confirm_lock(id) && self.transfers.len() < MAX_TRANSFERS
    }

    /// Has `post` start a transfer on a lane, and keeps track of it.
    pub(crate) fn transfer(
        &mut self,
        id: ConversationId,
        lane: LaneId,
        post: impl FnOnce(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Result<()> {
        self.network.traffic.use_lane(lane);
        let lane = self.network.lane(lane);
        let entry = self.transfers.vacant_entry();
        if post(&mut *lane.btl, Token(entry.key() as u64)).map_err(|cause| lane.error(cause))?
            == Posted::Pending
        {
            let outbound = &mut self.conversations[id.0].outbound;
            entry.insert(Some((id, outbound.transferred + outbound.transfers.len() as u64)));
            outbound.transfers.push_back(false);
        }
        Ok(())
    }

    pub(super) fn finish_transfer(&mut self, token: Token, result: Result<()>) {
        let Some(Some((id, number))) = self.transfers.try_remove(token.0 as usize) else { return };
        let outbound = &mut self.conversations[id.0].outbound;
        if let Err(error) = result {
            outbound.note(error, |mark| mark.transfers > number);
        }
        outbound.transfers[(number - outbound.transferred) as usize] = true;
        while outbound.transfers.front() == Some(&true) {
            outbound.transfers.pop_front();
            outbound.transferred += 1;
        }
        outbound.finish_requests(&mut self.finished);
    }

    #[inline]
    pub(super) fn on_reply(&mut self, id: ConversationId, reply: Reply, payload: &[u8]) {
        let conversation = &mut self.conversations[id.0];
        let (target, outbound) = (conversation.rank, &mut conversation.outbound);
        let answered = outbound.answered;
        if let Reply::Refused { fetches, fault } = reply {
            let error = match fault {
                Fault::NotExposed { start, end } => Error::NotExposed { target, start, end },
                Fault::Malformed => Error::Malformed { target },
            };
            outbound.note(error, |mark| fetches && mark.answers > answered);
            if !fetches {
                return;
            }
        }
        // Nothing is due in a window that has been given up.
        let Some(answer) = outbound.due.pop_front() else { return };
        match (reply, answer.destination()) {
            (Reply::Data { .. }, Some((result, len))) if len == payload.len() => {
                // SAFETY: the caller of `send` keeps the result writable until this answer is counted.
                unsafe { result.copy_from(Operand::Run(payload.as_ptr().cast_mut()), len) }
            }
            (Reply::Flushed, None) | (Reply::Refused { .. }, Some(_)) => {}
            _ => outbound.note(Error::Malformed { target }, |mark| mark.answers > answered),
        }
        outbound.answered += 1;
        if outbound.lock != RemoteLock::None {
            outbound.lock = RemoteLock::Held;
        }
        outbound.finish_requests(&mut self.finished);
        self.network.port(conversation.link).forget_answers(1);
    }

    /// The point at which all that has been issued is done to this depth.
    #[inline]
    pub(crate) fn mark(&mut self, id: ConversationId, depth: Depth) -> Mark {
        let conversation = &mut self.conversations[id.0];
        if depth == Depth::Remote && conversation.outbound.unconfirmed {
            let mut port = conversation.port(&mut self.network);
            conversation.outbound.confirm(&mut port);
        }
        let outbound = &conversation.outbound;
        let answers = match depth {
            Depth::Transfers => 0,
            Depth::Local => outbound.last_fetch,
            Depth::Remote => outbound.answered + outbound.due.len() as u64,
        };
        Mark {
            conversation: id,
            answers,
            transfers: outbound.transferred + outbound.transfers.len() as u64,
        }
    }

    /// As [`Self::mark`], for every peer of a window: the marks still ahead, each with its rank.
    pub(crate) fn mark_all(&mut self, site: SiteId, depth: Depth) -> SmallVec<[(usize, Mark); 16]> {
        let mut ahead = SmallVec::new();
        for index in 0..self.sites[site.0].active.len() {
            let id = self.sites[site.0].active[index];
            let mark = self.mark(id, depth);
            if !self.has_reached(mark) {
                ahead.push((self.conversations[id.0].rank, mark));
            }
        }
        ahead
    }

    #[inline]
    pub(crate) fn has_reached(&self, mark: Mark) -> bool {
        self.conversations[mark.conversation.0].outbound.has_reached(mark)
    }

    /// Whether `rank` is the only peer of the window that may be busy.
    pub(crate) fn is_busy_only_with(&self, site: SiteId, rank: usize) -> bool {
        self.sites[site.0].active.iter().all(|id| self.conversations[id.0].rank == rank)
    }

    /// Ends a flush: reports an error that has come back, and lets the next flush skip an idle peer.
    #[inline]
    pub(crate) fn settle(&mut self, id: ConversationId) -> Result<()> {
        let conversation = &mut self.conversations[id.0];
        if conversation.outbound.is_idle() {
            self.sites[conversation.site.0].roster.peers[conversation.rank]
                .busy
                .store(false, Release);
        }
        if conversation.outbound.fault.is_some() {
            conversation.outbound.fault.take().map_or(Ok(()), Err)
        } else {
            Ok(())
        }
    }

    /// As [`Self::settle`], for every busy peer of a window.
    pub(crate) fn settle_all(&mut self, site: SiteId) -> Result<()> {
        self.check(site)?;
        let mut outcome = Ok(());
        let mut active = std::mem::take(&mut self.sites[site.0].active);
        active.retain(|&id| {
            if let (Err(error), Ok(())) = (self.settle(id), &outcome) {
                outcome = Err(error);
            }
            let outbound = &mut self.conversations[id.0].outbound;
            outbound.listed = !outbound.is_idle();
            outbound.listed
        });
        let site = &mut self.sites[site.0];
        site.roster.busy.store(!active.is_empty(), Release);
        site.active = active;
        outcome
    }

    /// Has `request` finish when all that has been issued is locally complete, unless it is already.
    pub(crate) fn watch(&mut self, id: ConversationId, request: RequestId) -> Posted {
        let mark = self.mark(id, Depth::Local);
        if self.has_reached(mark) {
            return Posted::Done;
        }
        self.conversations[id.0].outbound.requests.push_back(Watcher {
            mark,
            request,
            outcome: Ok(()),
        });
        Posted::Pending
    }
}
