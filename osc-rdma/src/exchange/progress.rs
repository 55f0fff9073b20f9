//! Takes events from the BTLs and hands each record to its role.

use super::{ConversationId, Exchange, LaneId, Lanes, LinkId};
use crate::{
    btl::{BtlError, Event},
    wire::{Header, Reader, Record, Request, WindowId},
};

/// How many events one call handles for a lane, so that a flood cannot hold a caller.
const BURST: usize = 64;

impl Exchange {
    /// Does all that is due, and returns the number of events.
    pub(crate) fn progress(&mut self, lanes: Lanes) -> usize {
        let events = lanes.map(|lane| (0..BURST).take_while(|_| self.poll(lane)).count()).sum();
        self.grant_locks();
        self.network.push_all();
        self.network.nudge_silent_peers();
        if !self.network.traffic.failures.is_empty() {
            self.spread_failures();
        }
        events
    }

    /// Handles at most one event of each lane: a waiter looks at its condition after each.
    #[inline]
    pub(crate) fn step(&mut self, lanes: Lanes) {
        for lane in lanes {
            self.poll(lane);
        }
        self.grant_locks();
    }

    /// Whether there is work that no event will announce.
    pub(crate) fn has_chores(&self) -> bool {
        !(self.blocked.is_empty() && self.network.traffic.unsent.is_empty())
    }

    /// Whether this process depends on progress, whatever its peers send.
    #[inline]
    pub(crate) fn needs_attention(&self) -> bool {
        self.has_chores() || self.network.traffic.awaited > 0 || !self.transfers.is_empty()
    }

    #[inline]
    fn poll(&mut self, lane: LaneId) -> bool {
        let Some(event) = self.network.lane(lane).btl.poll() else { return false };
        self.network.traffic.use_lane(lane);
        match event {
            Event::Message(span) if span.is_empty() => {}
            Event::Message(span) => {
                // SAFETY: the BTL keeps the bytes until it is polled or armed, and `receive` does neither.
                let packet = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
                self.receive(lane, packet);
            }
            Event::Transferred(token, result) => {
                let result = result.map_err(|cause| self.network.lane(lane).error(cause));
                self.on_transferred(token, result);
            }
            Event::Failed(endpoint, cause) => self.network.fail(lane, endpoint, &cause),
        }
        true
    }

    fn receive(&mut self, lane: LaneId, packet: &[u8]) {
        let mut reader = Reader(packet);
        let Some(header) = Header::decode(&mut reader) else { return };
        let Some(link) = self.network.sender(lane, header.pass) else {
            return tracing::debug!("dropped a packet without the job's secret");
        };
        if self.network.port(link).link.admit(header.sequence, reader.0) {
            self.read(link, reader);
            while let Some(records) = self.network.port(link).link.next_early() {
                self.read(link, Reader(&records));
            }
            self.network.port(link).push();
        }
    }

    fn read(&mut self, link: LinkId, mut records: Reader<'_>) {
        let mut selected = self.network.port(link).link.selected_in;
        while !records.0.is_empty() {
            let Some((record, payload)) = Record::decode(&mut records) else {
                return self
                    .network
                    .port(link)
                    .fail(BtlError("a peer sent a malformed packet".into()));
            };
            match (record, selected) {
                (Record::Request(request), Some(conversation)) => {
                    let layout = match request {
                        Request::Access(access) => access.part.and_then(|part| part.layout),
                        _ => None,
                    };
                    let layout = layout.and_then(|slot| self.network.port(link).link.layout(slot));
                    self.on_request(conversation, request, layout, payload);
                }
                (Record::Reply(reply), Some(conversation)) => {
                    self.on_reply(conversation, reply, payload)
                }
                // Their window has been freed.
                (Record::Request(_) | Record::Reply(_), None) => {}
                (Record::Select { window, rank }, _) => {
                    selected = self.select(link, window, rank as usize);
                    self.network.port(link).link.selected_in = selected;
                }
                (Record::Describe { slot, last, .. }, _) => {
                    self.network.port(link).link.learn(slot, last, payload)
                }
                (Record::Ping(spent), _) => self.network.port(link).append(Record::Pong(spent)),
                (Record::Pong(spent), _) => self.network.port(link).pong(spent),
            }
        }
    }

    /// The conversation that a peer names, if the window is alive and that rank is really its own.
    fn select(&mut self, link: LinkId, window: WindowId, rank: usize) -> Option<ConversationId> {
        let site = *self.site_of.get(&window)?;
        (self.sites[site.0].roster.peers.get(rank)?.link == link)
            .then(|| self.conversation(site, rank))
    }
}
