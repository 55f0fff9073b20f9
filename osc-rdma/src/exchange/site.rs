//! The windows that the exchange serves, and their conversations.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{Exposed, LinkId, outbound::Outbound, target::Inbound};
use crate::{
    Error,
    control::Control,
    peer::{Peer, Roster},
    wire::WindowId,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SiteId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConversationId(pub(super) usize);

/// One window's part in the exchange.
pub(super) struct Site {
    pub(super) rank: u32,
    pub(super) memory: Exposed,
    pub(super) control: Control,
    pub(super) roster: Arc<Roster>,
    pub(super) conversations: Vec<ConversationId>,
    /// Every conversation with a busy peer, and perhaps some that have settled since.
    pub(super) active: Vec<ConversationId>,
    /// Those in which the current `lock_all` has asked for its lock.
    pub(super) guests: Vec<ConversationId>,
    /// Why nothing more can be promised of this window.
    pub(super) failure: Option<Error>,
}

impl Site {
    fn window(&self) -> WindowId {
        self.roster.peers[self.rank as usize].window
    }
}

/// What a site has going on with one rank, in both directions.
pub(super) struct Conversation {
    pub(super) id: ConversationId,
    pub(super) site: SiteId,
    pub(super) rank: usize,
    pub(super) link: LinkId,
    /// Whether it is in its site's `active`.
    pub(super) is_active: bool,
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
}

#[derive(Default)]
pub(super) struct Windows {
    pub(super) sites: Slab<Site>,
    pub(super) conversations: Slab<Conversation>,
    site_of: FxHashMap<WindowId, SiteId>,
}

impl Windows {
    pub(super) fn add(
        &mut self,
        rank: usize,
        memory: Exposed,
        control: Control,
        roster: Arc<Roster>,
    ) -> SiteId {
        let (conversations, active, guests) = Default::default();
        let site = Site {
            rank: rank as u32,
            memory,
            control,
            roster,
            conversations,
            active,
            guests,
            failure: None,
        };
        let window = site.window();
        let id = SiteId(self.sites.insert(site));
        self.site_of.insert(window, id);
        id
    }

    /// Takes a site out, but not yet its conversations.
    pub(super) fn remove(&mut self, id: SiteId) -> Site {
        let site = self.sites.remove(id.0);
        self.site_of.remove(&site.window());
        site
    }

    /// The conversation with a peer of the window, which starts here if there has been none.
    #[inline(always)]
    pub(super) fn conversation(
        &mut self,
        site: SiteId,
        rank: usize,
        peer: &Peer,
    ) -> ConversationId {
        match peer.conversation.load(Relaxed) {
            0 => self.start_conversation(site, rank, peer),
            index => ConversationId(index as usize - 1),
        }
    }

    #[cold]
    fn start_conversation(&mut self, site: SiteId, rank: usize, peer: &Peer) -> ConversationId {
        let id = ConversationId(self.conversations.vacant_key());
        let (outbound, inbound) = Default::default();
        self.conversations.insert(Conversation {
            id,
            site,
            rank,
            link: peer.link,
            is_active: false,
            outbound,
            inbound,
        });
        peer.conversation.store(id.0 as u32 + 1, Relaxed);
        self.sites[site.0].conversations.push(id);
        id
    }

    /// The conversation that a peer names, if the window is alive and that rank is really its own.
    pub(super) fn select(
        &mut self,
        link: LinkId,
        window: WindowId,
        rank: usize,
    ) -> Option<ConversationId> {
        let site = *self.site_of.get(&window)?;
        let roster = self.sites[site.0].roster.clone();
        let peer = roster.peers.get(rank).filter(|peer| peer.link == link)?;
        Some(self.conversation(site, rank, peer))
    }
}
