//! What the job ran, and on which hosts.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::format::{Header, Profile};

/// A line shows so many commands or hosts, and so many runs of ranks for each.
const MOST_GROUPS: usize = 16;
const MOST_RUNS: usize = 4;

/// Texts, each with the ranks that it holds for, in the order of their first ranks.
#[derive(Serialize)]
pub(super) struct Groups(Vec<(String, Vec<u32>)>);

impl Groups {
    pub fn of_commands(profiles: &[Profile]) -> Self {
        Self::by(profiles, |header| {
            Vec::from_iter(header.command.iter().map(|word| quote(word))).join(" ")
        })
    }

    pub fn of_hosts(profiles: &[Profile]) -> Self {
        Self::by(profiles, |header| header.host.clone())
    }

    fn by(profiles: &[Profile], text: impl Fn(&Header) -> String) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for Profile { header, .. } in profiles {
            let text = text(header).replace(char::is_control, " ");
            groups.entry(text).or_default().push(header.rank);
        }
        let mut groups = Vec::from_iter(groups.into_iter().filter(|(text, _)| !text.is_empty()));
        groups.sort_by_key(|(_, ranks)| ranks[0]);
        Self(groups)
    }

    /// Such as `n1 (ranks 0–3), n2 (rank 4)`. One that holds for all of the `job`'s ranks needs no list.
    pub fn describe(&self, job: u32) -> Option<String> {
        let group = |(text, ranks): &(String, Vec<u32>)| match ranks.len() {
            count if count == job as usize => text.clone(),
            1 => format!("{text} (rank {})", ranks[0]),
            _ => format!("{text} (ranks {})", runs(ranks)),
        };
        let mut shown: Vec<_> = self.0.iter().take(MOST_GROUPS).map(group).collect();
        if self.0.len() > MOST_GROUPS {
            shown.push(format!("and {} more", self.0.len() - MOST_GROUPS));
        }
        (!shown.is_empty()).then(|| shown.join(", "))
    }
}

fn runs(ranks: &[u32]) -> String {
    let mut runs = ranks.chunk_by(|&rank, &next| rank + 1 == next).map(|run| match run {
        [first, .., last] => format!("{first}–{last}"),
        _ => run[0].to_string(),
    });
    let mut shown: Vec<_> = runs.by_ref().take(MOST_RUNS).collect();
    shown.extend(runs.next().map(|_| "…".into()));
    shown.join(", ")
}

/// A word as a shell would take it.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_…".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
