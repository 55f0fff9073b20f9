//! Everything that a process has under way through its BTLs, as origin and as target.
//!
//! This is a state machine behind the engine's one lock. Nothing in it waits or calls out, so any thread
//! can advance it by a step, the helper included. A window has a *site* in it, and a *conversation* with
//! each rank that it has dealt with. The conversations with one process share a *link*, and the links
//! through one BTL make a *lane*.

mod completion;
mod exposed;
mod link;
mod loan;
mod lock_order;
mod network;
mod origin;
mod outbound;
mod progress;
mod site;
mod target;

use std::{collections::VecDeque, sync::Arc};

use slab::Slab;

pub(crate) use exposed::Exposed;
pub(crate) use lock_order::Caller;
pub(crate) use network::{LaneId, Lanes, LinkId, Network};
pub(crate) use origin::Outgoing;
pub(crate) use outbound::Depth;
pub(crate) use site::SiteId;

use self::{
    link::Port,
    lock_order::LazyLocks,
    site::{Conversation, ConversationId, Site, Windows},
};
use crate::{
    Error, RequestId, Result,
    attached::Attached,
    control::Control,
    peer::{Peer, Roster},
    statistics::{MAPPED, PathStatistics, Statistics},
    wire::Record,
};

/// What conversations leave for later.
#[derive(Default)]
struct Agenda {
    /// By token: each transfer under way, with its number in its conversation unless that is gone.
    transfers: Slab<Option<(ConversationId, u64)>>,
    /// The conversations whose origins wait for a lock here.
    blocked: Vec<ConversationId>,
    lazy_locks: LazyLocks,
    finished: VecDeque<(RequestId, Result<()>)>,
}

/// A conversation with all that it works on, looked up once.
pub(crate) struct Dialogue<'a> {
    port: Port<'a>,
    conversation: &'a mut Conversation,
    site: &'a mut Site,
    agenda: &'a mut Agenda,
}

impl<'a> Dialogue<'a> {
    #[inline(always)]
    fn new(
        windows: &'a mut Windows,
        agenda: &'a mut Agenda,
        id: ConversationId,
        port: impl FnOnce(LinkId) -> Port<'a>,
    ) -> Self {
        let conversation = &mut windows.conversations[id.0];
        let site = &mut windows.sites[conversation.site.0];
        Self { port: port(conversation.link), conversation, site, agenda }
    }

    /// A copy for a call that is not inlined, which would otherwise keep this one out of registers.
    #[inline(always)]
    fn reborrow(&mut self) -> Dialogue<'_> {
        Dialogue {
            port: self.port.reborrow(),
            conversation: self.conversation,
            site: self.site,
            agenda: self.agenda,
        }
    }

    /// Must precede the requests and replies that are appended to the port.
    #[inline(always)]
    fn select(&mut self) {
        #[inline(never)]
        fn switch(mut port: Port<'_>, conversation: &Conversation, site: &Site) {
            port.link.selected_out = Some(conversation.id);
            port.append(Record::Select {
                window: site.roster.peers[conversation.rank].window,
                rank: site.rank,
            });
        }
        if self.port.link.selected_out != Some(self.conversation.id) {
            switch(self.port.reborrow(), self.conversation, self.site);
        }
    }
}

pub(crate) struct Exchange {
    pub(crate) network: Network,
    windows: Windows,
    agenda: Agenda,
    /// Whether any window has failed.
    has_failed: bool,
    /// The mapped operations of windows that are gone.
    retired: PathStatistics,
}

