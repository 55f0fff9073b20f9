//! Operations that go through a BTL.

use std::sync::atomic::Ordering::Acquire;

use super::{Flavor, Window, epoch::Access};
use crate::{
    RequestId, Result,
    btl::{Btl, BtlError, Posted, Registration, RemoteSlice, Token},
    control::LockMode,
    engine::{Cause, Wait},
    exchange::{Depth, Dialogue, Exchange, LaneId, Outgoing},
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
            Ok(self.dialogue(exchange, rank).watch(request))
        })
    }

    /// Sends an operation as one message record, if that needs no waiting.
    ///
    /// # Safety
    /// The operands must be valid for the operation until it is locally complete.
    #[inline(always)]
    pub(super) unsafe fn send_at_once(
        &self,
        rank: usize,
        peer: &Peer,
        outgoing: Outgoing<'_>,
    ) -> bool {
        self.engine().with(
            #[inline(always)]
            |exchange| {
                if !exchange.is_sound() {
                    return false;
                }
                let mut dialogue = self.engage(exchange, rank, peer);
                // SAFETY: the caller's promise.
                let is_sent = unsafe { dialogue.send_whole(outgoing) };
                if is_sent {
                    dialogue.count(outgoing.operation.len, self.is_private(peer));
                }
                is_sent
            },
        )
    }

    /// Starts an operation by any protocol but the mapped one.
    ///
    /// # Safety
    /// As for [`Self::send_at_once`].
    #[inline(never)]
    pub(super) unsafe fn relay(
        &self,
        rank: usize,
        protocol: Protocol,
        outgoing: Outgoing<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match protocol {
                Protocol::FabricAtomic => return self.by_fabric_atomics(rank, outgoing),
                Protocol::Rdma if self.by_rdma(rank, outgoing)? => {}
                _ => self.by_messages(rank, outgoing)?,
            }
        }
        let is_private = self.is_private(&self.roster.peers[rank]);
        self.talk(rank, |dialogue| dialogue.count(outgoing.operation.len, is_private));
        Ok(())
    }

    /// Returns once all fragments are appended, which frees the origin buffer and the datatypes.
    unsafe fn by_messages(&self, rank: usize, outgoing: Outgoing<'_>) -> Result<()> {
        let mut sent = 0;
        // A wait for each advance, so that a long operation is not taken for a stall.
        while sent < outgoing.operation.len {
            sent = self.engine().wait_for(self.wait_on(rank, Cause::Room), |exchange| {
                // SAFETY: the caller's promise.
                let reached = unsafe {
                    self.engage(exchange, rank, &self.roster.peers[rank]).send(outgoing, sent)
                }?;
                Ok((reached > sent).then_some(reached))
            })?;
        }
        Ok(())
    }

    /// Returns false, having done nothing, if the BTL or the target declines.
    unsafe fn by_rdma(&self, rank: usize, outgoing: Outgoing<'_>) -> Result<bool> {
        let Outgoing { operation, place, .. } = outgoing;
        let peer = &self.roster.peers[rank];
        let copy = |remote: Option<_>| {
            // SAFETY: the caller's promise.
            remote.map_or(Ok(false), |remote| unsafe { self.copy(rank, operation, remote) })
        };
        if self.flavor != Flavor::Dynamic {
            return copy(
                self.wiring.registry(peer).regions[peer.slot as usize]
                    .slice(place.offset, operation.len),
            );
        }

        let mut answer = Registration::NOTHING;
        let landing = &raw mut answer;
        let goal = self.engine().wait_for(self.wait_on(rank, Cause::Room), |exchange| {
            let mut dialogue = self.engage(exchange, rank, peer);
            // SAFETY: the wait below ends only when the answer has come or the window has failed.
            let is_asked = unsafe { dialogue.borrow(place.offset, operation.len as u64, landing) };
            Ok(is_asked.then(|| dialogue.goal(Depth::Local)))
        })?;
        self.engine().wait_for(self.wait_on(rank, Cause::Room), |exchange| {
            Ok(exchange.has_reached(goal).then_some(()))
        })?;
        let region = self.talk(rank, |dialogue| dialogue.borrowed(&answer));
        let is_copied = copy(region.and_then(|region| region.slice(0, operation.len)))?;
        self.reach(rank, Depth::Transfers)?;
        self.talk(rank, |dialogue| dialogue.give_back(&answer));
        Ok(is_copied)
    }

    /// Starts a contiguous put or get, unless the BTL declines.
    unsafe fn copy(
        &self,
        rank: usize,
        operation: Operation<'_>,
        remote: RemoteSlice,
    ) -> Result<bool> {
        let Operation { action, origin, result, len } = operation;
        let is_put = action == Action::Put;
        let Some(local) = (if is_put { origin } else { result }).run(len) else { return Ok(false) };
        let posted = self.transfer(
            rank,
            self.wiring.registry(&self.roster.peers[rank]).lane,
            |btl, token| {
                // SAFETY: the caller keeps the buffer until the operation is locally complete.
                unsafe {
                    if is_put {
                        btl.write(local, remote, token)
                    } else {
                        btl.read(remote, local, token)
                    }
                }
            },
        )?;
        Ok(posted
            .inspect_err(
                |error| tracing::debug!(rank, len, %error, "no RDMA, so messages carry it"),
            )
            .is_ok())
    }

    /// Has `post` start a transfer as soon as one may start. The inner result is the BTL's.
    pub(super) fn transfer(
        &self,
        rank: usize,
        lane: LaneId,
        mut post: impl FnMut(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Result<Result<()>> {
        let (site, peer) = (self.wiring.site, &self.roster.peers[rank]);
        self.engine().wait_for(
            Wait { site, cause: Cause::Room(rank), lanes: self.wiring.lanes },
            |exchange| {
                self.engage(exchange, rank, peer);
                Ok(exchange.transfer((site, rank, peer), lane, &mut post))
            },
        )
    }

    /// The conversation for an operation. Under `lock_all`, the first one asks for the lock.
    #[inline(always)]
    fn engage<'a>(&self, exchange: &'a mut Exchange, rank: usize, peer: &Peer) -> Dialogue<'a> {
        let mut dialogue = exchange.dialogue(self.wiring.site, rank, peer);
        dialogue.engage(peer);
        if peer.near.is_none() && self.epochs.access.load() == Access::LockAll {
            dialogue.request_lock(LockMode::Guest);
        }
        dialogue
    }

    /// Whether a peer that is not mapped would be, if its memory were shareable.
    #[inline(always)]
    fn is_private(&self, peer: &Peer) -> bool {
        peer.near.is_some() && self.flavor != Flavor::Dynamic
    }
}
