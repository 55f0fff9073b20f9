//! The messages that engines exchange.
//!
//! A packet is a [`Header`] and any number of [`Record`]s, each followed by its payload. Records take
//! effect in the order in which they were sent, across packets. A small operation, its payload and a
//! flush fit one cache line together.

mod bytes;

pub(crate) use bytes::{Measure, Reader, Sink};

use crate::{
    btl::Registration,
    control::{BARRIER_ROUNDS, LockMode, NOTIFY_COUNTERS, Signal},
    operation::Action,
    reduce::{Element, Op, Reduction},
};

/// Changes with the format of packets, of set-up records or of the control block.
pub(crate) const VERSION: u8 = 1;

/// How many datatype descriptions a process remembers for each peer.
pub(crate) const LAYOUT_SLOTS: usize = 8;

/// No packet needs more for its header, a [`Record::Select`] and the head of one more record.
pub(crate) const MAX_OVERHEAD: usize = 64;

/// A process's name for one of its windows. A freed window's name is not given out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowId(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The receiver's secret, exclusive-or the sender's id: it names the sender and vouches for it.
    pub(crate) pass: u64,
    pub(crate) sequence: u32,
}

impl Header {
    pub(crate) const LEN: usize = 12;

    #[inline]
    pub(crate) fn encode(&self, sink: &mut impl Sink) {
        sink.u64(self.pass);
        sink.u32(self.sequence);
    }

    #[inline]
    pub(crate) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self { pass: reader.u64()?, sequence: reader.u32()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Record {
    /// Until the next `Select`, requests and replies concern this window, where the sender has this rank.
    Select {
        window: WindowId,
        rank: u32,
    },
    /// A piece of the datatype description that replaces the one in `slot`.
    Describe {
        slot: u8,
        last: bool,
        len: u32,
    },
    /// Asks for a `Pong` with the same number, which returns the credit spent so far.
    Ping(u64),
    Pong(u64),
    Request(Request),
    Reply(Reply),
}

/// From origin to target. Those behind a `Lock` wait until it is granted, and behind a `Start` for the post.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Request {
    Access(Access),
    Lock(LockMode),
    Unlock,
    /// Begins an epoch of `Win_start`.
    Start,
    /// Asks for [`Reply::Flushed`].
    Flush,
    Signal(Signal),
    /// Asks for a registration of a part of the window, which comes as [`Reply::Data`].
    Borrow {
        offset: u64,
        len: u64,
    },
    /// Ends the loan whose registration is the payload.
    GiveBack,
}

/// From target to origin. An answer proves that every request before its own has been applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reply {
    /// The answer to an access that fetches.
    Data {
        len: u32,
    },
    Flushed,
    /// An access was not applied. This is its answer if it fetches.
    Refused {
        fetches: bool,
        fault: Fault,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    NotExposed { start: u64, end: u64 },
    Malformed,
}

/// An operation, or one fragment of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Access {
    pub(crate) action: Action,
    /// Where the target buffer starts: an offset in the window, or an address in a dynamic one.
    pub(crate) offset: u64,
    /// The bytes of target data that this record covers.
    pub(crate) len: u32,
    /// Absent if the target buffer is just those bytes.
    pub(crate) part: Option<Part>,
    pub(crate) then: Then,
}

/// The whole target buffer, and a fragment's place in its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    /// The slot of its datatype; absent for plain bytes.
    pub(crate) layout: Option<u8>,
    pub(crate) count: u64,
    pub(crate) position: u64,
}

/// What the target does once an access is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Then {
    Nothing,
    Flush,
    Notify { counter: u8 },
}

/// The first byte of a record.
mod tag {
    pub const SELECT: u8 = 1;
    pub const DESCRIBE: u8 = 2;
    pub const PING: u8 = 3;
    pub const PONG: u8 = 4;
    pub const LOCK_SHARED: u8 = 5;
    pub const LOCK_EXCLUSIVE: u8 = 6;
    pub const LOCK_GUEST: u8 = 7;
    pub const UNLOCK: u8 = 8;
    pub const FLUSH: u8 = 9;
    pub const ARRIVE: u8 = 10;
    pub const POST: u8 = 11;
    pub const COMPLETE: u8 = 12;
    pub const NOTIFY: u8 = 13;
    pub const DATA: u8 = 14;
    pub const FLUSHED: u8 = 15;
    pub const NOT_EXPOSED: u8 = 16;
    pub const MALFORMED: u8 = 17;
    pub const PUT: u8 = 18;
    pub const GET: u8 = 19;
    pub const ACCUMULATE: u8 = 20;
    pub const GET_ACCUMULATE: u8 = 21;
    pub const COMPARE_SWAP: u8 = 22;
    pub const BORROW: u8 = 23;
    pub const GIVE_BACK: u8 = 24;
    pub const START: u8 = 25;
}

