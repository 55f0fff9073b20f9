//! Joins the files of a job, and shows them as text, a page, a timeline or JSON.

mod advice;
mod files;
mod html;
mod job;
mod places;
mod text;
mod trace;
mod units;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
    path::Path,
};

use rsrdma_source::Namer;
use serde::Serialize;

pub use self::files::ReadError;
use self::{advice::Advice, job::Groups, places::WindowName};
use crate::format::{Habit, Profile, Totals};

/// That of the JSON. It changes when a field goes or means something else, and not for a new one.
const VERSION: u32 = 1;

/// The sums of a job. Its times are in nanoseconds, and add up all ranks.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    program: String,
    ranks: u32,
    commands: Groups,
    hosts: Groups,
    /// Why the report is partial, and what else the reader should know.
    notes: Vec<String>,
    elapsed: u64,
    total: Totals,
    advice: Vec<Advice>,
    by_call: Vec<(String, Totals)>,
    by_window: Vec<(String, Totals)>,
    by_protocol: Vec<(String, Totals)>,
    /// By the power of two that a size rounds up to, smallest first.
    by_size: Vec<(u64, Totals)>,
    /// By origin and target.
    pairs: Vec<((u32, u32), Totals)>,
    /// By window, and the rank that has the lock.
    locks: Vec<((String, u32), Totals)>,
    sites: Vec<Site>,
    /// Each rank's profile, with the names of its windows.
    #[serde(skip)]
    profiles: Vec<(Profile, Vec<WindowName>)>,
}

#[derive(Serialize)]
struct Site {
    call: String,
    /// From the caller of MPI outwards.
    frames: Vec<String>,
    habits: Vec<Habit>,
    nanos: u64,
}

impl Report {
    /// Reads the files of `job` in `directory`, or else those of the job that started last.
    pub fn read(directory: &Path, job: Option<&str>) -> Result<Self, ReadError> {
        let (profiles, mut notes) = files::read(directory, job)?;
        let mut namer = Namer::default();
        let mut sites = BTreeMap::<_, (Vec<Habit>, u64)>::new();
        for profile in &profiles {
            for site in &profile.sites {
                let frames = places::frames(&mut namer, profile, &site.stack);
                let (habits, nanos) = sites.entry((site.call.to_string(), frames)).or_default();
                habits.extend(
                    site.habits.iter().filter(|habit| !habits.contains(habit)).collect::<Vec<_>>(),
                );
                *nanos = nanos.saturating_add(site.nanos);
            }
        }
        let (commands, hosts) = (Groups::of_commands(&profiles), Groups::of_hosts(&profiles));
        let names = places::name_windows(&mut namer, &profiles);
        let profiles: Vec<_> = profiles.into_iter().zip(names).collect();
        notes.extend(places::notes(&namer));
        let site = |((call, frames), (habits, nanos))| Site { call, frames, habits, nanos };
        let mut sites: Vec<_> = sites.into_iter().map(site).collect();
        sites.sort_by_key(|site| Reverse(site.nanos));

        let windows = || {
            profiles.iter().flat_map(|(profile, names)| {
                names.iter().map(|name| &name.label).zip(&profile.windows)
            })
        };
        let rows = || {
            windows().flat_map(|(name, windows)| windows.rows.iter().map(move |row| (name, row)))
        };
        let transfers = || rows().filter_map(|(_, row)| Some((row.transfer.as_ref()?, row.totals)));
        let pairs = profiles.iter().flat_map(|(profile, _)| {
            let in_job =
                profile.targets.iter().filter(|(target, _)| *target < profile.header.ranks);
            in_job.map(|&(target, totals)| ((profile.header.rank, target), totals))
        });
        let locks = windows().flat_map(|(name, windows)| {
            windows.locks.iter().map(|(&rank, &totals)| ((name.clone(), rank), totals))
        });
        let mut by_size = sum_by(transfers().map(|(&(_, size), totals)| (size, totals)));
        by_size.sort_by_key(|&(size, _)| size);
        let first = &profiles[0].0.header;
        let mut report = Self {
            version: VERSION,
            program: first.program.replace(char::is_control, " "),
            ranks: first.ranks,
            commands,
            hosts,
            notes,
            elapsed: profiles
                .iter()
                .map(|(profile, _)| profile.header.elapsed)
                .fold(0, u64::saturating_add),
            total: rows().map(|(_, row)| row.totals).sum(),
            advice: Vec::new(),
            by_call: sum_by(rows().map(|(_, row)| (row.call.to_string(), row.totals))),
            by_window: sum_by(rows().map(|(name, row)| (name.clone(), row.totals))),
            by_protocol: sum_by(
                transfers().map(|((protocol, _), totals)| (protocol.to_string(), totals)),
            ),
            by_size,
            pairs: sum_by(pairs),
            locks: sum_by(locks),
            sites,
            profiles,
        };
        report.advice = advice::all(&report);
        Ok(report)
    }

