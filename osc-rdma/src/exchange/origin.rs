//! The origin's side of a conversation, going out: operations, locks, signals and transfers.

use std::sync::atomic::Ordering::Relaxed;

use super::{Dialogue, Exchange, LaneId, SiteId, link::RECORD_COST, outbound::Admission};
use crate::{
    Result,
    btl::{Btl, BtlError, Posted, Token},
    control::{LockMode, Signal},
    operation::{Operand, Operation, Place},
    peer::Peer,
    wire::{Access, MAX_OVERHEAD, Part, Record, Request, Then},
};

/// How many transfers a process keeps under way.
const MAX_TRANSFERS: usize = 256;

/// An operation on its way out.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub(crate) operation: Operation<'a>,
    pub(crate) place: Place<'a>,
    pub(crate) notify: Option<u8>,
}

/// The most target bytes that one record carries: whole units, and whole cache lines if possible.
fn fragment_len(max_message: usize, unit: usize) -> usize {
    let room = max_message - MAX_OVERHEAD;
    let step = if room >= 64 * unit { 64 * unit } else { unit };
    room - room % step
}

impl Exchange {
    /// As [`Dialogue::request_unlock`], for every lock that `lock_all` has asked for.
    pub(crate) fn request_guest_unlocks(&mut self, site: SiteId) {
        while let Some(id) = self.windows.sites[site.0].guests.pop() {
            self.resume(id).request_unlock();
        }
    }

