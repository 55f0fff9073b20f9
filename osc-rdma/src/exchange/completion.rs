//! The origin's side of a conversation, coming back: replies, ended transfers, and the ends of flushes.

use std::sync::atomic::Ordering::Release;

use smallvec::SmallVec;

use super::{
    ConversationId, Dialogue, Exchange, SiteId,
    outbound::{Depth, Mark},
};
use crate::{
    RequestId, Result,
    btl::{Posted, Token},
    peer::Peer,
    wire::Reply,
};

/// What a wait is waiting for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Goal {
    conversation: ConversationId,
    mark: Mark,
}

impl Dialogue<'_> {
    #[inline(always)]
    pub(super) fn on_reply(&mut self, reply: Reply, payload: &[u8]) {
        let outbound = &mut self.conversation.outbound;
        if outbound.receive(self.conversation.rank, reply, payload) {
            outbound.finish_requests(&mut self.agenda.finished);
            self.port.forget_answers(1);
        }
    }

    /// The goal that all issued so far is done to this depth. What that takes is sent.
    #[inline(always)]
    pub(crate) fn goal(&mut self, depth: Depth) -> Goal {
        if depth == Depth::Remote {
            self.confirm();
        }
        let mark = self.conversation.outbound.mark(depth);
        if !self.conversation.outbound.has_reached(mark) {
            self.port.push();
        }
        Goal { conversation: self.conversation.id, mark }
    }

    /// Has `request` finish when all that has been issued is locally complete, unless it is already.
    pub(crate) fn watch(&mut self, request: RequestId) -> Posted {
        let outbound = &mut self.conversation.outbound;
        let mark = outbound.mark(Depth::Local);
        if outbound.has_reached(mark) {
            return Posted::Done;
        }
        outbound.watch(mark, request);
        Posted::Pending
    }
}

impl Exchange {
    pub(super) fn on_transferred(&mut self, token: Token, outcome: Result<()>) {
        let Some(Some((id, number))) = self.agenda.transfers.try_remove(token.0 as usize) else {
            return;
        };
        let outbound = &mut self.windows.conversations[id.0].outbound;
        outbound.finish_transfer(number, outcome);
        outbound.finish_requests(&mut self.agenda.finished);
    }

    /// As [`Dialogue::goal`], for every peer of a window: the goals still ahead, each with its rank.
    pub(crate) fn goals(&mut self, site: SiteId, depth: Depth) -> SmallVec<[(usize, Goal); 16]> {
        let mut ahead = SmallVec::new();
        for index in 0..self.windows.sites[site.0].active.len() {
            let mut dialogue = self.resume(self.windows.sites[site.0].active[index]);
            let (rank, goal) = (dialogue.conversation.rank, dialogue.goal(depth));
            if !self.has_reached(goal) {
                ahead.push((rank, goal));
            }
        }
        ahead
    }

    #[inline(always)]
    pub(crate) fn has_reached(&self, goal: Goal) -> bool {
        self.windows.conversations[goal.conversation.0].outbound.has_reached(goal.mark)
    }

    /// Whether all that a window has under way ends at `rank`. A fetch ends here instead, perhaps in
    /// memory that other ranks will read.
    pub(crate) fn only_writes_to(&self, site: SiteId, rank: usize) -> bool {
        self.windows.sites[site.0].active.iter().all(|id| {
            let conversation = &self.windows.conversations[id.0];
            conversation.rank == rank && !conversation.outbound.awaits_data()
        })
    }

    /// Ends a flush of `peer`: reports an error that has come back, and lets the next flush skip the
    /// peer if it is idle.
    #[inline(always)]
    pub(crate) fn settle(&mut self, goal: Goal, peer: &Peer) -> Result<()> {
        let outbound = &mut self.windows.conversations[goal.conversation.0].outbound;
        peer.busy.store(!outbound.is_idle(), Release);
        outbound.report()
    }

    /// As [`Self::settle`], for every busy peer of a window.
    pub(crate) fn settle_all(&mut self, site: SiteId) -> Result<()> {
        self.check(site)?;
        let site = &mut self.windows.sites[site.0];
        let mut outcome = Ok(());
        site.active.retain(|id| {
            let conversation = &mut self.windows.conversations[id.0];
            if let (Err(error), Ok(())) = (conversation.outbound.report(), &outcome) {
                outcome = Err(error);
            }
            conversation.is_active = !conversation.outbound.is_idle();
            site.roster.peers[conversation.rank].busy.store(conversation.is_active, Release);
            conversation.is_active
        });
        site.roster.busy.store(!site.active.is_empty(), Release);
        outcome
    }
}