/// Stands for an absent element, slot or counter.
const NONE: u8 = 0xff;
/// In the place of a counter: [`Then::Flush`].
const THEN_FLUSH: u8 = 0xfe;
/// In the place of a slot: no [`Part`] follows.
const WHOLE: u8 = 0xfe;

impl Record {
    /// The bytes that follow the record's head.
    #[inline(always)]
    pub(crate) fn payload_len(&self) -> usize {
        match *self {
            Self::Describe { len, .. } | Self::Reply(Reply::Data { len }) => len as usize,
            Self::Request(Request::Access(access)) => {
                access.action.operand_len(access.len as usize)
            }
            Self::Request(Request::GiveBack) => Registration::PUBLISHED_LEN,
            _ => 0,
        }
    }

    /// The bytes of head and payload.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        let mut head = Measure(0);
        self.encode(&mut head);
        head.0 + self.payload_len()
    }

    /// Whether a record follows, and is a request or a reply.
    #[inline(always)]
    pub(crate) fn is_for_window(reader: &Reader<'_>) -> bool {
        reader.0.first().is_some_and(|&tag| tag > tag::PONG)
    }

    /// Writes the head.
    #[inline(always)]
    pub(crate) fn encode(&self, sink: &mut impl Sink) {
        match *self {
            Self::Select { window, rank } => {
                sink.u8(tag::SELECT);
                sink.u32(window.0);
                sink.u32(rank);
            }
            Self::Describe { slot, last, len } => {
                sink.bytes(&[tag::DESCRIBE, slot, last.into()]);
                sink.u32(len);
            }
            Self::Ping(spent) => {
                sink.u8(tag::PING);
                sink.u64(spent);
            }
            Self::Pong(spent) => {
                sink.u8(tag::PONG);
                sink.u64(spent);
            }
            Self::Request(Request::Access(access)) => access.encode(sink),
            Self::Request(Request::Lock(LockMode::Shared)) => sink.u8(tag::LOCK_SHARED),
            Self::Request(Request::Lock(LockMode::Exclusive)) => sink.u8(tag::LOCK_EXCLUSIVE),
            Self::Request(Request::Lock(LockMode::Guest)) => sink.u8(tag::LOCK_GUEST),
            Self::Request(Request::Unlock) => sink.u8(tag::UNLOCK),
            Self::Request(Request::Start) => sink.u8(tag::START),
            Self::Request(Request::Flush) => sink.u8(tag::FLUSH),
            Self::Request(Request::Signal(Signal::Arrive { round, barrier })) => {
                sink.bytes(&[tag::ARRIVE, round]);
                sink.u32(barrier);
            }
            Self::Request(Request::Signal(Signal::Post)) => sink.u8(tag::POST),
            Self::Request(Request::Signal(Signal::Complete)) => sink.u8(tag::COMPLETE),
            Self::Request(Request::Signal(Signal::Notify { counter })) => {
                sink.bytes(&[tag::NOTIFY, counter])
            }
            Self::Request(Request::Borrow { offset, len }) => {
                sink.u8(tag::BORROW);
                sink.u64(offset);
                sink.u64(len);
            }
            Self::Request(Request::GiveBack) => sink.u8(tag::GIVE_BACK),
            Self::Reply(Reply::Data { len }) => {
                sink.u8(tag::DATA);
                sink.u32(len);
            }
            Self::Reply(Reply::Flushed) => sink.u8(tag::FLUSHED),
            Self::Reply(Reply::Refused { fetches, fault: Fault::NotExposed { start, end } }) => {
                sink.bytes(&[tag::NOT_EXPOSED, fetches.into()]);
                sink.u64(start);
                sink.u64(end);
            }
            Self::Reply(Reply::Refused { fetches, fault: Fault::Malformed }) => {
                sink.bytes(&[tag::MALFORMED, fetches.into()]);
            }
        }
    }

    /// Parses a record and its payload. Slots, rounds and counters in it are within their arrays.
    #[inline(always)]
    pub(crate) fn decode<'a>(reader: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        let signal = |signal| Self::Request(Request::Signal(signal));
        let record = match reader.u8()? {
            tag::SELECT => Self::Select { window: WindowId(reader.u32()?), rank: reader.u32()? },
            tag::DESCRIBE => Self::Describe {
                slot: below(reader.u8()?, LAYOUT_SLOTS)?,
                last: flag(reader)?,
                len: reader.u32()?,
            },
            tag::PING => Self::Ping(reader.u64()?),
            tag::PONG => Self::Pong(reader.u64()?),
            tag::LOCK_SHARED => Self::Request(Request::Lock(LockMode::Shared)),
            tag::LOCK_EXCLUSIVE => Self::Request(Request::Lock(LockMode::Exclusive)),
            tag::LOCK_GUEST => Self::Request(Request::Lock(LockMode::Guest)),
            tag::UNLOCK => Self::Request(Request::Unlock),
            tag::START => Self::Request(Request::Start),
            tag::FLUSH => Self::Request(Request::Flush),
            tag::ARRIVE => signal(Signal::Arrive {
                round: below(reader.u8()?, BARRIER_ROUNDS)?,
                barrier: reader.u32()?,
            }),
            tag::POST => signal(Signal::Post),
            tag::COMPLETE => signal(Signal::Complete),
            tag::NOTIFY => {
                signal(Signal::Notify { counter: below(reader.u8()?, NOTIFY_COUNTERS)? })
            }
            tag::BORROW => {
                Self::Request(Request::Borrow { offset: reader.u64()?, len: reader.u64()? })
            }
            tag::GIVE_BACK => Self::Request(Request::GiveBack),
            tag::DATA => Self::Reply(Reply::Data { len: reader.u32()? }),
            tag::FLUSHED => Self::Reply(Reply::Flushed),
            tag::NOT_EXPOSED => Self::Reply(Reply::Refused {
                fetches: flag(reader)?,
                fault: Fault::NotExposed { start: reader.u64()?, end: reader.u64()? },
            }),
            tag::MALFORMED => {
                Self::Reply(Reply::Refused { fetches: flag(reader)?, fault: Fault::Malformed })
            }
            other => Self::Request(Request::Access(Access::decode(other, reader)?)),
        };
        Some((record, reader.bytes(record.payload_len())?))
    }
}