    /// Has `post` start a transfer on a lane, and keeps track of it. `None` if it has to wait: unlike a
    /// message, it would not wait at the target for the lock or the post.
    pub(crate) fn transfer(
        &mut self,
        (site, rank, peer): (SiteId, usize, &Peer),
        lane: LaneId,
        post: impl FnOnce(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Option<Result<()>> {
        let id = self.windows.conversation(site, rank, peer);
        if !self.resume(id).confirm_admission() || self.agenda.transfers.len() >= MAX_TRANSFERS {
            return None;
        }
        self.network.traffic.use_lane(lane);
        let lane = self.network.lane(lane);
        let entry = self.agenda.transfers.vacant_entry();
        let posted = post(&mut *lane.btl, Token(entry.key() as u64));
        if posted == Ok(Posted::Pending) {
            entry.insert(Some((id, self.windows.conversations[id.0].outbound.start_transfer())));
        }
        Some(posted.map(drop).map_err(|cause| lane.error(cause)))
    }
}

impl Dialogue<'_> {
    /// Has flushes look at this conversation, whose other end is `peer`.
    #[inline(always)]
    pub(crate) fn engage(&mut self, peer: &Peer) {
        peer.busy.store(true, Relaxed);
        if !self.conversation.is_active {
            self.activate();
        }
    }

    #[inline(always)]
    fn activate(&mut self) {
        self.conversation.is_active = true;
        self.site.active.push(self.conversation.id);
        self.site.roster.busy.store(true, Relaxed);
    }

    /// Appends a request that the next flush confirms.
    #[inline(never)]
    pub(super) fn request(&mut self, request: Request, payload: &[u8]) {
        self.site.roster.peers[self.conversation.rank].busy.store(true, Relaxed);
        if !self.conversation.is_active {
            self.activate();
        }
        self.select();
        self.port.append_with(Record::Request(request), |space| space.copy_from_slice(payload));
        self.conversation.outbound.unconfirmed = true;
    }

    /// Asks for the lock unless that has been done. The request leaves with whatever follows it.
    #[inline(always)]
    pub(crate) fn request_lock(&mut self, mode: LockMode) {
        if self.conversation.outbound.admission == Admission::None {
            self.conversation.outbound.admission = Admission::Requested { queued: 0 };
            if mode == LockMode::Guest {
                self.site.guests.push(self.conversation.id);
            }
            self.reborrow().request(Request::Lock(mode), &[]);
        }
    }

    /// Has the target keep what follows until it has posted. The request leaves with that.
    pub(crate) fn request_start(&mut self) {
        self.conversation.outbound.admission = Admission::Requested { queued: 0 };
        self.request(Request::Start, &[]);
    }

    /// Makes sure that an answer will cover every request so far.
    #[inline(always)]
    pub(super) fn confirm(&mut self) {
        if self.conversation.outbound.unconfirmed {
            self.select();
            self.port.append(Record::Request(Request::Flush));
            self.port.push();
            self.conversation.outbound.expect_flush(&mut self.port);
        }
    }

    /// Whether any lock or start that was asked for is known to be granted. If not, an answer is on its way.
    #[inline(never)]
    pub(crate) fn confirm_admission(&mut self) -> bool {
        let is_open = matches!(self.conversation.outbound.admission, Admission::Requested { .. });
        if is_open {
            self.confirm();
        }
        !is_open
    }

    /// Gives the lock back, behind all messages. No transfer may be under way.
    pub(crate) fn request_unlock(&mut self) {
        self.conversation.outbound.admission = Admission::None;
        self.agenda.lazy_locks.forget(self.conversation.id);
        self.request(Request::Unlock, &[]);
    }

    /// Ends the epoch of [`Self::request_start`], behind all messages. No transfer may be under way.
    pub(crate) fn request_complete(&mut self) {
        self.conversation.outbound.admission = Admission::None;
        self.signal(Signal::Complete);
    }

    /// Appends a signal behind all messages, to be confirmed by the next flush.
    pub(crate) fn signal(&mut self, signal: Signal) {
        self.request(Request::Signal(signal), &[]);
    }

    /// Sends a signal at once. Only its receiver waits for it.
    pub(crate) fn announce(&mut self, signal: Signal) {
        self.select();
        self.port.append(Record::Request(Request::Signal(signal)));
        self.port.push();
    }

    /// Sends what has been appended.
    pub(crate) fn push(&mut self) {
        self.port.push();
    }

    /// Appends a non-empty operation as one record, if it is one run at the target and all is ready.
    ///
    /// # Safety
    /// Its origin operand must be readable, and its result writable until it is locally complete.
    #[inline(always)]
    pub(crate) unsafe fn send_whole(&mut self, outgoing: Outgoing<'_>) -> bool {
        let len = outgoing.operation.len;
        let is_sent =
            outgoing.place.shape.is_none() && self.port.can_carry(len) && self.admits(len);
        if is_sent {
            let then = self.last_then(outgoing);
            // SAFETY: the caller's promise.
            unsafe { self.append_access(outgoing.operation, outgoing.place.offset, None, then) };
        }
        is_sent
    }

    /// Appends fragments of an operation from `sent` on, as far as credit and room allow, and returns
    /// how far that was.
    ///
    /// # Safety
    /// As for [`Self::send_whole`].
    pub(crate) unsafe fn send(&mut self, outgoing: Outgoing<'_>, mut sent: usize) -> Result<usize> {
        let Outgoing { operation: Operation { action, origin, result, len: total }, place, .. } =
            outgoing;
        let most = fragment_len(self.port.lane.capabilities.max_message, action.unit());
        let last_then = self.last_then(outgoing);
        while sent < total {
            let len = most.min(total - sent);
            if !self.admits(len) {
                break;
            }
            let (layout, count) = match place.shape {
                None => (None, total),
                Some((layout, count)) => (Some(self.port.describe(layout)?), count),
            };
            let is_whole = layout.is_none() && len == total;
            let part =
                (!is_whole).then_some(Part { layout, count: count as u64, position: sent as u64 });
            let fragment =
                Operation { action, origin: origin.skip(sent), result: result.skip(sent), len };
            sent += len;
            let then = if sent == total { last_then } else { Then::Nothing };
            // SAFETY: the fragment is a part of what the caller vouches for.
            unsafe { self.append_access(fragment, place.offset, part, then) };
        }
        Ok(sent)
    }

    /// Whether a record for `len` bytes may be appended now. If not, what it waits for has been asked for.
    #[inline(always)]
    fn admits(&mut self, len: usize) -> bool {
        let cost = len + RECORD_COST;
        if self.port.is_congested() || !self.port.has_credit(cost) {
            return false;
        }
        match &mut self.conversation.outbound.admission {
            Admission::Requested { queued } if *queued + cost <= self.port.lane.credit / 8 => {
                *queued += cost;
                true
            }
            Admission::Requested { .. } => self.reborrow().confirm_admission(),
            Admission::None | Admission::Granted => true,
        }
    }

    /// A lone operation too large for a batch is likely to be flushed next, so it takes the flush along.
    #[inline(always)]
    fn last_then(&self, outgoing: Outgoing<'_>) -> Then {
        let Operation { action, len, .. } = outgoing.operation;
        match outgoing.notify {
            Some(counter) => Then::Notify { counter },
            None if len >= self.port.lane.batch_len
                && !action.fetches()
                && self.conversation.outbound.is_idle() =>
            {
                Then::Flush
            }
            None => Then::Nothing,
        }
    }

    #[inline(always)]
    unsafe fn append_access(
        &mut self,
        operation: Operation<'_>,
        offset: u64,
        part: Option<Part>,
        then: Then,
    ) {
        let Operation { action, origin, result, len } = operation;
        self.select();
        let access = Access { action, offset, len: len as u32, part, then };
        self.port.append_with(
            Record::Request(Request::Access(access)),
            #[inline(always)]
            |payload| {
                // SAFETY: the payload is as long as the operand, which the caller vouches for.
                unsafe { Operand::Run(payload.as_mut_ptr()).copy_from(origin, payload.len()) }
            },
        );
        let outbound = &mut self.conversation.outbound;
        let was_idle = outbound.is_idle();
        outbound.unconfirmed = true;
        match then {
            _ if action.fetches() => {
                // SAFETY: the caller's promise.
                unsafe { outbound.expect_data(result, len, &mut self.port) };
                // A lone fetch is likely to be awaited next. Where sending is cheap, it need not wait for that.
                if was_idle && self.port.lane.takes_nudges {
                    self.port.push();
                }
            }
            Then::Flush => outbound.expect_flush(&mut self.port),
            Then::Notify { .. } => self.port.push(),
            Then::Nothing => {}
        }
        self.port.spend(len + RECORD_COST);
    }

    /// Counts an operation that has gone through this conversation's link.
    #[inline(always)]
    pub(crate) fn count(&mut self, bytes: usize, could_be_mapped: bool) {
        self.port.lane.counts.add(bytes);
        self.port.traffic.private_operations += u64::from(could_be_mapped);
    }
}
