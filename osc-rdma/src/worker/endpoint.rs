//! An endpoint: an ordered stream of records to another worker, over a BTL that promises no order.
//!
//! Small records gather in a batch, which leaves when it is full or somebody needs it to. Large ones
//! are written straight into the BTL's buffer. Appending never fails and never waits: what the BTL has
//! no room for joins a backlog. That is bounded by credit, which the origin spends on a command and its
//! reply together before it sends either, so a reply never waits for credit.
//!
//! An endpoint is working or broken. It breaks for good when a packet may have been lost, since nothing
//! behind that packet can be applied.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use thin_vec::ThinVec;

use super::{
    credit::{Credit, Floor, Loan},
    datatypes::Datatypes,
    interface::{Interface, InterfaceId, InterfaceSet, Interfaces},
    policy::Policy,
    transfers::Transfers,
};
use crate::{
    btl::{Btl, BtlError, PeerId, Token},
    error::{Error, Result},
    layout::Layout,
    span::Span,
    wire::{self, Command, Header, LAYOUT_SLOTS, MAX_OVERHEAD, Reader, Record, Writer},
};

/// A packet further ahead than this cannot be one of ours, since credit bounds what is under way.
const MAX_SEQUENCE_GAP: u32 = 1 << 20;

/// An endpoint's index in its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EndpointId(pub(crate) u32);

impl EndpointId {
    /// Its number in the log.
    #[inline]
    pub(crate) fn index(self) -> u32 {
        self.0
    }
}

/// What the endpoints of a worker have left for it to act on, and their counts.
#[derive(Default)]
pub(crate) struct Activity {
    /// Every endpoint with a batch, a backlog or an idle loan.
    pub(super) unsent: Vec<EndpointId>,
    /// The replies that peers owe on all endpoints.
    pub(super) awaited: usize,
    /// The endpoints that have broken since the handler was last told.
    pub(super) failures: Vec<(EndpointId, Error)>,
    /// Since the worker's lock was taken: the interfaces that have carried something, and those whose
    /// progress thread has to send what the application leaves behind.
    pub(super) used: InterfaceSet,
    pub(super) timed: InterfaceSet,
    /// The interfaces whose use matters, since any traffic wakes their progress thread.
    pub(super) wake_on_traffic: InterfaceSet,
    /// How many endpoints have carried a derived datatype.
    with_datatypes: usize,
    pub(super) messages: u64,
    pub(super) backlogged: u64,
}

impl Activity {
    #[inline]
    pub(super) fn note_use(&mut self, interface: InterfaceId) {
        self.used = self.used.with(interface).intersection(self.wake_on_traffic);
    }
}

pub(crate) struct Endpoint {
    pub(crate) peer: PeerId,
    pub(crate) interface: InterfaceId,
    job_key: u64,
    is_broken: bool,
    /// The size at which a batch leaves, and from which a record is not worth batching.
    pub(crate) batch_len: usize,
    /// The longest payload that fits a message.
    pub(crate) max_payload: usize,
    /// The longest that also fits the credit. Any longer one might wait for ever.
    pub(crate) max_fragment: usize,

    batch: Box<[u8]>,
    batched: usize,
    backlog: VecDeque<Box<[u8]>>,
    next_out: u32,
    /// Whether it is in [`Activity::unsent`].
    is_listed: bool,

    next_in: u32,
    /// The packets that came before their turn, by sequence number.
    early: FxHashMap<u32, Box<[u8]>>,

    pub(crate) credit: Credit,
    loan: Loan,
    /// The peer's requests for credit that are not answered yet, and how many reasons there are to wait.
    owed_credit: ThinVec<(u64, u32)>,
    credit_holds: u32,

    /// The replies that the peer owes, and whether it has sent nothing since the last look.
    awaited: usize,
    is_silent: bool,

    datatypes: Option<Box<Datatypes>>,

    pub(crate) transfers: Transfers,
    /// The handler's slot for what the last [`Record::Select`] in each direction named.
    pub(crate) selected_out: Option<u32>,
    pub(crate) selected_in: Option<u32>,
}

