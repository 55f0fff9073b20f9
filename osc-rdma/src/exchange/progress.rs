//! Takes events from the BTLs and hands each record to its role.

use super::{Agenda, Dialogue, Exchange, LaneId, Lanes, link::Port, site::Windows};
use crate::{
    btl::{BtlError, Event},
    wire::{Header, Reader, Record},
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
    #[inline(always)]
    pub(crate) fn step(&mut self, lanes: Lanes) {
        for lane in lanes {
            self.poll(lane);
        }
        self.grant_locks();
    }

    /// Whether there is work that no event will announce.
    pub(crate) fn has_chores(&self) -> bool {
        !(self.agenda.blocked.is_empty() && self.network.traffic.unsent.is_empty())
    }

    /// Whether this process depends on progress, whatever its peers send.
    #[inline]
    pub(crate) fn needs_attention(&self) -> bool {
        self.has_chores() || self.network.traffic.awaited > 0 || !self.agenda.transfers.is_empty()
    }

    #[inline(always)]
    fn poll(&mut self, lane: LaneId) -> bool {
        match self.network.lane(lane).btl.poll() {
            None => return false,
            Some(Event::Message(span)) if span.is_empty() => {}
            Some(Event::Message(span)) => {
                // SAFETY: the BTL keeps the bytes until it is polled or armed, and `receive` does neither.
                let packet = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
                self.receive(lane, packet);
            }
            Some(Event::Transferred(token, outcome)) => {
                let outcome = outcome.map_err(|cause| self.network.lane(lane).error(cause));
                self.on_transferred(token, outcome);
            }
            Some(Event::Failed(endpoint, cause)) => self.network.fail(lane, endpoint, &cause),
        }
        self.network.traffic.use_lane(lane);
        true
    }

    #[inline(never)]
    fn receive(&mut self, lane: LaneId, packet: &[u8]) {
        let mut records = Reader(packet);
        let Some(header) = Header::decode(&mut records) else { return };
        let Some(link) = self.network.sender(lane, header.pass) else {
            return tracing::debug!("dropped a packet without the job's secret");
        };
        let mut port = self.network.port(link);
        if port.link.is_broken() || !port.link.admit(header.sequence, records.0) {
            return;
        }
        let mut early;
        loop {
            if read(&mut port, &mut self.windows, &mut self.agenda, records).is_none() {
                return port.fail(BtlError::Failed("a peer sent a malformed packet".into()));
            }
            match port.link.next_early() {
                Some(next) => early = next,
                None => return port.push(),
            }
            records = Reader(&early);
        }
    }
}

/// Takes in the records of a packet. `None` if one is malformed.
#[inline(always)]
fn read(
    port: &mut Port<'_>,
    windows: &mut Windows,
    agenda: &mut Agenda,
    mut records: Reader<'_>,
) -> Option<()> {
    while !records.0.is_empty() {
        match port.link.selected_in {
            Some(id) if Record::is_for_window(&records) => {
                let mut dialogue = Dialogue::new(windows, agenda, id, |_| port.reborrow());
                while Record::is_for_window(&records) {
                    dialogue.take(&mut records)?;
                }
            }
            _ => records = take_for_link(port.reborrow(), windows, records)?,
        }
    }
    Some(())
}

/// Takes in one record that no conversation is selected for, and returns the rest.
#[inline(never)]
fn take_for_link<'a>(
    mut port: Port<'_>,
    windows: &mut Windows,
    mut records: Reader<'a>,
) -> Option<Reader<'a>> {
    match Record::decode(&mut records)? {
        (Record::Select { window, rank }, _) => {
            port.link.selected_in = windows.select(port.id, window, rank as usize)
        }
        (Record::Describe { slot, last, .. }, piece) => port.link.learn(slot, last, piece),
        (Record::Ping(spent), _) => port.append(Record::Pong(spent)),
        (Record::Pong(spent), _) => port.pong(spent),
        // Their window has been freed.
        (Record::Request(_) | Record::Reply(_), _) => {}
    }
    Some(records)
}
