//! The origin's side of a conversation, coming back: replies, ended transfers, and the ends of flushes.

use std::sync::atomic::Ordering::Release;

use smallvec::SmallVec;

use super::{
    ConversationId, Exchange, SiteId,
    outbound::{Depth, Mark},
};
use crate::{
    RequestId, Result,
    btl::{Posted, Token},
    wire::Reply,
};

/// What a wait is waiting for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Goal {
    conversation: ConversationId,
    mark: Mark,
}

impl Exchange {
    #[inline]
    pub(super) fn on_reply(&mut self, id: ConversationId, reply: Reply, payload: &[u8]) {
        let conversation = &mut self.conversations[id.0];
        if conversation.outbound.receive(conversation.rank, reply, payload) {
            conversation.outbound.finish_requests(&mut self.finished);
            self.network.port(conversation.link).forget_answers(1);
        }
    }

    pub(super) fn on_transferred(&mut self, token: Token, outcome: Result<()>) {
        let Some(Some((id, number))) = self.transfers.try_remove(token.0 as usize) else { return };
        let outbound = &mut self.conversations[id.0].outbound;
        outbound.finish_transfer(number, outcome);
        outbound.finish_requests(&mut self.finished);
    }

    /// The goal that all issued so far is done to this depth. It appends a flush if that takes one.
    #[inline]
    pub(crate) fn goal(&mut self, id: ConversationId, depth: Depth) -> Goal {
        if depth == Depth::Remote {
            self.confirm(id);
        }
        Goal { conversation: id, mark: self.conversations[id.0].outbound.mark(depth) }
    }

    /// As [`Self::goal`], for every peer of a window: the goals still ahead, each with its rank.
    pub(crate) fn goals(&mut self, site: SiteId, depth: Depth) -> SmallVec<[(usize, Goal); 16]> {
        let mut ahead = SmallVec::new();
        for index in 0..self.sites[site.0].active.len() {
            let id = self.sites[site.0].active[index];
            let goal = self.goal(id, depth);
            if !self.has_reached(goal) {
                ahead.push((self.conversations[id.0].rank, goal));
            }
        }
        ahead
    }

    #[inline]
    pub(crate) fn has_reached(&self, goal: Goal) -> bool {
        self.conversations[goal.conversation.0].outbound.has_reached(goal.mark)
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
        conversation.outbound.report()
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
            let conversation = &mut self.conversations[id.0];
            conversation.is_active = !conversation.outbound.is_idle();
            conversation.is_active
        });
        let site = &mut self.sites[site.0];
        site.roster.busy.store(!active.is_empty(), Release);
        site.active = active;
        outcome
    }

    /// Has `request` finish when all that has been issued is locally complete, unless it is already.
    pub(crate) fn watch(&mut self, id: ConversationId, request: RequestId) -> Posted {
        let outbound = &mut self.conversations[id.0].outbound;
        let mark = outbound.mark(Depth::Local);
        if outbound.has_reached(mark) {
            return Posted::Done;
        }
        outbound.watch(mark, request);
        Posted::Pending
    }
}
