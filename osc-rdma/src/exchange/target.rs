//! The target's side of a conversation: checks each request, applies it and answers.
//!
//! Nothing that arrives is trusted. Nothing here waits either: requests behind a lock that is not free
//! are kept, in order, while other windows and origins go on.

use std::{collections::VecDeque, ptr};

use super::{Conversation, ConversationId, Exchange, Network};
use crate::{
    attached::Attached,
    btl::Registration,
    control::{LockMode, Signal, Ticket},
    layout::Layout,
    memory::Span,
    operation::{self, Action, Operand, Operation, Place},
    wire::{Access, Fault, Part, Record, Reply, Request, Then},
};

/// The memory that a rank exposes in a window.
pub(crate) enum Exposed {
    Fixed(Span),
    /// Offsets are addresses.
    Dynamic(Attached),
}

impl Exposed {
    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        match self {
            Self::Fixed(span) => span.start(),
            Self::Dynamic(_) => ptr::null_mut(),
        }
    }

    /// Fails unless all of the bytes `low..high` from `offset` are exposed.
    #[inline]
    pub(super) fn check(&self, offset: u64, low: isize, high: isize) -> Result<(), Fault> {
        let (start, end) =
            (offset.wrapping_add_signed(low as i64), offset.wrapping_add_signed(high as i64));
        let is_exposed = start <= end
            && match self {
                Self::Fixed(span) => end <= span.len() as u64,
                Self::Dynamic(attached) => attached.covers(start as usize, end as usize),
            };
        if is_exposed { Ok(()) } else { Err(Fault::NotExposed { start, end }) }
    }
}

#[derive(Default)]
pub(super) struct Inbound {
    lock: Holding,
    /// The requests that came while the lock was awaited, each with its datatype and payload.
    kept: VecDeque<(Request, Option<Layout>, Box<[u8]>)>,
    /// Operations whose first fragment was refused, by offset and count: their others write nothing.
    refused: Vec<(u64, u64, Fault)>,
    pub(super) loans: Vec<Registration>,
}

#[derive(Default)]
enum Holding {
    #[default]
    Nothing,
    Ticket(LockMode, Ticket),
    Lock(LockMode),
}

impl Inbound {
    /// The target data of an access, if it is well-formed and all of its operation is exposed.
    #[inline(always)]
    fn locate<'a>(
        &mut self,
        memory: &Exposed,
        access: &Access,
        layout: Option<&'a Layout>,
    ) -> Result<Operand<'a>, Fault> {
        let (len, unit) = (access.len as usize, access.action.unit());
        let is_swap = matches!(access.action, Action::CompareSwap(_));
        if len != unit && (is_swap || len == 0 || !len.is_multiple_of(unit)) {
            return Err(Fault::Malformed);
        }
        match access.part {
            None => {
                memory.check(access.offset, 0, len as isize)?;
                Ok(Place { offset: access.offset, shape: None }.within(memory.start()))
            }
            Some(_) if is_swap => Err(Fault::Malformed),
            Some(part) => self.locate_part(memory, access, part, layout),
        }
    }

    fn locate_part<'a>(
        &mut self,
        memory: &Exposed,
        access: &Access,
        part: Part,
        layout: Option<&'a Layout>,
    ) -> Result<Operand<'a>, Fault> {
        let Access { action, offset, .. } = *access;
        let (count, position, len) =
            (part.count as usize, part.position as usize, access.len as usize);
        let shape = layout.map(|layout| (layout, count));
        let matches_action =
            |layout: &Layout| action.element().is_none() || action.element() == layout.element();
        let is_sound = layout.map_or(part.layout.is_none(), matches_action)
            && position.is_multiple_of(action.unit());
        let layout = layout.unwrap_or(Layout::bytes());
        let whole = layout
            .footprint(count)
            .filter(|whole| is_sound && len <= whole.len && position <= whole.len - len);
        let whole = whole.ok_or(Fault::Malformed)?;
        let is_last = position + len == whole.len;

        if position > 0
            && let Some(index) =
                self.refused.iter().position(|&(at, of, _)| (at, of) == (offset, part.count))
        {
            return Err(if is_last {
                self.refused.swap_remove(index).2
            } else {
                self.refused[index].2
            });
        }
        // The gaps in a datatype need not be attached. The first fragment then answers for all blocks.
        let checked = memory.check(offset, whole.low, whole.high).or_else(|fault| match memory {
            Exposed::Fixed(_) => Err(fault),
            Exposed::Dynamic(attached) => {
                // More data than is attached has a byte outside, or repeats itself, perhaps endlessly.
                let decisive = whole.len.min(attached.bytes() + 1).max(len);
                layout
                    .blocks(count, position, if position == 0 { decisive } else { len })
                    .try_for_each(|(start, len)| memory.check(offset, start, start + len as isize))
            }
        });
        match checked {
            _ if position > 0 => {}
            // An origin with less data than its target buffer never sends a last fragment.
            Ok(()) => self.refused.retain(|&(at, of, _)| (at, of) != (offset, part.count)),
            Err(_) if is_last => {}
            Err(fault) => self.refused.push((offset, part.count, fault)),
        }
        checked.map(|()| Place { offset, shape }.within(memory.start()).skip(position))
    }
}

