//! The target's side of a conversation: checks each request, applies it and answers.
//!
//! Nothing that arrives is trusted. Nothing here waits either: requests behind a lock that is not free,
//! or ahead of their epoch's post, are kept in order while other windows and origins go on.

use super::{Dialogue, Exchange, exposed::Gate, loan::Loan};
use crate::{
    control::{LockMode, Signal, Ticket},
    layout::Layout,
    operation::{Operand, Operation, apply},
    wire::{Access, Fault, Reader, Record, Reply, Request, Then},
};

#[derive(Default)]
pub(super) struct Inbound {
    standing: Standing,
    /// Whether an exposure epoch is open whose `Start` has not come.
    is_posted: bool,
    kept: Kept,
    gate: Gate,
    pub(super) loans: Vec<Loan>,
}

/// The requests that came while their origin had to wait, each with its datatype, and their payloads.
#[derive(Default)]
struct Kept {
    requests: Vec<(Request, Option<Layout>)>,
    payloads: Vec<u8>,
}

impl Kept {
    /// Whether the room is worth having for the next epoch, which then allocates nothing.
    fn is_small(&self) -> bool {
        self.requests.capacity() <= 16 && self.payloads.capacity() <= 1024
    }
}

/// What the origin holds here, or waits for.
#[derive(Default)]
enum Standing {
    #[default]
    Free,
    AwaitsPost,
    AwaitsLock(LockMode, Ticket),
    Holds(LockMode),
}

impl Standing {
    #[inline(always)]
    fn is_waiting(&self) -> bool {
        matches!(self, Self::AwaitsPost | Self::AwaitsLock(..))
    }
}

impl Exchange {
    /// Resumes the origins whose lock has become free.
    #[inline(always)]
    pub(super) fn grant_locks(&mut self) {
        if !self.agenda.blocked.is_empty() {
            self.grant_waiting_locks();
        }
    }

    #[inline(never)]
    fn grant_waiting_locks(&mut self) {
        for id in std::mem::take(&mut self.agenda.blocked) {
            let mut dialogue = self.resume(id);
            if dialogue.try_lock() {
                dialogue.serve_kept();
            }
        }
    }
}

