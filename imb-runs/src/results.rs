//! The figures of one comparison, and their CSV files.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::peers::{SHARE_HEAP, is_ours};

/// Where a window's memory comes from, as `rsrdma bench` names it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    AllocMem,
    Allocate,
    Malloc,
    Dynamic,
    DynamicAllocMem,
}

impl Memory {
    /// The kinds that the user has named, or else all that take different paths on so many hosts.
    pub fn chosen(named: &[Self], hosts: usize) -> Vec<Self> {
        match hosts {
            _ if !named.is_empty() => named.into(),
            1 => clap::ValueEnum::value_variants().into(),
            _ => vec![Self::AllocMem],
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(clap::ValueEnum::to_possible_value(self).expect("no variant is hidden").get_name())
    }
}

/// How a case went. Any later variant outweighs an earlier one, over the rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Ok,
    /// The case cannot run in this placement.
    Unavailable,
    /// The peer failed the first few cases on this memory, so the rest were not tried.
    Abandoned,
    Hung,
    Crashed,
    Wrong,
}

impl Status {
    pub fn is_failure(self) -> bool {
        self > Self::Unavailable
    }
}

/// Where a case ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setting {
    pub hosts: usize,
    /// Absent where the window's memory plays no part.
    pub memory: Option<Memory>,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.hosts == 1 { "one host" } else { "two hosts" })?;
        self.memory.map_or(Ok(()), |memory| write!(f, ", {memory}"))
    }
}

/// One peer's figure for one case, over all rounds. Times are in microseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub peer: String,
    pub hosts: usize,
    pub memory: Option<Memory>,
    pub case: String,
    pub bytes: usize,
    pub status: Status,
    pub best: Option<f64>,
    pub worst: Option<f64>,
    pub served_by: String,
}

impl Row {
    pub fn new(
        peer: &str,
        Setting { hosts, memory }: Setting,
        case: &str,
        bytes: usize,
        time: Result<f64, Status>,
    ) -> Self {
        // Four digits are more than any two runs agree on.
        let best = time.ok().and_then(|time| format!("{time:.3e}").parse().ok());
        let (peer, case, status) = (peer.into(), case.into(), time.err().unwrap_or(Status::Ok));
        Self {
            peer,
            hosts,
            memory,
            case,
            bytes,
            status,
            best,
            worst: best,
            served_by: String::new(),
        }
    }

    pub fn setting(&self) -> Setting {
        Setting { hosts: self.hosts, memory: self.memory }
    }

    pub fn is_same_case(&self, other: &Self) -> bool {
        (self.setting(), self.bytes, &self.case) == (other.setting(), other.bytes, &other.case)
    }

    /// The time that counts in a comparison.
    pub fn time(&self) -> Option<f64> {
        // Across hosts, MPICH over OFI returns from a small put's flush in half a round trip, so the
        // target cannot have confirmed it.
        let is_put = ["put", "IMB Unidir_put"].contains(&&*self.case);
        let unconfirmed = self.peer == "mpich-ofi" && self.hosts > 1 && is_put && self.bytes <= 64;
        self.best.filter(|_| self.status == Status::Ok && !unconfirmed)
    }

    pub fn is_imb(&self) -> bool {
        self.case.starts_with("IMB ")
    }

    /// Whether the figure is a time, and not a percentage of a core.
    pub fn is_time(&self) -> bool {
        !self.case.starts_with("helper-")
    }

    /// The case and its size, for people.
    pub fn label(&self) -> String {
        if self.bytes == 0 {
            self.case.clone()
        } else {
            format!("{} {}", self.case, size(self.bytes))
        }
    }
}

pub fn size(bytes: usize) -> String {
    let (unit, name) = [(1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|(unit, _)| bytes.is_multiple_of(*unit))
        .unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

/// All that a comparison found.
#[derive(Default)]
pub struct Results {
    pub rows: Vec<Row>,
    /// The machine, the libraries' versions and the options, as names and values.
    pub facts: Vec<(String, String)>,
}

impl Results {
    /// Takes in one round's figure. A case that failed in any round stays failed.
    pub fn add(&mut self, new: Row) {
        let Some(row) =
            self.rows.iter_mut().find(|row| row.is_same_case(&new) && row.peer == new.peer)
        else {
            return self.rows.push(new);
        };
        row.status = row.status.max(new.status);
        row.best = row.best.into_iter().chain(new.best).reduce(f64::min);
        row.worst = row.worst.into_iter().chain(new.worst).reduce(f64::max);
    }

    pub fn note(&mut self, name: &str, value: String) {
        if self.facts.iter().all(|(known, _)| known != name) {
            self.facts.push((name.into(), value));
        }
    }

    pub fn of<'a>(&'a self, peer: &'a str) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().filter(move |row| row.peer == peer)
    }

    /// The fastest of the other peers at the case of `ours`.
    pub fn best_rival(&self, ours: &Row) -> Option<(&str, f64)> {
        // Much of these is the time of Open MPI's type constructors, which no component can change.
        let makes_types =
            ["indexed-get", "indexed-accumulate", "subarray-get"].contains(&&*ours.case);
        let counts = |peer: &str| {
            !is_ours(peer) && peer != SHARE_HEAP && (!makes_types || peer.starts_with("openmpi"))
        };
        let rivals = self.rows.iter().filter(|row| row.is_same_case(ours) && counts(&row.peer));
        rivals.filter_map(|row| Some((&*row.peer, row.time()?))).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The time of the best rival over that of `ours`.
    pub fn speed_up(&self, ours: &Row) -> Option<f64> {
        Some(self.best_rival(ours)?.1 / ours.time()?)
    }

    pub fn read(directory: &Path) -> Result<Self> {
        Ok(Self {
            rows: read_csv(&directory.join("times.csv"))?,
            facts: read_csv(&directory.join("run.csv"))?,
        })
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        write_csv(&directory.join("times.csv"), &self.rows)?;
        write_csv(
            &directory.join("run.csv"),
            &[&[("name".into(), "value".into())], &self.facts[..]].concat(),
        )
    }
}

fn read_csv<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|reader| reader.into_deserialize().collect());
    rows.with_context(|| format!("cannot read {}", path.display()))
}

pub fn write_csv(path: &Path, rows: &[impl Serialize]) -> Result<()> {
    let mut writer =
        csv::Writer::from_path(path).with_context(|| format!("cannot write {}", path.display()))?;
    rows.iter().try_for_each(|row| writer.serialize(row))?;
    Ok(writer.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peers::{OURS, PRELOADED};

    #[test]
    fn the_best_rival_is_the_fastest_that_never_failed() {
        let row = |peer, time| {
            Row::new(peer, Setting { hosts: 1, memory: Some(Memory::Malloc) }, "put", 8, time)
        };
        let mut results = Results::default();
        let rounds = [
            (OURS, Ok(0.5)),
            ("a", Ok(1.0)),
            ("b", Ok(3.0)),
            ("a", Err(Status::Wrong)),
            ("b", Ok(2.0)),
            (PRELOADED[0], Ok(0.6)),
        ];
        rounds.into_iter().for_each(|(peer, time)| results.add(row(peer, time)));
        assert_eq!(results.best_rival(&results.rows[0]), Some(("b", 2.0)));
        assert_eq!(results.rows[2].worst, Some(3.0));
    }
}
