//! `imb-runs pair`: one benchmark program under two builds of the component, to see what a change costs.
//!
//! The machine drifts by more than the differences of interest. So the builds take turns at each case, in alternating
//! order, and only the ratio within such a pair counts.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::bench::{self, Bench, Subject, Timing};
use crate::launch::Launcher;
use crate::peers::{Abi, OURS, PEERS};
use crate::results::{Memory, Results, Row};
use crate::setup::{self, Locations};
use crate::{imb, imb_binary, machine, report};

/// The time after which a case counts as hung.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Arguments {
    /// The rsrdma command of the build to compare with. Only its component is used
    #[arg(long, value_name = "FILE")]
    baseline: PathBuf,
    /// Cases or groups as `rsrdma bench --cases` takes them, or `imb`
    #[arg(long, value_delimiter = ',', default_value = "core,sweep,apps,variety,overhead")]
    cases: Vec<String>,
    /// Kinds of window memory [default: all on one host, alloc-mem on two]
    #[arg(long, value_delimiter = ',')]
    memory: Vec<Memory>,
    /// Only on this many hosts
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=2))]
    hosts: Option<u8>,
    /// Rounds of every case. Those that then look slower get as many again
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Time to spend on each case in each round, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    budget: u64,
    /// By how many percent a case may be slower
    #[arg(long, value_name = "PERCENT", default_value_t = 5)]
    tolerance: u32,
    #[command(flatten)]
    locations: Locations,
}

/// A case in one setting, and its figures in each round: under the baseline, then under this build.
struct Series {
    case: Row,
    pairs: Vec<[f64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Faster,
    Level,
    /// The median is beyond the tolerance, but over a quarter of the rounds are not.
    Unclear,
    Slower,
}

/// The lower quartile, the median and the upper quartile.
fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let position = share * (values.len() - 1) as f64;
        let [below, above] = [position.floor(), position.ceil()].map(|at| values[at as usize]);
        below + (above - below) * position.fract()
    })
}

impl Series {
    /// The quartiles of this build's time over the baseline's. A share of a core, which is often zero, is
    /// compared by what it leaves to the program.
    fn ratios(&self) -> [f64; 3] {
        quartiles(self.pairs.iter().map(|&[before, now]| match self.case.is_time() {
            true => now / before,
            false => (100.0 - before) / (100.0 - now),
        }))
    }

    fn verdict(&self, limit: f64) -> Verdict {
        match self.ratios() {
            [low, ..] if low > limit => Verdict::Slower,
            [_, median, _] if median > limit => Verdict::Unclear,
            [.., high] if high < 1.0 / limit => Verdict::Faster,
            _ => Verdict::Level,
        }
    }

    fn looks_slower(&self, limit: f64) -> bool {
        matches!(self.verdict(limit), Verdict::Unclear | Verdict::Slower)
    }

    fn cells(&self, limit: f64) -> Vec<String> {
        let times = |build: usize| self.pairs.iter().map(move |pair| pair[build]);
        let best = |build| times(build).fold(f64::MAX, f64::min);
        let [low, median, high] = self.ratios();
        vec![
            self.case.setting().to_string(),
            self.case.label(),
            report::figure(quartiles(times(0))[1]),
            report::figure(quartiles(times(1))[1]),
            format!("{median:.3}"),
            format!("{low:.2} to {high:.2}"),
            if self.case.is_time() { format!("{:.3}", best(1) / best(0)) } else { String::new() },
            self.pairs.len().to_string(),
            format!("{:?}", self.verdict(limit)).to_lowercase(),
        ]
    }
}

