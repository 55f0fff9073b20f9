//! The messages that engines exchange.
//!
//! A packet is a [`Header`] and any number of [`Record`]s, each followed by its payload. Records take
//! effect in the order in which they were sent, across packets. A small operation, its payload and a
//! flush fit one cache line together.

mod action;
mod bytes;
mod columns;
mod rows;
mod trace;

pub(crate) use bytes::{Measure, Reader, Writer};
pub(crate) use columns::Columns;
pub(crate) use rows::RowList;
pub(crate) use trace::trace;

use crate::{
    btl::Registration,
    control::{BARRIER_ROUNDS, MAX_COUNTERS, Signal},
    locking::{LockMessage, LockMode, Scope},
    operation::Action,
};

/// Changes with the format of packets, of set-up records or of the control block.
pub(crate) const VERSION: u8 = 7;

/// How many datatype descriptions a process remembers for each peer.
pub(crate) const LAYOUT_SLOTS: usize = 8;

/// No packet needs more for its header, a [`Record::Select`] and the head of one more record.
pub(crate) const MAX_OVERHEAD: usize = 64;

/// A process's name for one of its windows. A freed window's name is not given out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowId(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The receiver's secret, exclusive-or the sending worker's id. It names the sender, and shows that
    /// the sender is part of the job.
    pub(crate) job_key: u64,
    pub(crate) sequence: u32,
}

impl Header {
    pub(crate) const LEN: usize = 12;

    #[inline]
    pub(crate) fn encode(&self, writer: &mut impl Writer) {
        writer.u64(self.job_key);
        writer.u32(self.sequence);
    }

    #[inline]
    pub(crate) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self { job_key: reader.u64()?, sequence: reader.u32()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Record {
    /// Until the next `Select`, commands and replies concern this window, where the sender has this rank.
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
    /// Asks for a `CreditReturn` of the credit spent so far, and for a loan of up to `wanted` bytes.
    CreditRequest {
        spent: u64,
        wanted: u32,
    },
    /// The loan is all that the sender has beyond its floor, until its `CreditRelease`.
    CreditReturn {
        spent: u64,
        loan: u32,
    },
    CreditRelease,
    Command(Command),
    Reply(Reply),
}

/// From origin to target, or from the owner of a lock to its holder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Command {
    Fragment(Fragment),
    Rows(RowList),
    Lock(Scope, LockMessage),
    /// Asks for [`Reply::Flushed`].
    Flush,
    Signal(Signal),
    /// Asks for the attached region around an address and its registration, which come as [`Reply::Data`].
    /// The payload is the registration of a flag, by which the owner can revoke that.
    RegionRequest {
        address: u64,
    },
    /// Asks how many notification counters the target has, which comes as one byte of [`Reply::Data`].
    CountersRequest,
}

/// From target to origin. An answer proves that every command before its own has been applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reply {
    /// The answer to a fragment that fetches.
    Data {
        len: u32,
    },
    Flushed,
    /// A fragment was not applied. This is its answer if it fetches.
    Refused {
        fetches: bool,
        refusal: Refusal,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NotExposed {
        start: u64,
        end: u64,
    },
    Malformed,
    /// The target's device failed to apply it.
    Device,
}

/// An operation, or one fragment of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fragment {
    pub(crate) action: Action,
    /// Where the target buffer starts: an offset in the window, or an address in a dynamic one.
    pub(crate) offset: u64,
    /// The bytes of target data that this record covers.
    pub(crate) len: u32,
    /// Absent if the target buffer is just those bytes.
    pub(crate) part: Option<Partial>,
    pub(crate) piggyback: Piggyback,
}

/// The whole target buffer, and a fragment's place in its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Partial {
    /// The slot of its datatype; absent for plain bytes.
    pub(crate) layout: Option<u8>,
    pub(crate) count: u64,
    pub(crate) position: u64,
}

/// What the target does once a fragment is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Piggyback {
    None,
    Flush,
    Notify { counter: u8 },
}

/// The answer to [`Record::peek`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RecordKind {
    Fragment,
    Flush,
    OtherCommand,
    Reply,
    ForEndpoint,
}