impl Request {
    /// Takes a [`Self::Flush`], if one is next.
    #[inline(always)]
    pub(crate) fn decode_flush(reader: &mut Reader<'_>) -> bool {
        reader.attempt(|reader| reader.u8().filter(|&tag| tag == tag::FLUSH)).is_some()
    }
}

impl Reply {
    /// Takes a reply and its payload, if one that refuses nothing is next.
    #[inline(always)]
    pub(crate) fn decode_answer<'a>(reader: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        reader.attempt(|reader| match reader.u8()? {
            tag::FLUSHED => Some((Self::Flushed, &[][..])),
            tag::DATA => reader.blob().map(|data| (Self::Data { len: data.len() as u32 }, data)),
            _ => None,
        })
    }
}

impl Access {
    /// Takes an access and its payload, if one without a [`Part`] is next.
    #[inline(always)]
    pub(crate) fn decode_whole<'a>(reader: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        let &[tag @ tag::PUT..=tag::COMPARE_SWAP, _, _, _, WHOLE, ..] = reader.0 else {
            return None;
        };
        reader.attempt(
            #[inline(always)]
            |reader| {
                reader.u8()?;
                let access = Self::decode(tag, reader)?;
                Some((access, reader.bytes(access.action.operand_len(access.len as usize))?))
            },
        )
    }

    #[inline(always)]
    fn encode(&self, sink: &mut impl Sink) {
        let codes = |reduction: Reduction| {
            (reduction.op().code(), reduction.element().map_or(NONE, Element::code))
        };
        let (tag, (op, element)) = match self.action {
            Action::Put => (tag::PUT, (NONE, NONE)),
            Action::Get => (tag::GET, (NONE, NONE)),
            Action::Accumulate(reduction) => (tag::ACCUMULATE, codes(reduction)),
            Action::GetAccumulate(reduction) => (tag::GET_ACCUMULATE, codes(reduction)),
            Action::CompareSwap(element) => (tag::COMPARE_SWAP, (NONE, element.code())),
        };
        let then = match self.then {
            Then::Nothing => NONE,
            Then::Flush => THEN_FLUSH,
            Then::Notify { counter } => counter,
        };
        sink.bytes(&[
            tag,
            op,
            element,
            then,
            self.part.map_or(WHOLE, |part| part.layout.unwrap_or(NONE)),
        ]);
        sink.u64(self.offset);
        sink.u32(self.len);
        if let Some(part) = self.part {
            sink.u64(part.count);
            sink.u64(part.position);
        }
    }

    #[inline(always)]
    fn decode(tag: u8, reader: &mut Reader<'_>) -> Option<Self> {
        let [op, element, then, slot] = reader.array()?;
        let element = if element == NONE { None } else { Some(Element::from_code(element)?) };
        let reduction = || Reduction::new(Op::from_code(op)?, element);
        let action = match tag {
            tag::PUT => Action::Put,
            tag::GET => Action::Get,
            tag::ACCUMULATE => Action::Accumulate(reduction()?),
            tag::GET_ACCUMULATE => Action::GetAccumulate(reduction()?),
            tag::COMPARE_SWAP => {
                Action::CompareSwap(element.filter(|element| element.is_comparable())?)
            }
            _ => return None,
        };
        let then = match then {
            NONE => Then::Nothing,
            THEN_FLUSH => Then::Flush,
            counter => Then::Notify { counter: below(counter, NOTIFY_COUNTERS)? },
        };
        let (offset, len) = (reader.u64()?, reader.u32()?);
        let part = if slot == WHOLE {
            None
        } else {
            let layout = if slot == NONE { None } else { Some(below(slot, LAYOUT_SLOTS)?) };
            Some(Part { layout, count: reader.u64()?, position: reader.u64()? })
        };
        Some(Self { action, offset, len, part, then })
    }
}