fn table<'a>(series: impl Iterator<Item = &'a Series>, limit: f64) -> String {
    let headings = [
        "Setting",
        "Case",
        "Baseline",
        "This build",
        "Ratio",
        "Middle half",
        "Of the bests",
        "Rounds",
        "Verdict",
    ];
    report::table(&headings, series.map(|series| series.cells(limit)))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { baseline, cases, memory, hosts, rounds, budget, tolerance, locations } =
        arguments;
    let (baseline, limit) = (setup::existing(baseline)?, 1.0 + f64::from(*tolerance) / 100.0);
    let peer = PEERS.iter().find(|peer| peer.name == OURS).expect("ours is a peer");
    let setup = locations.prepare([peer.library])?;
    let imb = locations.imb_for_timing(Abi::OpenMpi, cases)?;
    let (cores, scratch) = (machine::two_cores()?, setup::fresh_scratch("pair")?);

    let timing = Timing { budget_ms: *budget, patience: PATIENCE };

    let measure = |hosts, subjects: &[Subject], runs_imb, round: u32, all: &mut Vec<Series>| {
        let launcher =
            |exec| Launcher { setup: &setup, peer, hosts, cores, scratch: &scratch, exec };
        let mut builds = [Some(&*baseline), None]
            .map(|exec| (Bench::new(launcher(exec), timing), Results::default()));
        let turns = [round, round + 1].map(|turn| turn as usize % 2);
        for (subject, turn) in subjects.iter().flat_map(|one| turns.map(|turn| (one, turn))) {
            let (bench, results) = &mut builds[turn];
            bench.measure(subject, results)?;
        }
        for turn in turns {
            if let (Some(binary), true, (bench, results)) = (&imb, runs_imb, &mut builds[turn]) {
                imb::time(&bench.launcher, binary, PATIENCE, 0, results)?;
            }
        }
        let [(first, before), (second, now)] = builds;
        let recorded = record(all, &before, now).and(first.finish()).and(second.finish());
        recorded.with_context(|| format!("the logs are in {}", scratch.display()))
    };

    let placements = crate::compare::placements(*hosts);
    let mut all = Vec::new();
    for round in 0..*rounds {
        let busy = if machine::is_busy() { ", MACHINE BUSY" } else { "" };
        eprintln!("[{}/{rounds}] every case{busy}", round + 1);
        for hosts in placements.clone() {
            let subjects = bench::select(&setup, cases, &Memory::chosen(memory, hosts))?;
            measure(hosts, &subjects, imb_binary::is_among(cases), round, &mut all)?;
        }
    }
    // Among hundreds of cases some look slower by chance.
    for round in 0..*rounds {
        let suspects: Vec<_> =
            all.iter().filter(|one| one.looks_slower(limit)).map(|one| one.case.clone()).collect();
        eprintln!("[{}/{rounds}] the {} cases that look slower", round + 1, suspects.len());
        for hosts in placements.clone() {
            let here = suspects.iter().filter(|row| row.hosts == hosts);
            let (of_imb, others): (Vec<_>, Vec<_>) = here.partition(|row| row.is_imb());
            let subject = |row: &Row| Subject {
                case: row.case.clone(),
                bytes: row.bytes,
                memory: row.memory,
            };
            let subjects: Vec<_> = others.into_iter().map(subject).collect();
            measure(hosts, &subjects, !of_imb.is_empty(), rounds + round, &mut all)?;
        }
    }

    ensure!(!all.is_empty(), "no case was selected");
    println!(
        "Times are medians in microseconds. A ratio over 1 means that this build is slower.\n"
    );
    println!("{}", table(all.iter(), limit));
    println!("Over {tolerance}% slower:\n");
    println!("{}", table(all.iter().filter(|series| series.looks_slower(limit)), limit));
    let mean = all.iter().map(|series| series.ratios()[1].ln()).sum::<f64>() / all.len() as f64;
    println!("Geometric mean of the {} ratios: {:.3}", all.len(), mean.exp());
    let slower = all.iter().filter(|series| series.verdict(limit) == Verdict::Slower).count();
    ensure!(slower == 0, "{slower} case(s) are over {tolerance}% slower than the baseline");
    Ok(())
}

/// Adds one pair of jobs to the series. A case that fails under either build is an error.
fn record(all: &mut Vec<Series>, before: &Results, now: Results) -> Result<()> {
    for (build, results) in [("the baseline", before), ("this build", &now)] {
        if let Some(row) = results.rows.iter().find(|row| row.status.is_failure()) {
            bail!("{build} failed {} on {}: {:?}", row.label(), row.setting(), row.status);
        }
    }
    for case in now.rows {
        let earlier = before.rows.iter().find(|row| row.is_same_case(&case));
        let Some(pair) = earlier.and_then(|row| Some([row.time()?, case.time()?])) else {
            continue;
        };
        match all.iter_mut().find(|series| series.case.is_same_case(&case)) {
            Some(series) => series.pairs.push(pair),
            None => all.push(Series { case, pairs: vec![pair] }),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Setting, Status};

    fn job(case: &str, time: Result<f64, Status>) -> Results {
        let row = Row::new(OURS, Setting { hosts: 1, memory: None }, case, 0, time);
        Results { rows: vec![row], facts: Vec::new() }
    }

    fn verdict(case: &str, pairs: &[[f64; 2]]) -> Verdict {
        let mut all = Vec::new();
        for &[before, now] in pairs {
            record(&mut all, &job(case, Ok(before)), job(case, Ok(now))).unwrap();
        }
        assert_eq!(all.len(), 1);
        all[0].verdict(1.05)
    }

    #[test]
    fn neither_drift_nor_one_bad_round_decides() {
        let drifting = |ratio: f64| [1.0, 3.0, 1.0, 3.0, 1.0].map(|time| [time, time * ratio]);
        let with_an_outlier = |ratio, outlier| [&drifting(ratio)[..], &[outlier]].concat();
        assert_eq!(verdict("put", &with_an_outlier(1.02, [1.0, 3.0])), Verdict::Level);
        assert_eq!(verdict("put", &with_an_outlier(1.08, [3.0, 1.0])), Verdict::Slower);
        assert_eq!(verdict("put", &with_an_outlier(0.9, [1.0, 3.0])), Verdict::Faster);
        assert_eq!(verdict("put", &[[1.0, 0.9], [1.0, 1.1], [1.0, 1.3]]), Verdict::Unclear);
    }

    #[test]
    fn a_share_of_a_core_may_start_at_zero() {
        assert_eq!(verdict("helper-idle", &[[0.0, 0.3]]), Verdict::Level);
        assert_eq!(verdict("helper-idle", &[[0.0, 9.0]]), Verdict::Slower);
    }

    #[test]
    fn a_wrong_result_is_an_error() {
        let error = record(&mut Vec::new(), &job("put", Ok(1.0)), job("put", Err(Status::Wrong)));
        assert_eq!(error.unwrap_err().to_string(), "this build failed put on one host: Wrong");
    }
}