impl Exchange {
    pub(crate) fn new(id: u64, secret: u64) -> Self {
        Self {
            network: Network::new(id, secret),
            windows: Windows::default(),
            agenda: Agenda::default(),
            has_failed: false,
            retired: PathStatistics::new(MAPPED),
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
        self.windows.add(rank, memory, control, roster)
    }

    /// Forgets a window. Whatever still arrives for it is dropped.
    pub(crate) fn remove_site(&mut self, id: SiteId) {
        let site = self.windows.remove(id);
        site.roster.mapped.add_to(&mut self.retired);
        for id in site.conversations {
            let mut conversation = self.windows.conversations.remove(id.0);
            self.agenda.blocked.retain(|&other| other != id);
            self.agenda.lazy_locks.forget(id);
            for (_, transfer) in &mut self.agenda.transfers {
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
                    .for_each(|loan| port.lane.btl.deregister(loan.registration));
            }
        }
    }

    /// The regions of a dynamic window.
    pub(crate) fn attached(&mut self, site: SiteId) -> Result<&mut Attached> {
        match &mut self.windows.sites[site.0].memory {
            Exposed::Dynamic(attached) => Ok(attached),
            Exposed::Fixed(_) => Err(Error::NotDynamic),
        }
    }

    /// The conversation with `peer`, which has this rank in the window.
    #[inline(always)]
    pub(crate) fn dialogue(&mut self, site: SiteId, rank: usize, peer: &Peer) -> Dialogue<'_> {
        let id = self.windows.conversation(site, rank, peer);
        self.resume(id)
    }

    #[inline(always)]
    fn resume(&mut self, id: ConversationId) -> Dialogue<'_> {
        Dialogue::new(&mut self.windows, &mut self.agenda, id, |link| self.network.port(link))
    }

    /// Fails if the window has.
    #[inline(always)]
    pub(crate) fn check(&mut self, site: SiteId) -> Result<()> {
        if self.is_sound() { Ok(()) } else { self.check_site(site) }
    }

    /// Whether nothing at all has failed.
    #[inline(always)]
    pub(crate) fn is_sound(&self) -> bool {
        !self.has_failed && self.network.traffic.failures.is_empty()
    }

    #[cold]
    fn check_site(&mut self, site: SiteId) -> Result<()> {
        self.spread_failures();
        self.windows.sites[site.0].failure.clone().map_or(Ok(()), Err)
    }

    /// Fails every window that has a rank behind a broken link: its next fence would wait for ever.
    #[cold]
    fn spread_failures(&mut self) {
        for (link, error) in std::mem::take(&mut self.network.traffic.failures) {
            let has_link = |site: &Site| site.roster.peers.iter().any(|peer| peer.link == link);
            let sites = self.windows.sites.iter().filter(|(_, site)| has_link(site));
            for id in sites.map(|(id, _)| SiteId(id)).collect::<Vec<_>>() {
                self.fail_site(id, &error);
            }
        }
    }

    /// Gives a window up. Its requests fail, and late replies no longer reach the user's buffers.
    pub(crate) fn fail_site(&mut self, id: SiteId, error: &Error) {
        let site = &mut self.windows.sites[id.0];
        site.failure.get_or_insert_with(|| error.clone());
        self.has_failed = true;
        for id in &site.conversations {
            let Conversation { link, outbound, .. } = &mut self.windows.conversations[id.0];
            self.agenda
                .finished
                .extend(outbound.take_requests().map(|request| (request, Err(error.clone()))));
            self.network.port(*link).forget_answers(outbound.abandon());
        }
    }

    /// The watched requests that have completed, in that order.
    #[inline(always)]
    pub(crate) fn finished(&mut self) -> &mut VecDeque<(RequestId, Result<()>)> {
        &mut self.agenda.finished
    }

    pub(crate) fn statistics(&self) -> Statistics {
        let mut mapped = self.retired;
        self.windows.sites.iter().for_each(|(_, site)| site.roster.mapped.add_to(&mut mapped));
        let Network { lanes, traffic, .. } = &self.network;
        Statistics {
            paths: [mapped].into_iter().chain(lanes.iter().map(|lane| lane.counts)).collect(),
            messages: traffic.messages,
            retries: traffic.deferred + lanes.iter().map(|lane| lane.btl.retries()).sum::<u64>(),
            private_operations: traffic.private_operations,
            ..Statistics::default()
        }
    }
}
