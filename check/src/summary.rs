//! What ends a job: all findings with their counts, and what went unwatched.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Category, Finding, Place};

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident)*) => {
        /// How much was checked, and how much was not.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        pub struct Counts {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counts {
            fn add(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counts! {
    /// The windows that were checked.
    windows
    /// Their operations.
    operations
    /// The findings that a suppression matched, with their repetitions.
    suppressed
    /// The stretches between two synchronisations of a rank that had window memory.
    intervals
    /// Those in which every load and store of that memory was seen.
    watched_intervals
    /// The origin and result buffers.
    buffers
    /// Those whose pages were all watched.
    watched_buffers
    /// The loads and stores that were seen in windows and buffers.
    loads_and_stores
    /// The accesses that were not compared with others, since too many were waiting.
    dropped
    /// Those that may have been concurrent with one that was forgotten.
    late
}

/// The results of one rank, or of several.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// By their keys.
    pub findings: BTreeMap<u64, Finding>,
    /// The totals.
    pub counts: Counts,
    /// What else went unwatched, in words.
    pub gaps: BTreeSet<String>,
}

impl Summary {
    /// Adds a finding, or its count to that of one like it.
    pub fn add(&mut self, finding: Finding) {
        let count = finding.count;
        self.findings
            .entry(finding.key())
            .and_modify(|known| known.count += count)
            .or_insert(finding);
    }

    /// Adds another rank's results.
    pub fn merge(&mut self, other: Self) {
        other.findings.into_values().for_each(|finding| self.add(finding));
        self.counts.add(&other.counts);
        self.gaps.extend(other.gaps);
    }

    fn number_of(&self, category: Category) -> usize {
        self.findings.values().filter(|finding| finding.category == category).count()
    }

    /// Whether the job should fail.
    pub fn has_errors(&self) -> bool {
        self.number_of(Category::Note) < self.findings.len()
    }

    fn sorted(&self) -> Vec<&Finding> {
        let mut all: Vec<_> = self.findings.values().collect();
        all.sort_by_key(|finding| {
            (finding.category, finding.sides.first().map(|side| &side.place.name.line))
        });
        all
    }

    fn unwatched(&self) -> Vec<String> {
        let Counts {
            intervals, watched_intervals, buffers, watched_buffers, dropped, late, ..
        } = self.counts;
        let counted = [
            (intervals - watched_intervals, format!("of {intervals} intervals between synchronisations had only some loads and stores of windows seen, or none")),
            (buffers - watched_buffers, format!("of {buffers} origin and result buffers had only some of their pages watched, or none")),
            (dropped, "accesses were compared with no other, since too many were waiting".into()),
            (late, "accesses were compared only with the more recent of those that they could race with".into()),
        ];
        let counted = counted.into_iter().filter(|&(count, _)| count > 0);
        self.gaps
            .iter()
            .cloned()
            .chain(counted.map(|(count, text)| format!("{count} {text}")))
            .collect()
    }

    /// For programs.
    pub fn to_json(&self) -> String {
        let place = |Place { call, name }: &Place| {
            let ((file, line), (binary, offset)) =
                (name.line.clone().unzip(), name.offset.clone().unzip());
            json!({ "call": call, "function": name.function, "file": file, "line": line, "binary": binary, "offset": offset })
        };
        let finding = |finding: &Finding| {
            let sides = finding.sides.iter().map(|side| {
                let mut all = place(&side.place);
                (all["rank"], all["effect"]) = (side.rank.into(), side.effect().into());
                all
            });
            let memory = finding.memory.as_ref().map(|memory| {
                json!({ "rank": memory.rank, "window": memory.window.as_ref().map(place), "bytes": memory.bytes })
            });
            let Finding { category, cause, missing, count, .. } = finding;
            json!({
                "category": category, "cause": cause, "count": count, "sides": sides.collect::<Value>(),
                "memory": memory, "missing": missing,
            })
        };
        let findings: Value = self.sorted().into_iter().map(finding).collect();
        format!(
            "{:#}\n",
            json!({ "findings": findings, "counts": self.counts, "unwatched": self.unwatched() })
        )
    }
}

fn counted(number: impl fmt::Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (races, misuses) = (self.number_of(Category::Race), self.number_of(Category::Misuse));
        write!(f, "rsrdma: check: {} and {}", counted(races, "race"), counted(misuses, "misuse"))?;
        let Counts { operations, windows, suppressed, .. } = self.counts;
        write!(f, " in {} on {}", counted(operations, "operation"), counted(windows, "window"))?;
        match suppressed {
            0 => writeln!(f)?,
            _ => writeln!(f, "; {suppressed} suppressed")?,
        }
        for finding in self.sorted() {
            let places: Vec<_> = finding.sides.iter().map(|side| side.place.to_string()).collect();
            write!(
                f,
                "    {}, {}: {}",
                finding.category,
                counted(finding.count, "time"),
                places.join(" and ")
            )?;
            match finding.category {
                Category::Race => writeln!(f)?,
                _ => writeln!(f, ": {}", finding.cause)?,
            }
        }
        self.unwatched().iter().try_for_each(|gap| writeln!(f, "    unwatched: {gap}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::tests::race;

    #[test]
    fn the_ranks_findings_and_gaps_add_up() {
        let counts = Counts { operations: 3, buffers: 3, watched_buffers: 2, ..Counts::default() };
        let mut rank = Summary { counts, ..Summary::default() };
        rank.add(Finding { category: Category::Note, ..race() });
        assert!(!rank.has_errors());
        rank.add(race());
        rank.merge(rank.clone());
        assert!(rank.has_errors());
        let text = rank.to_string();
        assert!(text.starts_with("rsrdma: check: 1 race and 0 misuses in 6 operations"), "{text}");
        assert!(
            text.contains("race, 2 times: MPI_Put in exchange (heat.c:12) and load in"),
            "{text}"
        );
        assert!(text.contains("unwatched: 2 of 6 origin and result buffers"), "{text}");
        let json: Value = serde_json::from_str(&rank.to_json()).unwrap();
        assert_eq!(json["findings"][0]["sides"][1]["line"], 30);
        assert_eq!(json["findings"][0]["memory"]["bytes"], json!({ "start": 8, "end": 16 }));
    }
}
