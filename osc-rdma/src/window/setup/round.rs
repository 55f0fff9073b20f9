//! One round of set-up: every rank says something or reports a failure, and all learn the same.

use std::fmt::Display;

use crate::{
    error::{Error, ErrorClass, Result},
    platform::Collective,
    wire::{Reader, VERSION, Writer},
};

/// The classes that a failure can have, by their code less one. Code zero is success.
const CLASSES: [ErrorClass; 5] =
    [ErrorClass::Win, ErrorClass::NoMem, ErrorClass::Arg, ErrorClass::Disp, ErrorClass::RmaShared];

/// Version, status and length.
const PREFIX: usize = 6;

/// What one rank could not do. It must not act on it before the others know.
pub(super) struct Failure {
    class: ErrorClass,
    cause: String,
}

impl Failure {
    pub(super) fn new(class: ErrorClass, cause: impl Display) -> Self {
        Self { class, cause: cause.to_string() }
    }
}

/// A failure that all ranks have worked out alike from what they were told.
pub(super) fn agreed_failure(class: ErrorClass, cause: impl Display) -> Error {
    Error::Setup { class, cause: cause.to_string() }
}

/// Gathers each rank's bytes and parses them. If any rank has failed, all get the first one's error.
///
/// It takes one collective if nobody says more than `usual_len` bytes, else two.
pub(super) fn gather<T>(
    ranks: &dyn Collective,
    usual_len: usize,
    mine: Result<Vec<u8>, Failure>,
    parse: impl Fn(&mut Reader<'_>) -> Option<T>,
) -> Result<Vec<T>> {
    let (status, body) = match mine {
        Ok(body) => (0, body),
        Err(Failure { class, cause }) => (
            1 + CLASSES.iter().position(|&known| known == class).unwrap_or(0) as u8,
            cause.into_bytes(),
        ),
    };
    let mut frame = vec![VERSION, status];
    frame.blob(&body);
    let gather_up_to = |len: usize| {
        let mut padded = frame.clone();
        padded.resize(PREFIX + len, 0);
        ranks.all_gather(&padded)
    };
    let garbled = |rank: usize| {
        agreed_failure(ErrorClass::Win, format!("rank {rank} runs another version of rsrdma"))
    };

    let mut all = gather_up_to(usual_len)?;
    let mut longest = usual_len;
    for (rank, frame) in all.chunks(PREFIX + usual_len).enumerate() {
        let mut reader = Reader(frame);
        let len =
            reader.array().filter(|&[version, _]| version == VERSION).and_then(|_| reader.u32());
        longest = longest.max(len.ok_or_else(|| garbled(rank))? as usize);
    }
    if longest > usual_len {
        all = gather_up_to(longest)?;
    }

    let read = |(rank, frame): (usize, &[u8])| {
        let body = Reader(&frame[2..]).blob().ok_or_else(|| garbled(rank))?;
        match usize::from(frame[1]).checked_sub(1) {
            None => parse(&mut Reader(body)).ok_or_else(|| garbled(rank)),
            Some(code) => {
                let class = *CLASSES.get(code).ok_or_else(|| garbled(rank))?;
                Err(agreed_failure(
                    class,
                    format!("rank {rank}: {}", String::from_utf8_lossy(body)),
                ))
            }
        }
    };
    all.chunks(PREFIX + longest).enumerate().map(read).collect()
}

/// Returns this rank's value if every rank has one.
pub(super) fn agree<T>(ranks: &dyn Collective, mine: Result<T, Failure>) -> Result<T> {
    gather_keeping(ranks, 0, mine.map(|value| (value, Vec::new())), |_| Some(()))
        .map(|(value, _)| value)
}

/// As [`gather`], for a rank that has made something along with what it says, and gets that back.
pub(super) fn gather_keeping<K, T>(
    ranks: &dyn Collective,
    usual_len: usize,
    mine: Result<(K, Vec<u8>), Failure>,
    parse: impl Fn(&mut Reader<'_>) -> Option<T>,
) -> Result<(K, Vec<T>)> {
    let (kept, said) = match mine {
        Ok((kept, said)) => (Some(kept), Ok(said)),
        Err(failure) => (None, Err(failure)),
    };
    let all = gather(ranks, usual_len, said, parse)?;
    Ok((kept.expect("a rank's own failure fails the round"), all))
}
