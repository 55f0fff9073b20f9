//! Loans: registrations of a dynamic window's memory, for the length of one large transfer.
//!
//! Registering every attached region would mean publishing each, and withdrawing each from every peer.
//! So the origin asks for the range that it needs, the owner checks and registers it, and the origin
//! gives it back. The owner refuses with an empty registration, and messages then do the work.

use super::{Dialogue, Exchange, SiteId};
use crate::{
    btl::{Registration, RemoteRegion},
    memory::Span,
    operation::{Operand, Place},
    wire::{Record, Reply, Request},
};

/// The bytes of a published registration.
pub(crate) type Published = [u8; Registration::PUBLISHED_LEN];

/// A part of the window that is registered for one origin.
pub(super) struct Loan {
    offset: u64,
    len: isize,
    pub(super) registration: Registration,
}

impl Exchange {
    /// Ends the loans of memory that is no longer exposed. An origin gives one back at its leisure.
    pub(crate) fn recall_loans(&mut self, site: SiteId) {
        let site = &self.windows.sites[site.0];
        for id in &site.conversations {
            let conversation = &mut self.windows.conversations[id.0];
            let is_withdrawn =
                |loan: &mut Loan| site.memory.check(loan.offset, 0, loan.len).is_err();
            for loan in conversation.inbound.loans.extract_if(.., is_withdrawn) {
                self.network.port(conversation.link).lane.btl.deregister(loan.registration);
            }
        }
    }
}

impl Dialogue<'_> {
    /// Asks for a loan, and returns false if that has to wait for the lock or the post.
    ///
    /// # Safety
    /// `answer` must stay writable until the conversation is locally complete or its window has failed.
    pub(crate) unsafe fn borrow(&mut self, offset: u64, len: u64, answer: *mut Published) -> bool {
        if !self.confirm_admission() {
            return false;
        }
        self.request(Request::Borrow { offset, len }, &[]);
        // SAFETY: the caller's promise.
        unsafe {
            self.conversation.outbound.expect_data(
                Operand::Run(answer.cast()),
                size_of::<Published>(),
                &mut self.port,
            )
        };
        true
    }

    /// The region in the answer to [`Self::borrow`].
    pub(crate) fn borrowed(&self, answer: &Published) -> Option<RemoteRegion> {
        RemoteRegion::parse(self.port.link.endpoint, answer)
    }

    /// Gives a loan back. No transfer may be under way on it.
    pub(crate) fn give_back(&mut self, answer: &Published) {
        self.request(Request::GiveBack, answer);
    }

    pub(super) fn lend(&mut self, offset: u64, len: u64) {
        let memory = &self.site.memory;
        let is_exposed =
            isize::try_from(len).is_ok_and(|len| len > 0 && memory.check(offset, 0, len).is_ok());
        let span = Place { offset, shape: None }.within(memory.start()).run(len as usize);
        // SAFETY: the memory is exposed, and the loan is recalled when it no longer is.
        let register = |span: Span| unsafe { self.port.lane.btl.register(span) }.ok();
        let registration = span.filter(|_| is_exposed).and_then(register);
        let published = registration.as_ref().map_or(Registration::NOTHING, Registration::publish);
        self.conversation.inbound.loans.extend(registration.map(|registration| Loan {
            offset,
            len: len as isize,
            registration,
        }));
        self.select();
        let data = Record::Reply(Reply::Data { len: published.len() as u32 });
        self.port.append_with(data, |space| space.copy_from_slice(&published));
    }

    pub(super) fn take_back(&mut self, published: &[u8]) {
        let loans = &mut self.conversation.inbound.loans;
        if let Some(index) = loans.iter().position(|loan| loan.registration.publish() == published)
        {
            self.port.lane.btl.deregister(loans.swap_remove(index).registration);
        }
    }
}