impl Conversation {
    #[inline]
    fn reply(&self, network: &mut Network, reply: Reply) {
        self.port(network).append(Record::Reply(reply));
    }
}

impl Exchange {
    #[inline(always)]
    pub(super) fn on_request(
        &mut self,
        id: ConversationId,
        request: Request,
        layout: Option<Layout>,
        payload: &[u8],
    ) {
        let inbound = &mut self.conversations[id.0].inbound;
        if matches!(inbound.lock, Holding::Ticket(..)) {
            inbound.kept.push_back((request, layout, payload.into()));
        } else {
            self.serve(id, request, layout.as_ref(), payload);
        }
    }

    /// Resumes the origins whose lock has become free.
    #[inline]
    pub(super) fn grant_locks(&mut self) {
        if !self.blocked.is_empty() {
            self.grant_waiting_locks();
        }
    }

    fn grant_waiting_locks(&mut self) {
        for index in (0..self.blocked.len()).rev() {
            let id = self.blocked[index];
            let conversation = &mut self.conversations[id.0];
            if let Holding::Ticket(mode, ticket) = &mut conversation.inbound.lock
                && self.sites[conversation.site.0].control.lock().try_acquire(ticket)
            {
                conversation.inbound.lock = Holding::Lock(*mode);
                self.blocked.swap_remove(index);
                for (request, layout, payload) in std::mem::take(&mut conversation.inbound.kept) {
                    self.on_request(id, request, layout, &payload);
                }
            }
        }
    }

    #[inline(always)]
    fn serve(
        &mut self,
        id: ConversationId,
        request: Request,
        layout: Option<&Layout>,
        payload: &[u8],
    ) {
        let conversation = &mut self.conversations[id.0];
        let control = self.sites[conversation.site.0].control;
        match (request, &conversation.inbound.lock) {
            (Request::Access(access), _) => self.serve_access(id, &access, layout, payload),
            (Request::Flush, _) => conversation.reply(&mut self.network, Reply::Flushed),
            (Request::Signal(signal), _) => control.signals().raise(signal, conversation.rank),
            (Request::Borrow { offset, len }, _) => self.lend(id, offset, len),
            (Request::GiveBack, _) => self.take_back(id, payload),
            (Request::Lock(mode), Holding::Nothing) => {
                let mut ticket = control.lock().request(mode);
                conversation.inbound.lock = if control.lock().try_acquire(&mut ticket) {
                    Holding::Lock(mode)
                } else {
                    self.blocked.push(id);
                    Holding::Ticket(mode, ticket)
                };
            }
            (Request::Unlock, &Holding::Lock(mode)) => {
                control.lock().release(mode);
                conversation.inbound.lock = Holding::Nothing;
            }
            (Request::Lock(_) | Request::Unlock, _) => {
                conversation.reply(
                    &mut self.network,
                    Reply::Refused { fetches: false, fault: Fault::Malformed },
                );
            }
        }
    }

    #[inline(always)]
    fn serve_access(
        &mut self,
        id: ConversationId,
        access: &Access,
        layout: Option<&Layout>,
        payload: &[u8],
    ) {
        let conversation = &mut self.conversations[id.0];
        let site = &self.sites[conversation.site.0];
        let (action, len) = (access.action, access.len as usize);
        // An answer has to fit a message.
        let fits = !action.fetches() || self.network.port(conversation.link).can_carry(len);
        let located = if fits {
            conversation.inbound.locate(&site.memory, access, layout)
        } else {
            Err(Fault::Malformed)
        };
        match located {
            Ok(target) => {
                let origin = Operand::Run(payload.as_ptr().cast_mut());
                let (start, locks) = (site.memory.start(), site.control.ranges());
                if action.fetches() {
                    let data = Record::Reply(Reply::Data { len: access.len });
                    conversation.port(&mut self.network).append_with(data, |answer| {
                        let result = Operand::Run(answer.as_mut_ptr());
                        // SAFETY: `locate` checked the target and the length, for which the payload and
                        // the answer are sized.
                        unsafe {
                            operation::apply(
                                Operation { action, origin, result, len },
                                target,
                                start,
                                locks,
                            )
                        }
                    });
                } else {
                    let result = Operand::UNUSED;
                    // SAFETY: as above, with no answer.
                    unsafe {
                        operation::apply(
                            Operation { action, origin, result, len },
                            target,
                            start,
                            locks,
                        )
                    }
                }
                if let Then::Notify { counter } = access.then {
                    site.control.signals().raise(Signal::Notify { counter }, conversation.rank);
                }
            }
            Err(fault) => conversation
                .reply(&mut self.network, Reply::Refused { fetches: action.fetches(), fault }),
        }
        if access.then == Then::Flush {
            conversation.reply(&mut self.network, Reply::Flushed);
        }
    }
}