    /// Writes all its numbers.
    pub fn write_json(&self, mut file: impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut file, self)?;
        writeln!(file)
    }

    /// The sentence that every form starts with.
    fn headline(&self) -> String {
        let Self { program, ranks, elapsed, total, .. } = self;
        let (inside, all) = (units::time(total.nanos), units::time(*elapsed));
        let share = units::share(total.nanos, *elapsed);
        let plural = if *ranks == 1 { "" } else { "s" };
        format!(
            "{program}, {ranks} rank{plural}: one-sided calls took {share} of the ranks' time, {inside} of {all}."
        )
    }

    /// What was run and where, as far as the files say.
    fn circumstances(&self) -> impl Iterator<Item = (&'static str, String)> {
        let lines = [("Command", &self.commands), ("Hosts", &self.hosts)];
        lines.into_iter().filter_map(|(title, groups)| Some((title, groups.describe(self.ranks)?)))
    }

    /// The call sites that take longest, told apart by their first few frames.
    fn longest_sites(&self) -> impl Iterator<Item = (String, u64)> {
        let line = |site: &Site| {
            (
                format!("{} in {}", site.call, site.place()),
                Totals { nanos: site.nanos, ..Totals::default() },
            )
        };
        sum_by(self.sites.iter().map(line))
            .into_iter()
            .take(10)
            .map(|(line, totals)| (line, totals.nanos))
    }

    /// The tables that the text and the page share, each with its title and its longest rows first.
    fn tables(&self) -> [(&'static str, Vec<(String, Totals)>); 6] {
        const LONGEST: usize = 12;
        fn first<K>(
            rows: &[(K, Totals)],
            most: usize,
            label: impl Fn(&K) -> String,
        ) -> Vec<(String, Totals)> {
            rows.iter().take(most).map(|(key, totals)| (label(key), *totals)).collect()
        }
        [
            ("By call", self.by_call.clone()),
            ("By window", first(&self.by_window, LONGEST, String::clone)),
            ("By protocol, with the flushes", self.by_protocol.clone()),
            (
                "By size, with the flushes",
                first(&self.by_size, usize::MAX, |&size| format!("up to {}", units::bytes(size))),
            ),
            (
                "Busiest pairs",
                first(&self.pairs, LONGEST, |(origin, target)| format!("{origin} to {target}")),
            ),
            (
                "Requests that found a lock taken",
                first(&self.locks, LONGEST, |(window, rank)| format!("rank {rank}, {window}")),
            ),
        ]
    }
}

impl Site {
    fn place(&self) -> String {
        places::describe(&self.frames).unwrap_or_else(|| "other places".into())
    }
}

/// Adds up those with equal keys. The longest comes first.
fn sum_by<K: Ord>(all: impl Iterator<Item = (K, Totals)>) -> Vec<(K, Totals)> {
    let mut sums = BTreeMap::<K, Totals>::new();
    all.for_each(|(key, totals)| *sums.entry(key).or_default() += totals);
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, totals)| Reverse(totals.nanos));
    sums
}