/// The first byte of a record. Those of one [`RecordKind`] are consecutive where [`Record::peek`] needs it.
mod tag {
    pub const CREDIT_RELEASE: u8 = 0;
    pub const SELECT: u8 = 1;
    pub const DESCRIBE: u8 = 2;
    pub const CREDIT_REQUEST: u8 = 3;
    pub const CREDIT_RETURN: u8 = 4;
    pub const LOCK: u8 = 5;
    pub const FLUSH: u8 = 9;
    pub const ARRIVE: u8 = 10;
    pub const POST: u8 = 11;
    pub const COMPLETE: u8 = 12;
    pub const NOTIFY: u8 = 13;
    pub const DATA: u8 = 14;
    pub const FLUSHED: u8 = 15;
    pub const NOT_EXPOSED: u8 = 16;
    pub const MALFORMED: u8 = 17;
    pub const DEVICE_FAILED: u8 = 18;
    // A fragment's are those of its action.
    pub const COUNTERS_REQUEST: u8 = 27;
    pub const REGION_REQUEST: u8 = 28;
    pub const ROWS: u8 = 29;
}

/// By their codes.
const LOCK_MESSAGES: [LockMessage; 7] = [
    LockMessage::Request(LockMode::Shared),
    LockMessage::Request(LockMode::Exclusive),
    LockMessage::Request(LockMode::Intent),
    LockMessage::Release,
    LockMessage::Wanted,
    LockMessage::Grant,
    LockMessage::Recall,
];

/// Stands for an absent slot or counter.
const NONE: u8 = 0xff;
/// In the place of a counter: [`Piggyback::Flush`].
const WITH_FLUSH: u8 = 0xfe;
/// In the place of a slot: no [`Partial`] follows.
const WHOLE: u8 = 0xfe;

impl Record {
    /// The bytes that follow the record's head.
    #[inline(always)]
    pub(crate) fn payload_len(&self) -> usize {
        match *self {
            Self::Describe { len, .. } | Self::Reply(Reply::Data { len }) => len as usize,
            Self::Command(Command::Fragment(fragment)) => {
                fragment.action.operand_len(fragment.len as usize)
            }
            Self::Command(Command::Rows(list)) => list.payload_len(),
            Self::Command(Command::RegionRequest { .. }) => Registration::PUBLISHED_LEN,
            _ => 0,
        }
    }

