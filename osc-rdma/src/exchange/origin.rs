//! The origin's side of a conversation, going out: operations, locks, signals and transfers.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    ConversationId, Exchange, LaneId, SiteId,
    link::RECORD_COST,
    outbound::{Answer, RemoteLock},
};
use crate::{
    Result,
    btl::{Btl, BtlError, Posted, Token},
    control::{LockMode, Signal},
    operation::{Operand, Operation, Place},
    wire::{Access, MAX_OVERHEAD, Part, Record, Request, Then},
};

/// How many transfers a process keeps under way.
const MAX_TRANSFERS: usize = 256;

/// An operation on its way out in fragments.
pub(crate) struct Outgoing<'a> {
    pub(crate) operation: Operation<'a>,
    pub(crate) place: Place<'a>,
    pub(crate) notify: Option<u8>,
    /// The bytes of it that have been appended.
    pub(crate) sent: usize,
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
        if !std::mem::replace(&mut self.conversations[id.0].is_active, true) {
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

    /// Makes sure that an answer will cover every request so far.
    #[inline]
    pub(super) fn confirm(&mut self, id: ConversationId) {
        let conversation = &mut self.conversations[id.0];
        if conversation.outbound.unconfirmed {
            let mut port = conversation.port(&mut self.network);
            conversation.outbound.confirm(&mut port);
        }
    }

    /// Whether any lock that was asked for is known to be held. If not, an answer is on its way.
    pub(crate) fn confirm_lock(&mut self, id: ConversationId) -> bool {
        let is_open =
            matches!(self.conversations[id.0].outbound.lock, RemoteLock::Requested { .. });
        if is_open {
            self.confirm(id);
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
                // SAFETY: the caller's promise.
                outbound.expect(unsafe { Answer::data(result.skip(position), len) }, &mut port);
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
            entry.insert(Some((id, self.conversations[id.0].outbound.start_transfer())));
        }
        Ok(())
    }
}
