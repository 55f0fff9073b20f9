//! An ordered stream of records to one process, over a BTL that promises no order.
//!
//! Small records gather in a batch, which leaves when it is full or somebody needs it to. Large ones
//! are written straight into the BTL's buffer. Appending never fails and never waits: what the BTL has
//! no room for joins a backlog. That is bounded by credit, which the origin spends on a request and its
//! reply together before it sends either, so a reply never waits for credit.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{
    ConversationId,
    network::{Lane, LinkId, Traffic},
};
use crate::{
    Result,
    btl::{Btl, BtlError, PeerId},
    layout::{Layout, MAX_DESCRIPTION},
    wire::{Header, LAYOUT_SLOTS, MAX_OVERHEAD, Record, Sink},
};

/// What a record costs beyond its data, so that tiny ones are bounded too.
pub(super) const RECORD_COST: usize = 32;

/// A packet further ahead than this cannot be one of ours, since credit bounds what is under way.
const MAX_SEQUENCE_GAP: u32 = 1 << 20;

/// The state of a stream that has been used.
pub(super) struct Link {
    pub(super) endpoint: PeerId,
    pass: u64,

    batch: Box<[u8]>,
    batched: usize,
    backlog: VecDeque<Box<[u8]>>,
    next_out: u32,
    /// Whether the link is in [`Traffic::unsent`].
    listed: bool,
    broken: bool,

    next_in: u32,
    early: FxHashMap<u32, Box<[u8]>>,

    /// Credit spent so far, the part of it that has been asked back, and the part that has come back.
    spent: u64,
    asked: u64,
    returned: u64,
    /// The answers that the peer owes us, and whether it has been silent since the last look.
    awaited: usize,
    silent: bool,

    /// The conversation that records in each direction belong to.
    pub(super) selected_out: Option<ConversationId>,
    pub(super) selected_in: Option<ConversationId>,

    /// The ids of our datatypes that the peer holds, and the slot to replace next.
    described: [u64; LAYOUT_SLOTS],
    next_slot: usize,
    /// The peer's datatypes that we hold, and the description that is coming in.
    layouts: [Option<Layout>; LAYOUT_SLOTS],
    description: Vec<u8>,
}

impl Link {
    #[cold]
    pub(super) fn boxed(endpoint: PeerId, pass: u64, lane: &Lane) -> Box<Self> {
        Box::new(Self {
            endpoint,
            pass,
            batch: vec![0; 2 * lane.batch_len].into(),
            batched: 0,
            backlog: VecDeque::new(),
            next_out: 0,
            listed: false,
            broken: false,
            next_in: 0,
            early: FxHashMap::default(),
            spent: 0,
            asked: 0,
            returned: 0,
            awaited: 0,
            silent: false,
            selected_out: None,
            selected_in: None,
            described: [0; LAYOUT_SLOTS],
            next_slot: 0,
            layouts: Default::default(),
            description: Vec::new(),
        })
    }

    /// Whether this packet is the next one. If it is early, it is kept for [`Self::next_early`].
    #[inline(always)]
    pub(super) fn admit(&mut self, sequence: u32, records: &[u8]) -> bool {
        self.silent = false;
        match sequence.wrapping_sub(self.next_in) {
            0 => {
                self.next_in = self.next_in.wrapping_add(1);
                return true;
            }
            1..MAX_SEQUENCE_GAP => drop(self.early.insert(sequence, records.into())),
            _ => tracing::warn!(
                sequence,
                expected = self.next_in,
                "dropped a packet that is out of sequence"
            ),
        }
        false
    }

    #[inline(always)]
    pub(super) fn next_early(&mut self) -> Option<Box<[u8]>> {
        if self.early.is_empty() {
            return None;
        }
        let records = self.early.remove(&self.next_in)?;
        self.next_in = self.next_in.wrapping_add(1);
        Some(records)
    }

