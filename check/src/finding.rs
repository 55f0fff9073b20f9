//! One race or misuse, as the user reads it.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use rsrdma_source::Name;
use serde::{Deserialize, Serialize};

use crate::Kind;

/// What sort of finding it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    /// Two accesses that nothing orders.
    Race,
    /// Any other breach of MPI's rules.
    Misuse,
    /// What MPI leaves undefined, but programs rightly count on. It does not fail the job.
    Note,
}

impl fmt::Display for Category {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["race", "misuse", "note"][*self as usize])
    }
}

/// A call or an instruction of the program.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    /// The function that it calls, or `load` or `store`.
    pub call: String,
    /// Where it is.
    pub name: Name,
}

impl Place {
    /// Unrolled and inlined copies of a line are one place.
    fn identity(&self) -> impl Ord + Hash {
        (
            &self.call,
            &self.name.line,
            self.name.offset.as_ref().filter(|_| self.name.line.is_none()),
        )
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.call, self.name)
    }
}

/// One party to a finding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Side {
    /// Its rank in `MPI_COMM_WORLD`.
    pub rank: u32,
    /// What it does, and where.
    pub place: Place,
    /// What that does to the bytes, if it touches any.
    pub kind: Option<Kind>,
}

impl Side {
    pub(crate) fn effect(&self) -> Option<&'static str> {
        Some(match self.kind? {
            Kind::Load | Kind::Get => "reads them",
            Kind::Store | Kind::Put => "writes them",
            Kind::BufferRead => "reads them as its origin buffer",
            Kind::BufferWrite => "writes them as its result buffer",
            Kind::Atomic(atomic) if atomic.writes => "updates them atomically",
            Kind::Atomic(_) => "reads them atomically",
            Kind::Lock { no_check: true, .. } => "asserts MPI_MODE_NOCHECK",
            Kind::Lock { .. } => "takes the lock",
        })
    }
}

/// The memory that a finding is about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    /// The rank that owns it.
    pub rank: u32,
    /// The constructor of its window. Without one, it is a buffer.
    pub window: Option<Place>,
    /// The first bytes at fault: from the start of the window or the buffer, or addresses in a dynamic window.
    pub bytes: Option<Range<u64>>,
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Range { start, end }) = self.bytes {
            match self.window.as_ref().is_some_and(|window| window.call.ends_with("dynamic")) {
                true => write!(f, "bytes {start:#x} to {:#x} of ", end - 1)?,
                false => write!(f, "bytes {start} to {} of ", end - 1)?,
            }
        }
        match &self.window {
            Some(window) => write!(f, "rank {}'s window from {window}", self.rank),
            None => write!(f, "a buffer of rank {}", self.rank),
        }
    }
}

/// A race, a misuse or a note.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// Which.
    pub category: Category,
    /// What is wrong.
    pub cause: String,
    /// The one or two calls or instructions.
    pub sides: Vec<Side>,
    /// The memory, if it is about any.
    pub memory: Option<Memory>,
    /// The synchronisation that would cure a race.
    pub missing: Option<String>,
    /// How often it was seen.
    pub count: u64,
}

impl Finding {
    /// It is the same on all ranks for findings that differ only in their ranks and numbers, and never zero.
    pub fn key(&self) -> u64 {
        let mut places: Vec<_> = self.sides.iter().map(|side| side.place.identity()).collect();
        places.sort();
        let cause: Vec<_> = self
            .cause
            .split(' ')
            .filter(|word| !word.contains(|c: char| c.is_ascii_digit()))
            .collect();
        let mut hasher = DefaultHasher::new();
        (self.category, places, (self.category != Category::Race).then_some(cause))
            .hash(&mut hasher);
        hasher.finish() | 1
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "rsrdma: {}: {}", self.category, self.cause)?;
        if let Some(memory) = &self.memory {
            writeln!(f, "    on {memory}")?;
        }
        for side in &self.sides {
            let effect = side.effect().map(|effect| format!(" {effect}")).unwrap_or_default();
            writeln!(f, "    rank {}: {}{effect}", side.rank, side.place)?;
        }
        self.missing.iter().try_for_each(|missing| writeln!(f, "    missing: {missing}"))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn side(rank: u32, call: &str, line: u32, kind: Kind) -> Side {
        let name = Name {
            function: Some("exchange".into()),
            line: Some(("/src/my app/heat.c".into(), line)),
            offset: Some(("/bin/heat".into(), 0x1000 + u64::from(rank))),
            ..Name::default()
        };
        Side { rank, place: Place { call: call.into(), name }, kind: Some(kind) }
    }

    pub fn race() -> Finding {
        let window = Some(side(1, "MPI_Win_create", 7, Kind::Put).place);
        Finding {
            category: Category::Race,
            cause: "MPI_Put and a load".into(),
            sides: vec![side(0, "MPI_Put", 12, Kind::Put), side(1, "load", 30, Kind::Load)],
            memory: Some(Memory { rank: 1, window, bytes: Some(8..16) }),
            missing: Some("an MPI_Win_fence between the two".into()),
            count: 1,
        }
    }

    #[test]
    fn a_race_names_both_sides_the_bytes_and_the_cure() {
        let expected = "\
rsrdma: race: MPI_Put and a load
    on bytes 8 to 15 of rank 1's window from MPI_Win_create in exchange (heat.c:7)
    rank 0: MPI_Put in exchange (heat.c:12) writes them
    rank 1: load in exchange (heat.c:30) reads them
    missing: an MPI_Win_fence between the two
";
        assert_eq!(race().to_string(), expected);
    }

    #[test]
    fn a_pair_of_lines_is_one_finding_on_any_ranks_and_in_either_order() {
        let with = |line| Finding {
            sides: vec![side(2, "load", line, Kind::Load), side(3, "MPI_Put", 12, Kind::Put)],
            ..race()
        };
        assert_eq!(with(30).key(), race().key());
        assert_ne!(with(31).key(), race().key());
        let misuse = |cause: &str| {
            Finding { category: Category::Misuse, cause: cause.into(), ..race() }.key()
        };
        assert_eq!(misuse("0x5a is not attached"), misuse("0x7fe is not attached"));
        assert_ne!(misuse("0x5a is not attached"), misuse("0x5a is NULL"));
    }
}
