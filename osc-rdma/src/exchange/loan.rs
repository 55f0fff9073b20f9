//! Loans: registrations of a dynamic window's memory, for the length of one large transfer.
//!
//! Registering every attached region would mean publishing each, and withdrawing each from every peer.
//! So the origin asks for the range that it needs, the owner checks and registers it, and the origin
//! gives it back. The owner refuses with an empty registration, and messages then do the work.

use super::{ConversationId, Exchange, outbound::Answer};
use crate::{
    btl::{Registration, RemoteRegion},
    memory::Span,
    operation::{Operand, Place},
    wire::{Record, Reply, Request},
};

/// The bytes of a published registration.
pub(crate) type Published = [u8; Registration::PUBLISHED_LEN];

impl Exchange {
    /// Asks for a loan, and returns false if that has to wait for the lock.
    ///
    /// # Safety
    /// `answer` must stay writable until the conversation is locally complete or its window has failed.
    pub(crate) unsafe fn borrow(
        &mut self,
        id: ConversationId,
        offset: u64,
        len: u64,
        answer: *mut Published,
    ) -> bool {
        if !self.confirm_lock(id) {
            return false;
        }
        let conversation = &mut self.conversations[id.0];
        let mut port = conversation.port(&mut self.network);
        port.append(Record::Request(Request::Borrow { offset, len }));
        // SAFETY: the caller's promise.
        let answer = unsafe { Answer::data(Operand::Run(answer.cast()), size_of::<Published>()) };
        conversation.outbound.expect(answer, &mut port);
        true
    }

    /// The region in the answer to [`Self::borrow`].
    pub(crate) fn borrowed(
        &mut self,
        id: ConversationId,
        answer: &Published,
    ) -> Option<RemoteRegion> {
        RemoteRegion::parse(self.network.port(self.conversations[id.0].link).link.endpoint, answer)
    }

    pub(super) fn lend(&mut self, id: ConversationId, offset: u64, len: u64) {
        let conversation = &mut self.conversations[id.0];
        let memory = &self.sites[conversation.site.0].memory;
        let mut port = conversation.port(&mut self.network);
        let is_exposed =
            isize::try_from(len).is_ok_and(|len| len > 0 && memory.check(offset, 0, len).is_ok());
        let span = Place { offset, shape: None }.within(memory.start()).run(len as usize);
        // SAFETY: the memory is exposed, and MPI keeps it so until the origin's epoch or flush has ended,
        // which is after the loan has been given back.
        let register = |span: Span| unsafe { port.lane.btl.register(span) }.ok();
        let registration = span.filter(|_| is_exposed).and_then(register);
        let published = registration.as_ref().map_or(Registration::NOTHING, Registration::publish);
        port.append_with(Record::Reply(Reply::Data { len: published.len() as u32 }), |to| {
            to.copy_from_slice(&published)
        });
        conversation.inbound.loans.extend(registration);
    }

    /// Gives a loan back. No transfer may be under way on it.
    pub(crate) fn give_back(&mut self, id: ConversationId, answer: &Published) {
        let conversation = &mut self.conversations[id.0];
        let mut port = conversation.port(&mut self.network);
        port.append_with(Record::Request(Request::GiveBack), |to| to.copy_from_slice(answer));
        conversation.outbound.unconfirmed = true;
    }

    pub(super) fn take_back(&mut self, id: ConversationId, published: &[u8]) {
        let conversation = &mut self.conversations[id.0];
        let loans = &mut conversation.inbound.loans;
        if let Some(index) = loans.iter().position(|loan| loan.publish() == published) {
            self.network.port(conversation.link).lane.btl.deregister(loans.swap_remove(index));
        }
    }
}