impl Endpoint {
    #[cold]
    pub(super) fn create<'a>(
        slot: &'a mut Option<Box<Self>>,
        peer: PeerId,
        job_key: u64,
        floor: Floor,
        interface: &Interface,
    ) -> &'a mut Box<Self> {
        let max_payload = interface.capabilities.max_message - MAX_OVERHEAD;
        let credit = Credit::new(floor, interface.most_credit());
        slot.insert(Box::new(Self {
            peer,
            interface: interface.id,
            batch_len: interface.batch_len(),
            max_payload,
            max_fragment: max_payload.min(credit.max_fragment()),
            job_key,
            is_broken: false,
            batch: Box::default(),
            batched: 0,
            backlog: VecDeque::new(),
            next_out: 0,
            is_listed: false,
            next_in: 0,
            early: FxHashMap::default(),
            credit,
            loan: Loan::default(),
            owed_credit: ThinVec::new(),
            credit_holds: 0,
            awaited: 0,
            is_silent: false,
            datatypes: None,
            transfers: Transfers::default(),
            selected_out: None,
            selected_in: None,
        }))
    }

    #[inline]
    fn next_header(&mut self) -> Header {
        let sequence = self.next_out;
        self.next_out = sequence.wrapping_add(1);
        Header { job_key: self.job_key, sequence }
    }

    /// Whether this packet is the next one. If it is early, it is kept for [`Self::next_early`].
    #[inline]
    pub(super) fn is_next(&mut self, sequence: u32, records: &[u8]) -> bool {
        self.is_silent = false;
        if sequence == self.next_in && !self.is_broken {
            self.next_in = self.next_in.wrapping_add(1);
            return true;
        }
        self.keep_early(sequence, records);
        false
    }

    #[inline(never)]
    fn keep_early(&mut self, sequence: u32, records: &[u8]) {
        match sequence.wrapping_sub(self.next_in) {
            _ if self.is_broken => {}
            ..MAX_SEQUENCE_GAP => drop(self.early.insert(sequence, records.into())),
            _ => tracing::warn!(sequence, "dropped a packet that is out of sequence"),
        }
    }

    #[inline]
    pub(super) fn next_early(&mut self) -> Option<Box<[u8]>> {
        if self.early.is_empty() {
            return None;
        }
        let records = self.early.remove(&self.next_in)?;
        if self.early.is_empty() {
            self.early.shrink_to_fit();
        }
        self.next_in = self.next_in.wrapping_add(1);
        Some(records)
    }

    /// Wakes a peer that this worker depends on and that has sent nothing since the last call.
    pub(super) fn ring_if_silent(&mut self, btl: &mut dyn Btl) {
        let is_needed = self.awaited > 0 || !self.backlog.is_empty();
        if std::mem::replace(&mut self.is_silent, true) && is_needed {
            btl.ring_doorbell(self.peer);
        }
    }

    /// Keeps the peer's credit while its data is still being held, until [`EndpointMut::release_credit`].
    pub(crate) fn hold_credit(&mut self) {
        self.credit_holds += 1;
    }
}

/// An endpoint, borrowed together with its worker's interfaces.
pub(crate) struct EndpointMut<'a> {
    pub(crate) id: EndpointId,
    pub(crate) state: &'a mut Endpoint,
    pub(crate) interfaces: &'a mut Interfaces,
    pub(super) activity: &'a mut Activity,
}

