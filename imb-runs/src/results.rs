//! The figures of one comparison, and their CSV files.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::peers::{SHARE_HEAP, is_ours};
use crate::ratio::{self, Ratio};

/// After the first round, only so many rivals go on with a case, and only those within this factor of the best.
const CONTENDERS: usize = 3;
const CONTENDERS_SPREAD: f64 = 1.75;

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
    /// Version 1 lacks this column.
    #[serde(default)]
    rounds: Rounds,
}

/// The time of each round, with spaces between them in a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Rounds(Vec<f64>);

impl From<Rounds> for String {
    fn from(rounds: Rounds) -> Self {
        rounds.0.iter().map(f64::to_string).collect::<Vec<_>>().join(" ")
    }
}

impl TryFrom<String> for Rounds {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.split_whitespace().map(str::parse).collect::<Result<_, _>>().map(Self)
    }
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
            rounds: Rounds(Vec::from_iter(best)),
        }
    }

    pub fn served_by(self, served_by: String) -> Self {
        Self { served_by, ..self }
    }

    pub fn setting(&self) -> Setting {
        Setting { hosts: self.hosts, memory: self.memory }
    }

    pub fn is_same_case(&self, other: &Self) -> bool {
        (self.setting(), self.bytes, &self.case) == (other.setting(), other.bytes, &other.case)
    }

    /// The median of its times.
    pub fn time(&self) -> Option<f64> {
        ratio::median(self.times())
    }

    /// How many times as long it takes as `other`.
    pub fn over(&self, other: &Self) -> Option<Ratio> {
        Ratio::of(self.times(), other.times())
    }

    /// The times that count in a comparison, by round.
    fn times(&self) -> &[f64] {
        // Across hosts, MPICH over OFI returns from a small put's flush in half a round trip, so the
        // target cannot have confirmed it.
        let is_put = ["put", "IMB Unidir_put"].contains(&&*self.case);
        let unconfirmed = self.peer == "mpich-ofi" && self.hosts > 1 && is_put && self.bytes <= 64;
        match &self.rounds.0[..] {
            _ if self.status != Status::Ok || unconfirmed => &[],
            [] => self.best.as_slice(),
            rounds => rounds,
        }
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
        row.rounds.0.extend(new.rounds.0);
    }

    pub fn note(&mut self, name: &str, value: String) {
        if self.facts.iter().all(|(known, _)| known != name) {
            self.facts.push((name.into(), value));
        }
    }

    pub fn of<'a>(&'a self, peer: &'a str) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().filter(move |row| row.peer == peer)
    }

    /// The other peers that have a time for the case of `ours`.
    fn rivals(&self, ours: &Row) -> impl Iterator<Item = &Row> {
        // Much of these is the time of Open MPI's type constructors, which no component can change.
        let makes_types =
            ["indexed-get", "indexed-accumulate", "subarray-get"].contains(&&*ours.case);
        let counts = move |peer: &str| {
            !is_ours(peer) && peer != SHARE_HEAP && (!makes_types || peer.starts_with("openmpi"))
        };
        let alike = self.rows.iter().filter(move |row| row.is_same_case(ours));
        alike.filter(move |row| counts(&row.peer) && !row.times().is_empty())
    }

    /// Whether the peer of `case` is to run it in this round, counted from 0.
    pub fn contends(&self, case: &Row, round: usize) -> bool {
        if round == 0 || is_ours(&case.peer) {
            return true;
        }
        let mut rivals: Vec<_> = self.rivals(case).collect();
        rivals.sort_by(|a, b| a.times()[0].total_cmp(&b.times()[0]));
        rivals.iter().take(CONTENDERS).any(|row| {
            row.peer == case.peer
                && row.times().len() == round
                && row.times()[0] <= CONTENDERS_SPREAD * rivals[0].times()[0]
        })
    }

    /// The fastest of the rivals that have run most rounds of the case of `ours`.
    pub fn best_rival(&self, ours: &Row) -> Option<&Row> {
        let most = self.rivals(ours).map(|row| row.times().len()).max()?;
        let time = |row: &Row| row.over(ours).map(|ratio| ratio.median).or(row.time());
        let contenders = self.rivals(ours).filter(|row| row.times().len() == most);
        let timed = contenders.filter_map(|row| Some((row, time(row)?)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(row, _)| row)
    }

    /// The time of the best rival over that of `ours`.
    pub fn speed_up(&self, ours: &Row) -> Option<Ratio> {
        self.best_rival(ours)?.over(ours)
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
        let best = results.best_rival(&results.rows[0]).unwrap();
        assert_eq!((&*best.peer, best.time(), best.worst), ("b", Some(2.5), Some(3.0)));
    }

    #[test]
    fn only_rivals_that_were_near_the_best_go_on() {
        let row =
            |peer, time| Row::new(peer, Setting { hosts: 1, memory: None }, "put", 8, Ok(time));
        let rows = [row(OURS, 9.0), row("a", 1.0), row("b", 1.5), row("c", 3.0)];
        let results = Results { rows: rows.to_vec(), facts: Vec::new() };
        assert_eq!(rows.map(|row| results.contends(&row, 1)), [true, true, true, false]);
    }

    #[test]
    fn results_of_version_1_open_and_new_ones_keep_their_rounds() -> Result<()> {
        let directory = crate::setup::fresh_scratch("version-1")?;
        let times = "peer,hosts,memory,case,bytes,status,best,worst,served_by\n\
                     rsrdma,1,alloc-mem,accumulate,4,ok,0.0424,0.06863,rsrdma/mapped\n";
        std::fs::write(directory.join("times.csv"), times)?;
        std::fs::write(directory.join("run.csv"), "name,value\nDate,2026-12-30\n")?;
        let mut results = Results::read(&directory)?;
        assert_eq!((results.rows[0].time(), results.rows[0].worst), (Some(0.0424), Some(0.06863)));

        for time in [1.5, 2.0] {
            results.add(Row::new("a", results.rows[0].setting(), "put", 8, Ok(time)));
        }
        results.write(&directory)?;
        assert_eq!(Results::read(&directory)?.rows, results.rows);
        Ok(())
    }
}
