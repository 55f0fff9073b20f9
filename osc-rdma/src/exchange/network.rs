//! The open BTLs of a process, and the processes that it knows through each.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::link::{Link, Port};
use crate::{
    Error,
    btl::{Btl, BtlError, Capabilities, PeerId, Wakeup},
    statistics::PathStatistics,
};

/// The credit that all peers of a lane share, once they are many: what a flood can make a process hold.
const CREDIT_BUDGET: usize = 16 << 20;

/// A peer that polls answers well within this time.
const NUDGE_INTERVAL: Duration = Duration::from_micros(15);

/// An open BTL's place in the order of opening.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneId(pub(crate) u8);

/// A set of lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lanes(u32);

impl Lanes {
    #[inline]
    pub(crate) fn with(self, lane: LaneId) -> Self {
        Self(self.0 | 1 << lane.0)
    }

    #[inline]
    pub(crate) fn only(lane: LaneId) -> Self {
        Self::default().with(lane)
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl Iterator for Lanes {
    type Item = LaneId;

    #[inline]
    fn next(&mut self) -> Option<LaneId> {
        let lowest = (!self.is_empty()).then(|| LaneId(self.0.trailing_zeros() as u8));
        self.0 &= self.0.wrapping_sub(1);
        lowest
    }
}

/// One process, as reached through one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId(u32);

/// An open BTL.
pub(crate) struct Lane {
    pub(super) id: LaneId,
    pub(crate) btl: Box<dyn Btl>,
    pub(super) capabilities: Capabilities,
    /// The size at which a batch leaves, and from which a record is not worth batching.
    pub(super) batch_len: usize,
    /// The bytes that may be under way on each link.
    pub(super) credit: usize,
    pub(crate) counts: PathStatistics,
    /// Whether it is a BTL whose traffic costs no system call.
    pub(super) takes_nudges: bool,
    /// By process id.
    links: FxHashMap<u64, LinkId>,
    last_sender: Option<(u64, LinkId)>,
}

impl Lane {
    pub(crate) fn error(&self, cause: BtlError) -> Error {
        Error::Transport { btl: self.counts.name, cause }
    }
}

struct Contact {
    lane: LaneId,
    endpoint: PeerId,
    pass: u64,
    /// Made on first use.
    link: Option<Box<Link>>,
}

/// What links have to tell the rest of the engine.
#[derive(Default)]
pub(crate) struct Traffic {
    /// Every link with a batch or a backlog.
    pub(super) unsent: Vec<LinkId>,
    /// The answers owed to us on all links.
    pub(super) awaited: usize,
    pub(super) failures: Vec<(LinkId, Error)>,
    /// The lanes that have carried something since the engine last looked.
    pub(crate) used: Lanes,
    pub(crate) messages: u64,
    pub(crate) deferred: u64,
    pub(crate) private_operations: u64,
}

impl Traffic {
    #[inline]
    pub(super) fn use_lane(&mut self, lane: LaneId) {
        self.used = self.used.with(lane);
    }
}

pub(crate) struct Network {
    id: u64,
    secret: u64,
    pub(crate) lanes: Vec<Lane>,
    contacts: Vec<Contact>,
    pub(crate) traffic: Traffic,
    last_nudge: Instant,
}

impl Network {
    pub(super) fn new(id: u64, secret: u64) -> Self {
        let traffic = Traffic::default();
        Self {
            id,
            secret,
            lanes: Vec::new(),
            contacts: Vec::new(),
            traffic,
            last_nudge: Instant::now(),
        }
    }

    pub(crate) fn add_lane(&mut self, name: &'static str, btl: Box<dyn Btl>) -> LaneId {
        let id = LaneId(self.lanes.len() as u8);
        let capabilities = btl.capabilities();
        assert!(
            capabilities.max_message >= Capabilities::MIN_MESSAGE,
            "{name} breaks the BTL contract: {capabilities:?}"
        );
        self.lanes.push(Lane {
            id,
            capabilities,
            batch_len: capabilities.max_message / 8,
            credit: 0,
            counts: PathStatistics::new(name),
            takes_nudges: btl.wait_object().wakeup() == Wakeup::Doorbell,
            links: FxHashMap::default(),
            last_sender: None,
            btl,
        });
        id
    }

    /// Drops every BTL, so that none touches window memory again.
    pub(crate) fn close(&mut self) {
        *self = Self::new(self.id, self.secret);
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.lanes.is_empty()
    }

    /// Whether all that was appended is on its way.
    pub(crate) fn is_drained(&self) -> bool {
        self.traffic.unsent.is_empty() && self.lanes.iter().all(|lane| lane.btl.is_drained())
    }

    #[inline]
    pub(crate) fn lane(&mut self, id: LaneId) -> &mut Lane {
        &mut self.lanes[usize::from(id.0)]
    }

    pub(crate) fn all_lanes(&self) -> Lanes {
        Lanes((1 << self.lanes.len()) - 1)
    }

    /// The link to a process, which is added to the lane's BTL if it is new.
    pub(crate) fn meet(
        &mut self,
        lane: LaneId,
        process: u64,
        secret: u64,
        address: &[u8],
    ) -> Result<(LinkId, PeerId), BtlError> {
        let lane = &mut self.lanes[usize::from(lane.0)];
        if let Some(&known) = lane.links.get(&process) {
            let contact = &self.contacts[known.0 as usize];
            if contact.link.as_ref().is_some_and(|link| link.is_broken()) {
                return Err(BtlError::Failed("the connection to a peer has failed before".into()));
            }
            return Ok((known, contact.endpoint));
        }
        let endpoint = lane.btl.add_peer(address)?;
        let id = LinkId(self.contacts.len() as u32);
        self.contacts.push(Contact { lane: lane.id, endpoint, pass: secret ^ self.id, link: None });
        lane.links.insert(process, id);
        let share = CREDIT_BUDGET / lane.links.len();
        lane.credit =
            share.min(lane.capabilities.max_in_flight).max(2 * lane.capabilities.max_message);
        Ok((id, endpoint))
    }

    /// The link on which a packet with this pass came, if a process that we know sent it.
    #[inline]
    pub(super) fn sender(&mut self, lane: LaneId, pass: u64) -> Option<LinkId> {
        let process = pass ^ self.secret;
        let lane = self.lane(lane);
        if lane.last_sender.is_none_or(|(last, _)| last != process) {
            lane.last_sender = Some((process, *lane.links.get(&process)?));
        }
        lane.last_sender.map(|(_, link)| link)
    }

    #[inline(always)]
    pub(super) fn port(&mut self, id: LinkId) -> Port<'_> {
        let contact = &mut self.contacts[id.0 as usize];
        let lane = &mut self.lanes[usize::from(contact.lane.0)];
        let link =
            contact.link.get_or_insert_with(|| Link::boxed(contact.endpoint, contact.pass, lane));
        Port { id, link, lane, traffic: &mut self.traffic }
    }

    /// Sends what every link has gathered, as far as there is room.
    #[inline(always)]
    pub(crate) fn push_all(&mut self) {
        if !self.traffic.unsent.is_empty() {
            self.push_listed();
        }
    }

    #[inline(never)]
    fn push_listed(&mut self) {
        // A link that lists itself again lands behind the ones still to do.
        for index in (0..self.traffic.unsent.len()).rev() {
            let id = self.traffic.unsent.swap_remove(index);
            self.port(id).push_listed();
        }
    }

    /// Breaks the link to `endpoint`, or every link of the lane.
    pub(super) fn fail(&mut self, lane: LaneId, endpoint: Option<PeerId>, cause: &BtlError) {
        for index in 0..self.contacts.len() {
            let contact = &self.contacts[index];
            if contact.lane == lane && endpoint.is_none_or(|endpoint| endpoint == contact.endpoint)
            {
                self.port(LinkId(index as u32)).fail(cause.clone());
            }
        }
    }

    /// Wakes the helper threads of peers that keep us waiting.
    pub(super) fn nudge_silent_peers(&mut self) {
        let is_waiting = self.traffic.awaited > 0 || !self.traffic.unsent.is_empty();
        if !is_waiting || self.last_nudge.elapsed() < NUDGE_INTERVAL {
            return;
        }
        self.last_nudge = Instant::now();
        for lane in self.lanes.iter_mut().filter(|lane| lane.takes_nudges) {
            for id in lane.links.values() {
                if let Some(link) = &mut self.contacts[id.0 as usize].link {
                    link.nudge_if_silent(&mut *lane.btl);
                }
            }
        }
    }
}
