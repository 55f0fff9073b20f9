//! One round of set-up: every rank says something or reports a failure, and all learn the same.

use std::fmt::Display;

use crate::{
    error::{Error, ErrorClass, Result},
    platform::Collective,
    wire::{Columns, Reader, VERSION, Writer},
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

/// What every rank has said in a round in which none has failed.
pub(super) struct Gathered {
    frames: Vec<u8>,
    frame_len: usize,
}

impl Gathered {
    pub(super) fn of(&self, rank: usize) -> &[u8] {
        let frame = &self.frames[rank * self.frame_len..][..self.frame_len];
        Reader(&frame[2..]).blob().expect("a frame has room for the longest")
    }
}

/// Gathers each rank's bytes. If any rank has failed, all get the first one's error.
///
/// It takes one collective if nobody says more than `usual_len` bytes, else two.
pub(super) fn gather(
    ranks: &dyn Collective,
    usual_len: usize,
    mine: Result<&[u8], &Failure>,
) -> Result<Gathered> {
    let (status, body) = match mine {
        Ok(body) => (0, body),
        Err(Failure { class, cause }) => (
            1 + CLASSES.iter().position(|known| known == class).unwrap_or(0) as u8,
            cause.as_bytes(),
        ),
    };
    let gather_up_to = |len: usize| {
        let mut frame = Vec::with_capacity(PREFIX + len);
        frame.bytes(&[VERSION, status]);
        frame.blob(body);
        frame.resize(PREFIX + len, 0);
        ranks.all_gather(&frame).map(|frames| Gathered { frames, frame_len: frame.len() })
    };
    let garbled = |rank: usize| {
        agreed_failure(ErrorClass::Win, format!("rank {rank} runs another version of rsrdma"))
    };

    let mut all = gather_up_to(usual_len)?;
    let (mut longest, mut failed) = (usual_len, None);
    for (rank, frame) in all.frames.chunks(all.frame_len).enumerate() {
        let mut reader = Reader(frame);
        let (Some([VERSION, status]), Some(len)) = (reader.array(), reader.u32()) else {
            return Err(garbled(rank));
        };
        longest = longest.max(len as usize);
        failed = failed.or(usize::from(status).checked_sub(1).map(|code| (rank, code)));
    }
    if longest > usual_len {
        all = gather_up_to(longest)?;
    }
    let Some((rank, code)) = failed else { return Ok(all) };
    let class = *CLASSES.get(code).ok_or_else(|| garbled(rank))?;
    Err(agreed_failure(class, format!("rank {rank}: {}", String::from_utf8_lossy(all.of(rank)))))
}

/// As [`gather`], for records that are padded to `len` bytes, and a rank that has made something along with
/// its record and gets that back. Among many ranks, only the bytes that differ travel.
pub(super) fn exchange<K>(
    ranks: &dyn Collective,
    len: usize,
    mine: Result<(K, Vec<u8>), Failure>,
) -> Result<(K, Columns)> {
    let mine = mine.map(|(kept, mut record)| {
        assert!(record.len() <= len, "a set-up record has outgrown its round");
        record.resize(len, 0);
        (kept, record)
    });
    let said = mine.as_ref().map(|(_, record)| &record[..]);
    let packed = if ranks.is_small() { None } else { gather_differences(ranks, len, said.ok())? };
    let columns = match packed {
        Some(columns) => columns,
        None => {
            let (all, mut records) =
                (gather(ranks, len, said)?, Vec::with_capacity(len * ranks.size()));
            all.frames.chunks(all.frame_len).for_each(|frame| records.bytes(&frame[PREFIX..]));
            Columns::whole(len, records)
        }
    };
    Ok((mine.ok().expect("a rank's own failure fails the round").0, columns))
}

/// Finds the columns that differ by a reduction, and gathers those. `None` if some rank has no record, or
/// runs another version.
fn gather_differences(
    ranks: &dyn Collective,
    len: usize,
    mine: Option<&[u8]>,
) -> Result<Option<Columns>> {
    let mut bits = Vec::with_capacity(2 * (2 + len));
    bits.bytes(&[VERSION, mine.is_none().into()]);
    bits.bytes(mine.unwrap_or_default());
    bits.resize(2 + len, 0);
    bits.extend_from_within(..);
    bits[2 + len..].iter_mut().for_each(|byte| *byte = !*byte);
    // A bit differs if some rank has it set and some rank has it clear.
    ranks.all_reduce_or(&mut bits)?;
    let (set, clear) = bits.split_at(2 + len);
    let mut changes = set.iter().zip(clear).map(|(set, clear)| set & clear);
    let (Some(0), Some(0), Some(record)) = (changes.next(), changes.next(), mine) else {
        return Ok(None);
    };
    let differing = Columns::differing(changes);
    let row: Vec<_> = Columns::select(record, &differing).collect();
    let rows = if row.is_empty() { row } else { ranks.all_gather(&row)? };
    Ok(Some(Columns::packed(record, differing, rows)))
}

/// Returns this rank's value if every rank has one.
pub(super) fn agree<T>(ranks: &dyn Collective, mine: Result<T, Failure>) -> Result<T> {
    exchange(ranks, 0, mine.map(|value| (value, Vec::new()))).map(|(value, _)| value)
}

/// The ranks of this host, for what only they need to hear. All hosts take part in each round.
pub(super) struct Host<'a> {
    ranks: &'a dyn Collective,
    neighbours: &'a [u32],
    /// Absent if it costs less to tell all ranks.
    apart: Option<Box<dyn Collective + 'a>>,
}

impl<'a> Host<'a> {
    pub(super) fn new(ranks: &'a dyn Collective, neighbours: &'a [u32]) -> Result<Self> {
        let is_apart = !ranks.is_small() && neighbours.len() < ranks.size();
        Ok(Self {
            ranks,
            neighbours,
            apart: is_apart.then(|| ranks.split(neighbours)).transpose()?,
        })
    }

    /// Whether other hosts hear nothing of its rounds.
    pub(super) fn is_apart(&self) -> bool {
        self.apart.is_some()
    }

    /// What each neighbour has said, in order.
    pub(super) fn gather(&self, usual_len: usize, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = gather(self.apart.as_deref().unwrap_or(self.ranks), usual_len, Ok(mine))?;
        let said = |(local_rank, &rank): (usize, &u32)| {
            all.of(if self.is_apart() { local_rank } else { rank as usize }).into()
        };
        Ok(self.neighbours.iter().enumerate().map(said).collect())
    }
}
