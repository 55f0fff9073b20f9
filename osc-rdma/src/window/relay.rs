//! Operations that go through a BTL.

use std::sync::atomic::Ordering::Acquire;

use super::{Flavor, Window, epoch::Access};
use crate::{
    RequestId, Result,
    btl::{Btl, BtlError, Posted, Registration, RemoteSlice, Token},
    control::LockMode,
    engine::{Cause, Wait},
    exchange::{ConversationId, Depth, Exchange, LaneId, Outgoing},
    operation::{Action, Operation},
    peer::Peer,
    plan::Protocol,
};

impl Window {
    /// After an operation on `rank`: whether all operations on it are locally complete. If they are not,
    /// [`Engine::finished_request`](crate::Engine::finished_request) names `request` once they are.
    #[inline]
    pub fn watch(&self, rank: usize, request: RequestId) -> Result<Posted> {
        if !self.peer(rank)?.busy.load(Acquire) {
            self.tick();
            return Ok(Posted::Done);
        }
        self.engine().with(|exchange| {
            exchange.check(self.wiring.site)?;
            let conversation = exchange.conversation(self.wiring.site, rank);
            Ok(exchange.watch(conversation, request))
        })
    }

    /// Starts an operation by any protocol but the mapped one.
    ///
    /// # Safety
    /// The operands must be valid for the operation until it is locally complete.
    #[inline(never)]
    pub(super) unsafe fn relay(
        &self,
        rank: usize,
        protocol: Protocol,
        outgoing: &mut Outgoing<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match protocol {
                Protocol::FabricAtomic => self.by_fabric_atomics(rank, outgoing),
                Protocol::Rdma if self.by_rdma(rank, outgoing)? => Ok(()),
                _ => self.by_messages(rank, outgoing),
            }
        }
    }

    /// Returns once all fragments are appended, which frees the origin buffer and the datatypes.
    #[inline(always)]
    unsafe fn by_messages(&self, rank: usize, outgoing: &mut Outgoing<'_>) -> Result<()> {
        let peer = &self.roster.peers[rank];
        let len = outgoing.operation.len;
        // A wait for each advance, so that a long operation is not taken for a stall.
        while outgoing.sent < len {
            let sent = outgoing.sent;
            self.engine().wait_for(self.wait_on(peer, Cause::Room(rank)), |exchange| {
                let conversation = self.engage(exchange, rank, peer);
                // SAFETY: the caller's promise.
                unsafe { exchange.send(conversation, outgoing) }?;
                if outgoing.sent == len {
                    self.count(exchange, peer, self.wiring.registry(peer).lane, len);
                }
                Ok((outgoing.sent > sent).then_some(()))
            })?;
        }
        Ok(())
    }

    /// Returns false, having done nothing, if the BTL or the target declines.
    #[inline(never)]
    unsafe fn by_rdma(&self, rank: usize, outgoing: &Outgoing<'_>) -> Result<bool> {
        let Outgoing { operation, place, .. } = *outgoing;
        let peer = &self.roster.peers[rank];
        if self.flavor != Flavor::Dynamic {
            let remote = self.wiring.registry(peer).regions[peer.slot as usize]
                .slice(place.offset, operation.len);
            // SAFETY: the caller's promise.
            return remote
                .map_or(Ok(false), |remote| unsafe { self.copy(rank, operation, remote) });
        }

        let mut answer = Registration::NOTHING;
        let landing = &raw mut answer;
        let (conversation, goal) =
            self.engine().wait_for(self.wait_on(peer, Cause::Lock(rank)), |exchange| {
                let conversation = self.engage(exchange, rank, peer);
                // SAFETY: the wait below ends only when the answer has come or the window has failed.
                let is_asked = unsafe {
                    exchange.borrow(conversation, place.offset, operation.len as u64, landing)
                };
                Ok(is_asked.then(|| (conversation, exchange.goal(conversation, Depth::Local))))
            })?;
        self.engine().wait_for(self.wait_on(peer, Cause::Room(rank)), |exchange| {
            Ok(exchange.has_reached(goal).then_some(()))
        })?;
        let region = self.engine().with(|exchange| exchange.borrowed(conversation, &answer));
        let Some(remote) = region.and_then(|region| region.slice(0, operation.len)) else {
            return Ok(false);
        };
        // SAFETY: the caller's promise.
        let copied = unsafe { self.copy(rank, operation, remote) }?;
        self.reach(rank, Depth::Transfers)?;
        self.engine().with(|exchange| {
            let conversation = self.engage(exchange, rank, peer);
            exchange.give_back(conversation, &answer);
        });
        Ok(copied)
    }

    /// Starts a contiguous put or get, unless the BTL declines.
    unsafe fn copy(
        &self,
        rank: usize,
        operation: Operation<'_>,
        remote: RemoteSlice,
    ) -> Result<bool> {
        let Operation { action, origin, result, len } = operation;
        let Some(local) = (if action == Action::Put { origin } else { result }).run(len) else {
            return Ok(false);
        };
        let peer = &self.roster.peers[rank];
        let lane = self.wiring.registry(peer).lane;
        let posted = self.transfer(rank, lane, |btl, token| {
            // SAFETY: the caller keeps the buffer until the operation is locally complete.
            unsafe {
                if action == Action::Put {
                    btl.write(local, remote, token)
                } else {
                    btl.read(remote, local, token)
                }
            }
        })?;
        match &posted {
            Ok(()) => self.engine().with(|exchange| self.count(exchange, peer, lane, len)),
            Err(error) => {
                tracing::debug!(rank, len, %error, "RDMA was declined, so messages carry the data")
            }
        }
        Ok(posted.is_ok())
    }

    /// Has `post` start a transfer as soon as one may start. The inner result is the BTL's.
    pub(super) fn transfer(
        &self,
        rank: usize,
        lane: LaneId,
        mut post: impl FnMut(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Result<Result<()>> {
        let peer = &self.roster.peers[rank];
        let wait = Wait { lanes: self.wiring.lanes, ..self.wait_on(peer, Cause::Room(rank)) };
        self.engine().wait_for(wait, |exchange| {
            let conversation = self.engage(exchange, rank, peer);
            Ok(exchange
                .may_transfer(conversation)
                .then(|| exchange.transfer(conversation, lane, &mut post)))
        })
    }

    /// The conversation for an operation. Under `lock_all`, the first one asks for the lock.
    #[inline(always)]
    pub(super) fn engage(
        &self,
        exchange: &mut Exchange,
        rank: usize,
        peer: &Peer,
    ) -> ConversationId {
        let conversation = exchange.engage(self.wiring.site, rank);
        if peer.near.is_none() && self.epochs.access.load() == Access::LockAll {
            exchange.request_lock(conversation, LockMode::Guest);
        }
        conversation
    }

    #[inline(always)]
    pub(super) fn count(&self, exchange: &mut Exchange, peer: &Peer, lane: LaneId, bytes: usize) {
        let is_private =
            peer.near.is_some_and(|near| near.memory.is_none()) && self.flavor != Flavor::Dynamic;
        exchange.count(lane, bytes, is_private);
    }
}
