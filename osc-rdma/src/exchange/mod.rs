//! Everything that a process has under way through its BTLs, as origin and as target.
//!
//! This is a state machine behind the engine's one lock. Nothing in it waits or calls out, so any thread
//! can advance it by a step, the helper included. A [`Site`] is one window's part in it, and a
//! [`Conversation`] is what a site has going on with one rank.

mod completion;
mod link;
mod loan;
mod network;
mod origin;
mod outbound;
mod progress;
mod target;

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rustc_hash::FxHashMap;
use slab::Slab;

pub(crate) use network::{LaneId, Lanes, LinkId, Network};
pub(crate) use origin::Outgoing;
pub(crate) use outbound::Depth;
pub(crate) use target::Exposed;

use self::{link::Port, outbound::Outbound, target::Inbound};
use crate::{
    Error, RequestId, Result,
    control::Control,
    peer::Roster,
    statistics::{MAPPED, PathStatistics, Statistics},
    wire::{Record, WindowId},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SiteId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConversationId(usize);

pub(crate) struct Site {
    window: WindowId,
    rank: u32,
    pub(crate) memory: Exposed,
    control: Control,
    roster: Arc<Roster>,
    conversations: Vec<ConversationId>,
    /// Every conversation with a busy peer, and perhaps some that have settled since.
    active: Vec<ConversationId>,
    /// Those in which the current `lock_all` has asked for its lock.
    guests: Vec<ConversationId>,
    /// Why nothing more can be promised of this window.
    failure: Option<Error>,
}

struct Conversation {
    id: ConversationId,
    site: SiteId,
    rank: usize,
    link: LinkId,
    /// What tells the peer that records belong here.
    select: Record,
    /// Whether it is in its site's `active`.
    is_active: bool,
    outbound: Outbound,
    inbound: Inbound,
}

impl Conversation {
    /// The link, ready for this conversation's requests and replies.
    #[inline(always)]
    fn port<'a>(&self, network: &'a mut Network) -> Port<'a> {
        let mut port = network.port(self.link);
        if port.link.selected_out != Some(self.id) {
            self.select(&mut port);
        }
        port
    }

    #[inline(never)]
    fn select(&self, port: &mut Port<'_>) {
        port.link.selected_out = Some(self.id);
        port.append(self.select);
    }
}

pub(crate) struct Exchange {
    pub(crate) network: Network,
    sites: Slab<Site>,
    site_of: FxHashMap<WindowId, SiteId>,
    conversations: Slab<Conversation>,
    /// By token: each transfer under way, with its number in its conversation unless that is gone.
    transfers: Slab<Option<(ConversationId, u64)>>,
    /// The conversations whose origins wait for a lock here.
    blocked: Vec<ConversationId>,
    pub(crate) finished: VecDeque<(RequestId, Result<()>)>,
    /// Whether any window has failed.
    pub(crate) has_failed: bool,
    /// The mapped operations of windows that are gone.
    retired: PathStatistics,
    private_operations: u64,
}

impl Exchange {
    pub(crate) fn new(id: u64, secret: u64) -> Self {
        Self {
            network: Network::new(id, secret),
            sites: Slab::new(),
            site_of: FxHashMap::default(),
            conversations: Slab::new(),
            transfers: Slab::new(),
            blocked: Vec::new(),
            finished: VecDeque::new(),
            has_failed: false,
            retired: PathStatistics::new(MAPPED),
            private_operations: 0,
        }
    }

    /// Starts to serve requests for a window.
    ///
    /// # Safety
    /// `memory` and `control` must stay valid until the site is removed.
    pub(crate) unsafe fn add_site(
        &mut self,
        rank: usize,
        memory: Exposed,
        control: Control,
        roster: Arc<Roster>,
    ) -> SiteId {
        let window = roster.peers[rank].window;
        let id = SiteId(self.sites.insert(Site {
            window,
            rank: rank as u32,
            memory,
            control,
            roster,
            conversations: Vec::new(),
            active: Vec::new(),
            guests: Vec::new(),
            failure: None,
        }));
        self.site_of.insert(window, id);
        id
    }