    /// The bytes of head and payload.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        let mut head = Measure(0);
        self.encode(&mut head);
        head.0 + self.payload_len()
    }

    /// What comes next, so that a receiver can call just the decoder that it needs.
    #[inline]
    pub(crate) fn peek(reader: Reader<'_>) -> Option<RecordKind> {
        Some(match *reader.0.first()? {
            action::PUT..=action::COMPARE_SWAP => RecordKind::Fragment,
            tag::FLUSH => RecordKind::Flush,
            tag::DATA..=tag::DEVICE_FAILED => RecordKind::Reply,
            ..=tag::CREDIT_RETURN => RecordKind::ForEndpoint,
            _ => RecordKind::OtherCommand,
        })
    }

    /// Writes the head.
    #[inline(always)]
    pub(crate) fn encode(&self, writer: &mut impl Writer) {
        match *self {
            Self::Select { window, rank } => {
                writer.u8(tag::SELECT);
                writer.u32(window.0);
                writer.u32(rank);
            }
            Self::Describe { slot, last, len } => {
                writer.bytes(&[tag::DESCRIBE, slot, last.into()]);
                writer.u32(len);
            }
            Self::CreditRequest { spent, wanted } => {
                writer.u8(tag::CREDIT_REQUEST);
                writer.u64(spent);
                writer.u32(wanted);
            }
            Self::CreditReturn { spent, loan } => {
                writer.u8(tag::CREDIT_RETURN);
                writer.u64(spent);
                writer.u32(loan);
            }
            Self::CreditRelease => writer.u8(tag::CREDIT_RELEASE),
            Self::Command(Command::Fragment(fragment)) => fragment.encode(writer),
            Self::Command(Command::Rows(list)) => {
                writer.u8(tag::ROWS);
                list.encode(writer);
            }
            Self::Command(Command::Lock(scope, message)) => {
                let code = LOCK_MESSAGES.iter().position(|&known| known == message);
                writer.bytes(&[tag::LOCK, scope as u8, code.expect("all are listed") as u8]);
            }
            Self::Command(Command::Flush) => writer.u8(tag::FLUSH),
            Self::Command(Command::Signal(Signal::Arrive { round, barrier })) => {
                writer.bytes(&[tag::ARRIVE, round]);
                writer.u32(barrier);
            }
            Self::Command(Command::Signal(Signal::Post)) => writer.u8(tag::POST),
            Self::Command(Command::Signal(Signal::Complete)) => writer.u8(tag::COMPLETE),
            Self::Command(Command::Signal(Signal::Notify { counter })) => {
                writer.bytes(&[tag::NOTIFY, counter])
            }
            Self::Command(Command::RegionRequest { address }) => {
                writer.u8(tag::REGION_REQUEST);
                writer.u64(address);
            }
            Self::Command(Command::CountersRequest) => writer.u8(tag::COUNTERS_REQUEST),
            Self::Reply(Reply::Data { len }) => {
                writer.u8(tag::DATA);
                writer.u32(len);
            }
            Self::Reply(Reply::Flushed) => writer.u8(tag::FLUSHED),
            Self::Reply(Reply::Refused {
                fetches,
                refusal: Refusal::NotExposed { start, end },
            }) => {
                writer.bytes(&[tag::NOT_EXPOSED, fetches.into()]);
                writer.u64(start);
                writer.u64(end);
            }
            Self::Reply(Reply::Refused { fetches, refusal: Refusal::Malformed }) => {
                writer.bytes(&[tag::MALFORMED, fetches.into()]);
            }
            Self::Reply(Reply::Refused { fetches, refusal: Refusal::Device }) => {
                writer.bytes(&[tag::DEVICE_FAILED, fetches.into()]);
            }
        }
    }

    /// Parses a record and its payload. Slots, rounds and counters in it are within their arrays.
    pub(crate) fn decode<'a>(reader: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        let signal = |signal| Self::Command(Command::Signal(signal));
        match Self::peek(*reader)? {
            RecordKind::Fragment => {
                let (fragment, payload) = Fragment::decode(reader)?;
                return Some((Self::Command(Command::Fragment(fragment)), payload));
            }
            RecordKind::Reply => {
                return Reply::decode(reader).map(|(reply, payload)| (Self::Reply(reply), payload));
            }
            RecordKind::Flush | RecordKind::OtherCommand | RecordKind::ForEndpoint => {}
        }
        let record = match reader.u8()? {
            tag::SELECT => Self::Select { window: WindowId(reader.u32()?), rank: reader.u32()? },
            tag::DESCRIBE => Self::Describe {
                slot: below(reader.u8()?, LAYOUT_SLOTS)?,
                last: flag(reader)?,
                len: reader.u32()?,
            },
            tag::CREDIT_REQUEST => {
                Self::CreditRequest { spent: reader.u64()?, wanted: reader.u32()? }
            }
            tag::CREDIT_RETURN => Self::CreditReturn { spent: reader.u64()?, loan: reader.u32()? },
            tag::CREDIT_RELEASE => Self::CreditRelease,
            tag::LOCK => Self::Command(Command::Lock(
                *Scope::ALL.get(usize::from(reader.u8()?))?,
                *LOCK_MESSAGES.get(usize::from(reader.u8()?))?,
            )),
            tag::FLUSH => Self::Command(Command::Flush),
            tag::ARRIVE => signal(Signal::Arrive {
                round: below(reader.u8()?, BARRIER_ROUNDS)?,
                barrier: reader.u32()?,
            }),
            tag::POST => signal(Signal::Post),
            tag::COMPLETE => signal(Signal::Complete),
            tag::NOTIFY => signal(Signal::Notify { counter: below(reader.u8()?, MAX_COUNTERS)? }),
            tag::REGION_REQUEST => Self::Command(Command::RegionRequest { address: reader.u64()? }),
            tag::ROWS => Self::Command(Command::Rows(RowList::decode(reader)?)),
            tag::COUNTERS_REQUEST => Self::Command(Command::CountersRequest),
            _ => return None,
        };
        Some((record, reader.bytes(record.payload_len())?))
    }
}

impl Reply {
    #[inline]
    pub(crate) fn decode<'a>(reader: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        let (fetches, refusal) = match reader.u8()? {
            tag::DATA => {
                let len = reader.u32()?;
                return Some((Self::Data { len }, reader.bytes(len as usize)?));
            }
            tag::FLUSHED => return Some((Self::Flushed, &[])),
            tag::NOT_EXPOSED => {
                (flag(reader)?, Refusal::NotExposed { start: reader.u64()?, end: reader.u64()? })
            }
            tag::MALFORMED => (flag(reader)?, Refusal::Malformed),
            tag::DEVICE_FAILED => (flag(reader)?, Refusal::Device),
            _ => return None,
        };
        Some((Self::Refused { fetches, refusal }, &[]))
    }
}

