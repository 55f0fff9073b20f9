//! An origin's commands and transfers to one peer, and the order between them.

use std::sync::atomic::Ordering::Relaxed;

use super::{context::Context, peer::PeerState, window::Transfer};
use crate::{
    btl::{Btl, BtlError, Posted, Token},
    completion::{Access, Counters, FlushLevel, Holds, Touched},
    operation::Operand,
    span::Span,
    wire::{Command, Record, Reply},
    worker::interface::InterfaceId,
};

/// How many transfers a worker keeps under way.
const MAX_TRANSFERS: usize = 256;

impl Context<'_> {
    /// Tells flushes that this peer has something to wait for.
    #[inline]
    pub(crate) fn mark_busy(&mut self) {
        self.window.table.peer(self.peer.rank).is_busy.store(true, Relaxed);
        if !self.peer.is_active {
            self.peer.is_active = true;
            self.window.active.push(self.peer.slot);
            self.window.table.is_busy.store(true, Relaxed);
        }
    }

    /// Appends a command that the next flush confirms.
    pub(crate) fn command(&mut self, command: Command, payload: &[u8]) {
        self.mark_busy();
        self.append(Record::Command(command), payload);
        self.peer.outstanding.is_unconfirmed = true;
    }

    /// Sends a command whose reply fills `answer`, and returns the point at which it has.
    ///
    /// # Safety
    /// `answer` must stay writable until then, or until the window has failed.
    pub(crate) unsafe fn request(
        &mut self,
        command: Command,
        payload: &[u8],
        answer: &mut [u8],
    ) -> Counters {
        self.command(command, payload);
        let outstanding = &mut self.peer.outstanding;
        // SAFETY: the caller's promise.
        unsafe { outstanding.expect_data(Operand::Run(answer.as_mut_ptr()), answer.len()) };
        self.endpoint.await_reply();
        self.endpoint.push();
        self.peer.outstanding.counters(FlushLevel::Local).only_replies()
    }

    /// Makes sure that a reply will cover every command so far.
    #[inline]
    pub(crate) fn confirm(&mut self) {
        if self.peer.outstanding.is_unconfirmed {
            self.select_window();
            self.endpoint.append(Record::Command(Command::Flush));
            self.endpoint.push();
            self.endpoint.await_reply();
            self.peer.outstanding.expect_flushed();
        }
    }

    /// Notes that an operation goes as messages, unless it would overtake a transfer on the same bytes.
    #[inline(always)]
    pub(crate) fn admit_message(&mut self, access: Access) -> bool {
        let PeerState { outstanding, by_messages, by_transfers, .. } = self.peer;
        if outstanding.has_transfers() && by_transfers.conflicts_with(&access) {
            return false;
        }
        if !outstanding.has_messages() {
            *by_messages = Touched::default();
        }
        by_messages.add(access);
        true
    }

    /// Whether messages that write may not have been applied yet.
    pub(crate) fn has_writing_messages(&self) -> bool {
        self.peer.outstanding.has_messages() && self.peer.by_messages.has_writes()
    }

    /// Notes that an operation goes by RDMA, unless it would overtake another on the same bytes. What it then
    /// waits for has been asked for.
    pub(crate) fn admit_transfer(&mut self, access: Access) -> bool {
        if self.peer.outstanding.has_messages() && self.peer.by_messages.conflicts_with(&access) {
            self.confirm();
            return false;
        }
        let PeerState { outstanding, by_transfers, .. } = self.peer;
        if !outstanding.has_transfers() {
            *by_transfers = Touched::default();
        } else if by_transfers.crosses(&access) {
            return false;
        }
        by_transfers.add(access);
        true
    }

    #[inline]
    pub(crate) fn handle_reply(&mut self, reply: Reply, payload: &[u8]) {
        if self.peer.outstanding.handle_reply(self.peer.rank, reply, payload) {
            self.peer.outstanding.finish_requests(&mut self.queues.finished);
            self.endpoint.forget_replies(1);
        }
    }

    /// Whether a transfer of `len` bytes may start.
    pub(crate) fn may_transfer(&mut self, interface: InterfaceId, len: usize) -> bool {
        let step = self.endpoint.interfaces[interface].capabilities.rdma_step;
        self.queues.transfers.len() < MAX_TRANSFERS
            && self.endpoint.state.transfers.has_room(step, len)
    }

    /// As [`Self::post`], or `None` if the transfer may not start yet.
    pub(crate) fn transfer(
        &mut self,
        interface: InterfaceId,
        len: usize,
        holds: Holds,
        start: impl FnOnce(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Option<Result<Posted, BtlError>> {
        self.may_transfer(interface, len).then(|| self.post(interface, len, holds, start))
    }

    /// Has `start` start a transfer of `len` bytes, and keeps track of it.
    pub(crate) fn post(
        &mut self,
        interface: InterfaceId,
        len: usize,
        holds: Holds,
        start: impl FnOnce(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Result<Posted, BtlError> {
        let token = self.next_token();
        let posted = start(&mut *self.endpoint.interfaces[interface].btl, token);
        self.endpoint.note_use(interface);
        if posted == Ok(Posted::Pending) {
            self.track(len, holds);
        }
        posted
    }

    /// Sends a record whose payload the BTL reads in place, and returns whether it has.
    ///
    /// # Safety
    /// `payload` must stay readable until the peer has no transfers.
    pub(crate) unsafe fn send_in_place(&mut self, record: Record, payload: Span) -> bool {
        // The kernel would fail on a page that the program opens only on a fault.
        // SAFETY: the caller's promise.
        let is_sent = unsafe {
            payload.touch_pages();
            self.endpoint.send_in_place(record, payload, self.next_token())
        };
        if is_sent {
            self.endpoint.note_use(self.endpoint.state.interface);
            self.track(payload.len(), Holds::buffer(true));
        }
        is_sent
    }

    fn next_token(&self) -> Token {
        Token(self.queues.transfers.vacant_key() as u64)
    }

    fn track(&mut self, len: usize, holds: Holds) {
        let peer = Some((self.peer.slot, self.peer.outstanding.start_transfer(holds)));
        self.queues.transfers.insert(Transfer { peer, endpoint: self.peer.endpoint, len });
        self.endpoint.state.transfers.start(len);
    }
}