    /// Forgets a window. Whatever still arrives for it is dropped.
    pub(crate) fn remove_site(&mut self, id: SiteId) {
        let site = self.sites.remove(id.0);
        self.site_of.remove(&site.window);
        site.roster.mapped.add_to(&mut self.retired);
        for id in site.conversations {
            let mut conversation = self.conversations.remove(id.0);
            self.blocked.retain(|&other| other != id);
            for (_, transfer) in &mut self.transfers {
                transfer.take_if(|(owner, _)| *owner == id);
            }
            if self.network.is_open() {
                let mut port = self.network.port(conversation.link);
                port.link.selected_in.take_if(|selected| *selected == id);
                port.link.selected_out.take_if(|selected| *selected == id);
                port.forget_answers(conversation.outbound.abandon());
                conversation
                    .inbound
                    .loans
                    .into_iter()
                    .for_each(|loan| port.lane.btl.deregister(loan));
            }
        }
    }

    pub(crate) fn site(&mut self, id: SiteId) -> &mut Site {
        &mut self.sites[id.0]
    }

    /// The conversation with a rank of the window, which starts here if it is the first.
    #[inline(always)]
    pub(crate) fn conversation(&mut self, site: SiteId, rank: usize) -> ConversationId {
        match self.sites[site.0].roster.peers[rank].conversation.load(Relaxed) {
            0 => self.start_conversation(site, rank),
            index => ConversationId(index as usize - 1),
        }
    }

    #[cold]
    fn start_conversation(&mut self, site_id: SiteId, rank: usize) -> ConversationId {
        let site = &mut self.sites[site_id.0];
        let peer = &site.roster.peers[rank];
        let id = ConversationId(self.conversations.vacant_key());
        self.conversations.insert(Conversation {
            id,
            site: site_id,
            rank,
            link: peer.link,
            select: Record::Select { window: peer.window, rank: site.rank },
            is_active: false,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
        });
        peer.conversation.store(id.0 as u32 + 1, Relaxed);
        site.conversations.push(id);
        id
    }

    /// Fails if the window has.
    #[inline]
    pub(crate) fn check(&mut self, site: SiteId) -> Result<()> {
        if !self.network.traffic.failures.is_empty() {
            self.spread_failures();
        }
        if self.has_failed {
            self.sites[site.0].failure.clone().map_or(Ok(()), Err)
        } else {
            Ok(())
        }
    }

    /// Fails every window that has a rank behind a broken link: its next fence would wait for ever.
    #[cold]
    fn spread_failures(&mut self) {
        for (link, error) in std::mem::take(&mut self.network.traffic.failures) {
            let has_link = |site: &Site| site.roster.peers.iter().any(|peer| peer.link == link);
            let sites: Vec<_> =
                self.sites.iter().filter(|(_, site)| has_link(site)).map(|(id, _)| id).collect();
            sites.into_iter().for_each(|id| self.fail_site(SiteId(id), &error));
        }
    }

    /// Gives a window up. Its requests fail, and late replies no longer reach the user's buffers.
    pub(crate) fn fail_site(&mut self, id: SiteId, error: &Error) {
        let site = &mut self.sites[id.0];
        site.failure.get_or_insert_with(|| error.clone());
        self.has_failed = true;
        for id in &site.conversations {
            let conversation = &mut self.conversations[id.0];
            self.finished.extend(
                conversation.outbound.take_requests().map(|request| (request, Err(error.clone()))),
            );
            self.network.port(conversation.link).forget_answers(conversation.outbound.abandon());
        }
    }

    /// Counts an operation that goes through a BTL.
    #[inline]
    pub(crate) fn count(&mut self, lane: LaneId, bytes: usize, could_be_mapped: bool) {
        let counts = &mut self.network.lane(lane).counts;
        counts.operations += 1;
        counts.bytes += bytes as u64;
        self.private_operations += u64::from(could_be_mapped);
    }

    pub(crate) fn statistics(&self) -> Statistics {
        let mut mapped = self.retired;
        self.sites.iter().for_each(|(_, site)| site.roster.mapped.add_to(&mut mapped));
        let Network { lanes, traffic, .. } = &self.network;
        Statistics {
            paths: [mapped].into_iter().chain(lanes.iter().map(|lane| lane.counts)).collect(),
            messages: traffic.messages,
            retries: traffic.deferred + lanes.iter().map(|lane| lane.btl.retries()).sum::<u64>(),
            private_operations: self.private_operations,
            ..Statistics::default()
        }
    }
}