    /// Takes in a piece of a description. One that does not parse leaves its slot empty.
    pub(super) fn learn(&mut self, slot: u8, last: bool, piece: &[u8]) {
        if self.description.len() <= MAX_DESCRIPTION {
            self.description.extend_from_slice(piece);
        }
        if last {
            self.layouts[usize::from(slot)] =
                Layout::decode(&std::mem::take(&mut self.description)).ok();
        }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken
    }

    /// Nudges a peer that we depend on and that has said nothing since the last call.
    pub(super) fn nudge_if_silent(&mut self, btl: &mut dyn Btl) {
        if std::mem::replace(&mut self.silent, true)
            && (self.awaited > 0 || !self.backlog.is_empty())
        {
            btl.ring_doorbell(self.endpoint);
        }
    }

    pub(super) fn layout(&self, slot: u8) -> Option<Layout> {
        self.layouts[usize::from(slot)].clone()
    }
}

/// A link together with the BTL that carries it.
pub(super) struct Port<'a> {
    pub(super) id: LinkId,
    pub(super) link: &'a mut Link,
    pub(super) lane: &'a mut Lane,
    pub(super) traffic: &'a mut Traffic,
}

impl Port<'_> {
    /// A copy for a call that is not inlined, which would otherwise keep this one out of registers.
    #[inline(always)]
    pub(super) fn reborrow(&mut self) -> Port<'_> {
        Port { id: self.id, link: self.link, lane: self.lane, traffic: self.traffic }
    }

    /// Appends a record that has no payload.
    #[inline(always)]
    pub(super) fn append(&mut self, record: Record) {
        self.append_with(record, |_| ());
    }

    /// Appends a record, whose payload `fill` writes at once.
    #[inline(always)]
    pub(super) fn append_with(&mut self, record: Record, fill: impl FnOnce(&mut [u8])) {
        let len = record.len();
        if len >= self.lane.batch_len {
            return self.reborrow().append_large(record, fill);
        }
        let mut space = &mut self.link.batch[self.link.batched..][..len];
        record.encode(&mut space);
        fill(space);
        self.link.batched += len;
        if self.link.batched >= self.lane.batch_len {
            self.push();
        } else {
            self.list();
        }
    }

    #[inline(never)]
    fn append_large(&mut self, record: Record, fill: impl FnOnce(&mut [u8])) {
        if Header::LEN + self.link.batched + record.len() > self.lane.capabilities.max_message {
            self.push();
        }
        self.emit(record.len(), |mut space| {
            record.encode(&mut space);
            fill(space);
        });
    }

    /// Sends the batch, or puts it behind the backlog.
    #[inline(always)]
    pub(super) fn push(&mut self) {
        if self.link.batched > 0 {
            self.reborrow().emit(0, |_| ());
        }
    }

    /// Sends what there is room for, on a link that has been taken off the list of those with unsent records.
    #[inline(always)]
    pub(super) fn push_listed(&mut self) {
        self.link.listed = false;
        if self.is_congested() {
            self.push_backlog();
        }

        if self.is_congested() {
            // The batch may as well go on filling.
            self.list();
        } else {
            self.push();
        }
    }

    /// Whether a record with this payload fits a message.
    #[inline(always)]
    pub(super) fn can_carry(&self, payload_len: usize) -> bool {
        payload_len <= self.lane.capabilities.max_message - MAX_OVERHEAD
    }

    #[inline(always)]
    pub(super) fn is_congested(&self) -> bool {
        !self.link.backlog.is_empty()
    }

    /// Makes a packet of the batch and `len` more bytes.
    #[inline(never)]
    fn emit(&mut self, len: usize, write: impl FnOnce(&mut [u8])) {
        let link = &mut *self.link;
        let header = Header { pass: link.pass, sequence: link.next_out };
        link.next_out = link.next_out.wrapping_add(1);
        let batch = &link.batch[..std::mem::take(&mut link.batched)];
        let total = Header::LEN + batch.len() + len;
        let assemble = |mut packet: &mut [u8]| {
            header.encode(&mut packet);
            packet.bytes(batch);
            write(packet);
        };
        let is_next = link.backlog.is_empty() && !link.broken;
        let reserved = if is_next { self.lane.btl.reserve(link.endpoint, total) } else { Ok(None) };
        if let Ok(Some(packet)) = reserved {
            assemble(packet);
            return self.send_reserved();
        }
        // If the BTL failed, it says so again when the backlog is pushed.
        let mut packet = vec![0; total].into_boxed_slice();
        assemble(&mut packet);
        link.backlog.push_back(packet);
        self.traffic.deferred += 1;
        self.traffic.use_lane(self.lane.id);
        self.list();
    }

    #[inline(never)]
    fn push_backlog(&mut self) {
        while let Some(packet) = self.link.backlog.front()
            && !self.link.broken
        {
            match self.lane.btl.reserve(self.link.endpoint, packet.len()) {
                Ok(Some(buffer)) => {
                    buffer.copy_from_slice(packet);
                    self.link.backlog.pop_front();
                    self.send_reserved();
                }
                Ok(None) => return,
                Err(cause) => self.fail(cause),
            }
        }
        self.link.backlog.clear();
    }

    #[inline(always)]
    fn send_reserved(&mut self) {
        self.traffic.messages += 1;
        self.traffic.use_lane(self.lane.id);
        if let Err(cause) = self.lane.btl.send(self.link.endpoint) {
            self.fail(cause);
        }
    }

    #[inline(always)]
    fn list(&mut self) {
        if !self.link.listed {
            self.link.listed = true;
            self.traffic.unsent.push(self.id);
        }
    }

    /// Gives the stream up: with a packet lost, nothing behind it can be applied.
    #[cold]
    pub(super) fn fail(&mut self, cause: BtlError) {
        self.link.broken = true;
        self.traffic.failures.push((self.id, self.lane.error(cause)));
    }

    /// Whether `cost` more bytes may be under way. If not, the credit that is out has been asked back.
    #[inline(always)]
    pub(super) fn has_credit(&mut self, cost: usize) -> bool {
        let enough = (self.link.spent - self.link.returned) as usize + cost <= self.lane.credit;
        if !enough && self.link.asked == self.link.returned {
            self.reborrow().ping();
        }
        enough
    }

    /// Accounts for records just appended.
    #[inline(always)]
    pub(super) fn spend(&mut self, cost: usize) {
        self.link.spent += cost as u64;
        if (self.link.spent - self.link.asked) as usize >= self.lane.credit / 4 {
            self.reborrow().ping();
        }
    }

    #[cold]
    #[inline(never)]
    fn ping(&mut self) {
        self.link.asked = self.link.spent;
        self.append(Record::Ping(self.link.spent));
        self.await_answer();
    }

    pub(super) fn pong(&mut self, spent: u64) {
        if self.link.returned < spent && spent <= self.link.asked {
            self.link.returned = spent;
            self.forget_answers(1);
        }
    }

    #[inline(always)]
    pub(super) fn await_answer(&mut self) {
        self.link.awaited += 1;
        self.link.silent = false;
        self.traffic.awaited += 1;
    }

    #[inline(always)]
    pub(super) fn forget_answers(&mut self, count: usize) {
        let count = count.min(self.link.awaited);
        self.link.awaited -= count;
        self.traffic.awaited -= count;
    }

    /// The slot in which the peer holds `layout`, which is described to it if need be.
    pub(super) fn describe(&mut self, layout: &Layout) -> Result<u8> {
        if let Some(slot) = self.link.described.iter().position(|&id| id == layout.id()) {
            return Ok(slot as u8);
        }
        let description = layout.encode()?;
        let slot = self.link.next_slot;
        self.link.next_slot = (slot + 1) % LAYOUT_SLOTS;
        self.link.described[slot] = layout.id();
        let mut pieces =
            description.chunks(self.lane.capabilities.max_message - MAX_OVERHEAD).peekable();
        while let Some(piece) = pieces.next() {
            let record = Record::Describe {
                slot: slot as u8,
                last: pieces.peek().is_none(),
                len: piece.len() as u32,
            };
            self.append_with(record, |payload| payload.copy_from_slice(piece));
        }
        self.spend(description.len());
        Ok(slot as u8)
    }
}