#[inline(always)]
fn below(index: u8, limit: usize) -> Option<u8> {
    (usize::from(index) < limit).then_some(index)
}

#[inline(always)]
fn flag(reader: &mut Reader<'_>) -> Option<bool> {
    below(reader.u8()?, 2).map(|value| value == 1)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn access(action: Action, part: Option<Part>, then: Then) -> Record {
        Record::Request(Request::Access(Access { action, offset: 1 << 40, len: 8, part, then }))
    }

    fn sum() -> Reduction {
        Reduction::new(Op::Sum, Some(Element::I64)).unwrap()
    }

    fn samples() -> Vec<Record> {
        let part = |layout| Some(Part { layout, count: 1 << 33, position: 1 << 34 });
        let fault = Fault::NotExposed { start: 5, end: u64::MAX };
        let signals = [
            Signal::Arrive { round: 31, barrier: 9 },
            Signal::Post,
            Signal::Complete,
            Signal::Notify { counter: 63 },
        ];
        let locks = [LockMode::Shared, LockMode::Exclusive, LockMode::Guest];
        let mut records = vec![
            Record::Select { window: WindowId(7), rank: 4095 },
            Record::Describe { slot: 7, last: true, len: 3 },
            Record::Ping(1 << 35),
            Record::Pong(1 << 35),
            Record::Request(Request::Unlock),
            Record::Request(Request::Start),
            Record::Request(Request::Flush),
            Record::Request(Request::Borrow { offset: 1 << 46, len: 1 << 33 }),
            Record::Request(Request::GiveBack),
            Record::Reply(Reply::Data { len: 5 }),
            Record::Reply(Reply::Flushed),
            Record::Reply(Reply::Refused { fetches: true, fault }),
            Record::Reply(Reply::Refused { fetches: false, fault: Fault::Malformed }),
            access(Action::Put, None, Then::Notify { counter: 3 }),
            access(Action::Get, part(None), Then::Nothing),
            access(Action::Accumulate(sum()), part(Some(2)), Then::Flush),
            access(
                Action::GetAccumulate(Reduction::new(Op::NoOp, None).unwrap()),
                None,
                Then::Nothing,
            ),
            access(Action::CompareSwap(Element::I64), None, Then::Nothing),
        ];
        records.extend(signals.map(|signal| Record::Request(Request::Signal(signal))));
        records.extend(locks.map(|mode| Record::Request(Request::Lock(mode))));
        records
    }

    #[test]
    fn every_record_parses_back_whole_and_never_in_part() {
        let select = samples()[0].len();
        for record in samples() {
            let mut bytes = Vec::new();
            record.encode(&mut bytes);
            assert!(Header::LEN + select + bytes.len() <= MAX_OVERHEAD);
            let payload = vec![0xab; record.payload_len()];
            bytes.extend(&payload);
            assert_eq!(bytes.len(), record.len());
            assert_eq!(Record::decode(&mut Reader(&bytes)), Some((record, &payload[..])));
            assert_eq!(Record::decode(&mut Reader(&bytes[..bytes.len() - 1])), None);
        }
    }

    #[test]
    fn a_small_operation_and_its_flush_leave_room_in_a_cache_line() {
        for action in [Action::Accumulate(sum()), Action::CompareSwap(Element::I64)] {
            let flush = Record::Request(Request::Flush);
            assert!(Header::LEN + access(action, None, Then::Nothing).len() + flush.len() <= 52);
        }
    }
}