impl EndpointMut<'_> {
    /// The interface that carries it.
    #[inline]
    pub(crate) fn interface(&mut self) -> &mut Interface {
        &mut self.interfaces[self.state.interface]
    }

    /// Notes that an interface has carried something, which keeps its progress thread out of the way.
    #[inline]
    pub(crate) fn note_use(&mut self, interface: InterfaceId) {
        self.activity.note_use(interface);
    }

    /// Appends a record that has no payload.
    #[inline(always)]
    pub(crate) fn append(&mut self, record: Record) {
        self.append_with(record, |_| ());
    }

    /// Appends a record, whose payload `fill` writes at once.
    #[inline(always)]
    pub(crate) fn append_with(&mut self, record: Record, fill: impl FnOnce(&mut [u8])) {
        let len = record.len();
        if len >= self.state.batch_len {
            return self.append_large(record, fill);
        }
        if self.state.batched + len > self.state.batch.len() {
            self.grow_batch(len);
        }
        let mut space = &mut self.state.batch[self.state.batched..self.state.batched + len];
        record.encode(&mut space);
        fill(space);
        self.state.batched += len;
        if self.state.batched >= self.state.batch_len {
            self.push();
        } else {
            self.list();
        }
    }

    #[cold]
    #[inline(never)]
    fn grow_batch(&mut self, more: usize) {
        let Endpoint { interface, batch, batched, .. } = self.state;
        self.interfaces[*interface].batches.grow(batch, *batched, more);
    }

    #[inline(never)]
    fn append_large(&mut self, record: Record, fill: impl FnOnce(&mut [u8])) {
        if Header::LEN + self.state.batched + record.len()
            > self.interface().capabilities.max_message
        {
            self.push();
        }
        self.send_packet(record.len(), |mut space| {
            record.encode(&mut space);
            fill(space);
        });
    }

    /// Sends a record at once, and has the BTL read its payload in place, as a transfer. Returns whether it has.
    ///
    /// # Safety
    /// `payload` must stay readable until that transfer is over.
    pub(crate) unsafe fn send_in_place(
        &mut self,
        record: Record,
        payload: Span,
        token: Token,
    ) -> bool {
        self.push();
        let Self { state, interfaces, .. } = self;
        let (btl, len) =
            (&mut interfaces[state.interface].btl, Header::LEN + record.len() - payload.len());
        let is_next = state.backlog.is_empty() && !state.is_broken;
        let Some(Ok(Some(mut packet))) = is_next.then(|| btl.reserve(state.peer, len)) else {
            return false;
        };
        state.next_header().encode(&mut packet);
        record.encode(&mut packet);
        self.activity.messages += 1;
        // SAFETY: the caller's promise.
        unsafe { btl.send_with(state.peer, payload, token) }
            .map_err(|cause| self.fail(cause))
            .is_ok()
    }

    /// Sends the batch, or puts it behind the backlog.
    #[inline]
    pub(crate) fn push(&mut self) {
        if self.state.batched > 0 {
            self.send_packet(0, |_| ());
        }
    }

    /// Whether a copy that RDMA could do should go by messages. RDMA also works on a peer that has been stopped.
    #[inline(never)]
    pub(crate) fn prefers_messages(&mut self, is_put: bool, len: usize) -> bool {
        let peer = self.state.peer;
        self.state.transfers.race(is_put, len).picks_alternative()
            && self.interface().btl.is_polling(peer)
    }

    /// Whether a small operation would wait behind bulk data, were it sent now.
    #[inline]
    pub(crate) fn has_bulk(&self) -> bool {
        self.state.transfers.are_under_way() || self.state.credit.is_backed_up()
    }

    /// Keeps little bulk data under way for a while, unless a NIC carries it. A second socket would not help: the time
    /// passes in the kernel's copies, and in the link's one queue.
    #[cold]
    pub(crate) fn throttle(&mut self) {
        if self.interface().offload.is_some() {
            return;
        }
        self.state.transfers.throttle();
        if self.state.credit.is_backed_up() {
            self.state.credit.throttle();
            self.fit_fragments();
        }
    }

    /// Wakes the peer's progress thread for a message whose answer this worker does not wait for.
    pub(crate) fn ring_doorbell(&mut self) {
        let peer = self.state.peer;
        self.interface().btl.ring_doorbell(peer);
    }

    /// Has the progress thread go on soon, should the application not come back.
    #[inline]
    pub(crate) fn start_send_timer(&mut self) {
        self.start_timer_of(self.state.interface);
    }

    /// As [`Self::start_send_timer`], for any interface.
    #[inline]
    pub(crate) fn start_timer_of(&mut self, interface: InterfaceId) {
        self.activity.timed = self.activity.timed.with(interface);
    }

    /// Sends what there is room for, once the endpoint has been taken out of [`Activity::unsent`].
    #[inline]
    pub(super) fn push_listed(&mut self) {
        if self.state.credit.has_idle_loan() {
            self.renew_or_release_loan();
        }
        self.state.is_listed = false;
        if self.is_congested() {
            self.push_backlog();
        }
        // Behind a backlog the batch may as well go on filling.
        if self.is_congested() { self.list() } else { self.push() }
    }

    /// The bytes in its batch.
    #[inline]
    pub(crate) fn batched(&self) -> usize {
        self.state.batched
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.state.batched > 0 || self.is_congested()
    }

    #[inline]
    fn is_congested(&self) -> bool {
        !self.state.backlog.is_empty()
    }

    /// Makes a packet of the batch and `len` more bytes.
    #[inline(never)]
    fn send_packet(&mut self, len: usize, write: impl FnOnce(&mut [u8])) {
        let (id, state) = (self.id, &mut *self.state);
        let header = state.next_header();
        let batch = &state.batch[..std::mem::take(&mut state.batched)];
        let total = Header::LEN + batch.len() + len;
        let assemble = |mut packet: &mut [u8]| {
            header.encode(&mut packet);
            let mut rest = &mut *packet;
            rest.bytes(batch);
            write(rest);
            wire::trace("sends", id.0, Reader(packet));
        };
        let is_next = state.backlog.is_empty() && !state.is_broken;
        let Interface { btl, batches, .. } = &mut self.interfaces[state.interface];
        let reserved = if is_next { btl.reserve(state.peer, total) } else { Ok(None) };
        if let Ok(Some(packet)) = reserved {
            assemble(packet);
            batches.take_back(&mut state.batch);
            return self.send_reserved();
        }
        // If the BTL failed, it says so again when the backlog is pushed.
        let mut packet = vec![0; total].into_boxed_slice();
        assemble(&mut packet);
        batches.take_back(&mut state.batch);
        state.backlog.push_back(packet);
        self.activity.backlogged += 1;
        self.note_use(self.state.interface);
        self.list();
    }

    #[inline(never)]
    fn push_backlog(&mut self) {
        while let Some(packet) = self.state.backlog.front()
            && !self.state.is_broken
        {
            match self.interfaces[self.state.interface].btl.reserve(self.state.peer, packet.len()) {
                Ok(Some(buffer)) => {
                    buffer.copy_from_slice(packet);
                    self.state.backlog.pop_front();
                    self.send_reserved();
                }
                Ok(None) => return,
                Err(cause) => self.fail(cause),
            }
        }
        self.state.backlog = VecDeque::new();
    }

    #[inline]
    fn send_reserved(&mut self) {
        self.activity.messages += 1;
        self.note_use(self.state.interface);
        if let Err(cause) = self.interfaces[self.state.interface].btl.send(self.state.peer) {
            self.fail(cause);
        }
    }

    #[inline]
    fn list(&mut self) {
        if !self.state.is_listed {
            self.state.is_listed = true;
            self.activity.unsent.push(self.id);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, cause: BtlError) {
        self.state.is_broken = true;
        self.handle_credit_release();
        let error = self.interface().error(cause);
        self.activity.failures.push((self.id, error));
    }

    /// Whether `cost` more bytes may be sent. If credit is what they lack, it has been asked back.
    #[inline]
    pub(crate) fn has_credit(&mut self, cost: usize) -> bool {
        if self.is_congested() {
            return false;
        }
        let enough = self.state.credit.covers(cost);
        if !enough && self.state.credit.run_out() {
            self.request_credit();
        }
        enough
    }

    /// Accounts for records just appended.
    #[inline]
    pub(crate) fn spend(&mut self, cost: usize) {
        if self.state.credit.spend(cost) {
            self.request_credit();
        }
    }

    #[cold]
    #[inline(never)]
    fn request_credit(&mut self) {
        let request = self.state.credit.request();
        self.append(request);
        self.await_reply();
    }

    #[cold]
    #[inline(never)]
    fn renew_or_release_loan(&mut self) {
        if self.state.credit.release() {
            self.fit_fragments();
            self.append(Record::CreditRelease);
        } else {
            self.request_credit();
        }
    }

    fn fit_fragments(&mut self) {
        self.state.max_fragment = self.state.max_payload.min(self.state.credit.max_fragment());
    }

    fn datatypes(&mut self) -> &mut Datatypes {
        self.state.datatypes.get_or_insert_with(|| {
            self.activity.with_datatypes += 1;
            Box::default()
        })
    }

    /// The slot in which the peer holds `layout`, which is described to it if need be.
    pub(crate) fn describe(&mut self, layout: &Layout) -> Result<u8> {
        let has_many = self.activity.with_datatypes > Policy::FEW_PEERS;
        if let Some(slot) = self.datatypes().find(layout) {
            return Ok(slot);
        }
        let description = layout.encode()?;
        let slot = self.datatypes().assign(layout, if has_many { 1 } else { LAYOUT_SLOTS as u8 });
        let mut pieces = description.chunks(self.state.max_payload).peekable();
        while let Some(piece) = pieces.next() {
            let (last, len) = (pieces.peek().is_none(), piece.len() as u32);
            let record = Record::Describe { slot, last, len };
            self.append_with(record, |payload| payload.copy_from_slice(piece));
        }
        self.spend(description.len());
        Ok(slot)
    }

    /// The datatype that the peer has described for a command's slot.
    pub(crate) fn layout_of(&self, command: &Command) -> Option<Layout> {
        let Command::Fragment(fragment) = command else { return None };
        self.state.datatypes.as_ref()?.layout(fragment.part?.layout?)
    }

    /// Takes in a record of credit or of a datatype, and drops any other.
    pub(crate) fn handle_record(&mut self, record: Record, payload: &[u8]) {
        match record {
            Record::Describe { slot, last, .. } => self.datatypes().learn(slot, last, payload),
            Record::CreditRequest { spent, wanted } => self.handle_credit_request(spent, wanted),
            Record::CreditReturn { spent, loan } => self.handle_credit_return(spent, loan),
            Record::CreditRelease => self.handle_credit_release(),
            Record::Select { .. } | Record::Command(_) | Record::Reply(_) => {}
        }
    }

    fn handle_credit_request(&mut self, spent: u64, wanted: u32) {
        if self.state.credit_holds > 0 {
            return self.state.owed_credit.push((spent, wanted));
        }
        let budget = &self.interfaces[self.state.interface].budget;
        let answer = self.state.loan.answer(budget, spent, wanted);
        self.append(answer);
    }

    fn handle_credit_return(&mut self, spent: u64, loan: u32) {
        if self.state.credit.handle_return(spent, loan) {
            self.forget_replies(1);
            self.fit_fragments();
            if self.state.credit.has_idle_loan() {
                self.list();
                self.start_send_timer();
            }
        }
    }

    fn handle_credit_release(&mut self) {
        self.state.loan.end(&self.interfaces[self.state.interface].budget);
    }

    /// Undoes one [`Endpoint::hold_credit`].
    pub(crate) fn release_credit(&mut self) {
        self.state.credit_holds -= 1;
        for (spent, wanted) in std::mem::take(&mut self.state.owed_credit) {
            self.handle_credit_request(spent, wanted);
        }
    }

    #[inline]
    pub(crate) fn await_reply(&mut self) {
        self.state.awaited += 1;
        self.state.is_silent = false;
        self.activity.awaited += 1;
    }

    #[inline]
    pub(crate) fn forget_replies(&mut self, count: usize) {
        let count = count.min(self.state.awaited);
        self.state.awaited -= count;
        self.activity.awaited -= count;
    }
}
