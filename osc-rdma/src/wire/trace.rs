//! Records in words, for the log at `verbose` 3.

use std::fmt::{self, Display, Formatter};

use tracing::level_filters::LevelFilter;

use super::{Command, Fragment, Piggyback, Reader, Record, Refusal, Reply};
use crate::{control::Signal, operation::Action};

/// Logs the records of a packet if `verbose` is 3. Otherwise it costs one load.
#[inline]
pub(crate) fn trace(verb: &'static str, endpoint: u32, records: Reader<'_>) {
    #[cold]
    fn log(verb: &str, endpoint: u32, mut records: Reader<'_>) {
        while let Some((record, _)) = Record::decode(&mut records) {
            tracing::trace!("endpoint {endpoint} {verb} {record}");
        }
    }
    if LevelFilter::current() == LevelFilter::TRACE {
        log(verb, endpoint, records);
    }
}

impl Display for Record {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Select { window, rank } => write!(f, "select window {}, rank {rank}", window.0),
            Self::Describe { slot, len, .. } => write!(f, "datatype for slot {slot}, {len} bytes"),
            Self::CreditRequest { spent, wanted } => {
                write!(f, "credit request up to {spent}, for a loan of {wanted}")
            }
            Self::CreditReturn { spent, loan } => {
                write!(f, "credit return up to {spent}, with a loan of {loan}")
            }
            Self::CreditRelease => write!(f, "credit release"),
            Self::Command(command) => command.fmt(f),
            Self::Reply(Reply::Data { len }) => write!(f, "data, {len} bytes"),
            Self::Reply(Reply::Flushed) => f.write_str("flushed"),
            Self::Reply(Reply::Refused { refusal, .. }) => f.write_str(match refusal {
                Refusal::NotExposed { .. } => "refused: not exposed",
                Refusal::Malformed => "refused: malformed",
                Refusal::Device => "refused: the device failed",
            }),
        }
    }
}

impl Display for Command {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fragment(fragment) => fragment.fmt(f),
            Self::Rows(list) => {
                write!(f, "{}, {} rows of {} bytes", name(list.action), list.count, list.len)
            }
            Self::Lock(scope, message) => {
                f.write_str(&format!("{scope:?} lock: {message:?}").to_lowercase())
            }
            Self::Flush => f.write_str("flush"),
            Self::Signal(Signal::Arrive { round, barrier }) => {
                write!(f, "barrier {barrier}, round {round}")
            }
            Self::Signal(Signal::Post) => f.write_str("post"),
            Self::Signal(Signal::Complete) => f.write_str("complete"),
            Self::Signal(Signal::Notify { counter }) => write!(f, "notify counter {counter}"),
            Self::RegionRequest { address } => write!(f, "request for the region at {address}"),
            Self::CountersRequest => f.write_str("request for the number of counters"),
        }
    }
}

impl Display for Fragment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let action = name(self.action);
        write!(f, "{action}, {} bytes at {}", self.len, self.offset)?;
        if let Some(part) = self.part {
            write!(f, ", from byte {} of its data", part.position)?;
        }
        match self.piggyback {
            Piggyback::None => Ok(()),
            Piggyback::Flush => f.write_str(", then flush"),
            Piggyback::Notify { counter } => write!(f, ", then notify counter {counter}"),
        }
    }
}

fn name(action: Action) -> &'static str {
    match action {
        Action::Put => "put",
        Action::Get => "get",
        Action::Accumulate(_) => "accumulate",
        Action::GetAccumulate(_) => "get-accumulate",
        Action::CompareSwap(_) => "compare-and-swap",
    }
}