impl Dialogue<'_> {
    /// Opens an exposure epoch to an origin that uses [`Self::request_start`].
    pub(crate) fn post(&mut self) {
        let inbound = &mut self.conversation.inbound;
        if matches!(inbound.standing, Standing::AwaitsPost) {
            inbound.standing = Standing::Free;
            self.serve_kept();
            self.push();
        } else {
            inbound.is_posted = true;
        }
    }

    fn serve_kept(&mut self) {
        let mut kept = std::mem::take(&mut self.conversation.inbound.kept);
        let mut payloads = &kept.payloads[..];
        for (request, layout) in kept.requests.drain(..) {
            let payload;
            (payload, payloads) = payloads.split_at(Record::Request(request).payload_len());
            self.serve_or_keep(request, layout, payload);
        }
        if kept.is_small() && self.conversation.inbound.kept.requests.is_empty() {
            kept.payloads.clear();
            self.conversation.inbound.kept = kept;
        }
    }

    /// Takes in the next record if it is a request or a reply. `None` if it is malformed.
    ///
    /// The commonest records are recognised first, and served straight from their bytes.
    #[inline(always)]
    pub(super) fn take(&mut self, records: &mut Reader<'_>) -> Option<()> {
        let is_blocked = self.conversation.inbound.standing.is_waiting();
        if !is_blocked && let Some((access, payload)) = Access::decode_whole(records) {
            self.serve_access(&access, None, payload);
        } else if !is_blocked && Request::decode_flush(records) {
            self.reply(Reply::Flushed);
        } else if let Some((reply, payload)) = Reply::decode_answer(records) {
            self.on_reply(reply, payload);
        } else {
            *records = self.reborrow().take_other(*records)?;
        }
        Some(())
    }

    #[inline(never)]
    fn take_other<'a>(&mut self, mut records: Reader<'a>) -> Option<Reader<'a>> {
        match Record::decode(&mut records)? {
            (Record::Request(request), payload) => {
                let layout = match request {
                    Request::Access(access) => {
                        access.part.and_then(|part| self.port.link.layout(part.layout?))
                    }
                    _ => None,
                };
                self.serve_or_keep(request, layout, payload);
            }
            (Record::Reply(reply), payload) => self.on_reply(reply, payload),
            _ => return None,
        }
        Some(records)
    }

    fn serve_or_keep(&mut self, request: Request, layout: Option<Layout>, payload: &[u8]) {
        let (inbound, control) = (&mut self.conversation.inbound, self.site.control);
        match (request, &inbound.standing) {
            (_, standing) if standing.is_waiting() => {
                inbound.kept.requests.push((request, layout));
                inbound.kept.payloads.extend_from_slice(payload);
            }
            (Request::Access(access), _) => self.serve_access(&access, layout.as_ref(), payload),
            (Request::Flush, _) => self.reply(Reply::Flushed),
            (Request::Signal(signal), _) => control.signals().raise(signal, self.conversation.rank),
            (Request::Borrow { offset, len }, _) => self.lend(offset, len),
            (Request::GiveBack, _) => self.take_back(payload),
            (Request::Start, Standing::Free) if inbound.is_posted => inbound.is_posted = false,
            (Request::Start, Standing::Free) => inbound.standing = Standing::AwaitsPost,
            (Request::Lock(mode), Standing::Free) => {
                inbound.standing = Standing::AwaitsLock(mode, control.lock().request(mode));
                self.try_lock();
            }
            (Request::Unlock, &Standing::Holds(mode)) => {
                control.lock().release(mode);
                inbound.standing = Standing::Free;
            }
            (Request::Start | Request::Lock(_) | Request::Unlock, _) => {
                self.refuse(false, Fault::Malformed)
            }
        }
    }

    /// Whether the origin's ticket has been granted. If not, it is tried again later.
    fn try_lock(&mut self) -> bool {
        let standing = &mut self.conversation.inbound.standing;
        if let Standing::AwaitsLock(mode, ticket) = standing {
            if !self.site.control.lock().try_acquire(ticket) {
                self.agenda.blocked.push(self.conversation.id);
                return false;
            }
            *standing = Standing::Holds(*mode);
        }
        true
    }

    #[inline(always)]
    fn serve_access(&mut self, access: &Access, layout: Option<&Layout>, payload: &[u8]) {
        let (action, len) = (access.action, access.len as usize);
        // An answer has to fit a message.
        let located = if !action.fetches() || self.port.can_carry(len) {
            self.conversation.inbound.gate.locate(&self.site.memory, access, layout)
        } else {
            Err(Fault::Malformed)
        };
        match located {
            Ok(target) => {
                let (start, control) = (self.site.memory.start(), self.site.control);
                let origin = Operand::Run(payload.as_ptr().cast_mut());
                if action.fetches() {
                    self.select();
                    self.port.append_with(
                        Record::Reply(Reply::Data { len: access.len }),
                        |answer| {
                            let operation = Operation {
                                action,
                                origin,
                                result: Operand::Run(answer.as_mut_ptr()),
                                len,
                            };
                            // SAFETY: `locate` checked the target and the length, for which the payload and
                            // the answer are sized.
                            unsafe { apply(operation, target, start, control.ranges()) }
                        },
                    );
                } else {
                    let operation = Operation { action, origin, result: Operand::UNUSED, len };
                    // SAFETY: as above, with no answer.
                    unsafe { apply(operation, target, start, control.ranges()) }
                }
                if let Then::Notify { counter } = access.then {
                    control.signals().raise(Signal::Notify { counter }, self.conversation.rank);
                }
            }
            Err(fault) => self.reborrow().refuse(action.fetches(), fault),
        }
        if access.then == Then::Flush {
            self.reply(Reply::Flushed);
        }
    }

    #[inline(always)]
    fn reply(&mut self, reply: Reply) {
        self.select();
        self.port.append(Record::Reply(reply));
    }

    #[cold]
    fn refuse(&mut self, fetches: bool, fault: Fault) {
        self.reply(Reply::Refused { fetches, fault });
    }
}