impl Fragment {
    #[inline(always)]
    fn encode(&self, writer: &mut impl Writer) {
        let [tag, op, element] = action::encode(self.action);
        let piggyback = match self.piggyback {
            Piggyback::None => NONE,
            Piggyback::Flush => WITH_FLUSH,
            Piggyback::Notify { counter } => counter,
        };
        writer.bytes(&[
            tag,
            op,
            element,
            piggyback,
            self.part.map_or(WHOLE, |part| part.layout.unwrap_or(NONE)),
        ]);
        writer.u64(self.offset);
        writer.u32(self.len);
        if let Some(part) = self.part {
            writer.u64(part.count);
            writer.u64(part.position);
        }
    }

    #[inline(always)]
    pub(crate) fn decode<'a>(reader: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        let [tag, op, element, piggyback, slot] = reader.array()?;
        let action = action::decode([tag, op, element])?;
        let piggyback = match piggyback {
            NONE => Piggyback::None,
            WITH_FLUSH => Piggyback::Flush,
            counter => Piggyback::Notify { counter: below(counter, MAX_COUNTERS)? },
        };
        let (offset, len) = (reader.u64()?, reader.u32()?);
        let part = if slot == WHOLE {
            None
        } else {
            let layout = if slot == NONE { None } else { Some(below(slot, LAYOUT_SLOTS)?) };
            Some(Partial { layout, count: reader.u64()?, position: reader.u64()? })
        };
        let payload = reader.bytes(action.operand_len(len as usize))?;
        Some((Self { action, offset, len, part, piggyback }, payload))
    }
}

#[inline]
fn below(index: u8, limit: usize) -> Option<u8> {
    (usize::from(index) < limit).then_some(index)
}

#[inline]
fn flag(reader: &mut Reader<'_>) -> Option<bool> {
    below(reader.u8()?, 2).map(|value| value == 1)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::reduce::{Element, Op, Reduction};

    fn fragment(action: Action, part: Option<Partial>, piggyback: Piggyback) -> Record {
        Record::Command(Command::Fragment(Fragment {
            action,
            offset: 1 << 40,
            len: 8,
            part,
            piggyback,
        }))
    }

    fn sum() -> Reduction {
        Reduction::new(Op::Sum, Some(Element::I64)).unwrap()
    }

    fn samples() -> Vec<Record> {
        let part = |layout| Some(Partial { layout, count: 1 << 33, position: 1 << 34 });
        let refusal = Refusal::NotExposed { start: 5, end: u64::MAX };
        let signals = [
            Signal::Arrive { round: 31, barrier: 9 },
            Signal::Post,
            Signal::Complete,
            Signal::Notify { counter: 63 },
        ];
        let mut records = vec![
            Record::Select { window: WindowId(7), rank: 4095 },
            Record::Describe { slot: 7, last: true, len: 3 },
            Record::CreditRequest { spent: 1 << 35, wanted: 1 << 21 },
            Record::CreditReturn { spent: 1 << 35, loan: 1 << 20 },
            Record::CreditRelease,
            Record::Command(Command::Flush),
            Record::Command(Command::RegionRequest { address: 1 << 46 }),
            Record::Command(Command::CountersRequest),
            Record::Command(Command::Rows(RowList {
                action: Action::Get,
                count: 3,
                len: 5,
                is_wide: true,
            })),
            Record::Command(Command::Rows(RowList {
                action: Action::Accumulate(sum()),
                count: 2,
                len: 16,
                is_wide: false,
            })),
            Record::Reply(Reply::Data { len: 5 }),
            Record::Reply(Reply::Flushed),
            Record::Reply(Reply::Refused { fetches: true, refusal }),
            Record::Reply(Reply::Refused { fetches: false, refusal: Refusal::Malformed }),
            Record::Reply(Reply::Refused { fetches: true, refusal: Refusal::Device }),
            fragment(Action::Put, None, Piggyback::Notify { counter: 3 }),
            fragment(Action::Get, part(None), Piggyback::None),
            fragment(Action::Accumulate(sum()), part(Some(2)), Piggyback::Flush),
            fragment(
                Action::GetAccumulate(Reduction::new(Op::NoOp, None).unwrap()),
                None,
                Piggyback::None,
            ),
            fragment(Action::CompareSwap(Element::I64), None, Piggyback::None),
        ];
        records.extend(signals.map(|signal| Record::Command(Command::Signal(signal))));
        for scope in Scope::ALL {
            records.extend(LOCK_MESSAGES.map(|what| Record::Command(Command::Lock(scope, what))));
        }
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
            let flush = Record::Command(Command::Flush);
            assert!(
                Header::LEN + fragment(action, None, Piggyback::None).len() + flush.len() <= 52
            );
        }
    }
}
