//! Runs `rsrdma bench` on a peer, and starts it again after each case that ends the job.

#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use crate::launch::Launcher;
use crate::peers::STOCK;
use crate::results::{Memory, Results, Row, Setting, Status};

/// A peer that fails this many cases on a kind of memory, and passes none, cannot make such a window.
const FAILURES_BEFORE_ABANDONING: usize = 2;

/// What to run.
pub struct Selection {
    pub cases: Vec<String>,
    pub memories: Vec<Memory>,
    /// Cases or groups to leave out.
    pub skip: Vec<String>,
    pub budget_ms: u64,
    /// The time after which a case counts as hung.
    pub patience: Duration,
}

impl Selection {
    /// Those of `cases` that run on `memory`, or without it those in which the memory plays no part.
    pub fn of(
        memory: Option<Memory>,
        cases: Vec<String>,
        budget_ms: u64,
        patience: Duration,
    ) -> Self {
        let skip = if memory.is_some() { "overhead" } else { "allocate/all" };
        let memories = vec![memory.unwrap_or(Memory::Allocate)];
        Self { cases, memories, skip: vec![skip.into()], budget_ms, patience }
    }
}

/// A line of `rsrdma bench --json`.
#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
enum Event {
    Job(Job),
    Start(Subject),
    Result(Record),
    End,
}

#[derive(Deserialize)]
struct Job {
    library: String,
    one_host: bool,
}

#[derive(Deserialize)]
struct Subject {
    case: String,
    bytes: usize,
    memory: Option<Memory>,
}

#[derive(Deserialize)]
struct Record {
    #[serde(flatten)]
    subject: Subject,
    served_by: Option<String>,
    value: Option<f64>,
    failure: Option<Failure>,
}

impl Record {
    fn needs_threads(&self) -> bool {
        self.subject.case.starts_with("threads-")
    }
}

#[derive(Deserialize)]
struct Failure {
    kind: Status,
}

/// What one job got through.
#[derive(Default)]
struct Transcript {
    job: Option<Job>,
    records: Vec<Record>,
    /// The case that began and gave no result.
    interrupted: Option<Subject>,
    ended: bool,
}

impl Transcript {
    fn parse(output: &str) -> Self {
        let mut transcript = Self::default();
        // MPI libraries write notices of their own between the lines.
        for event in output
            .lines()
            .filter_map(|line| serde_json::from_str(&line[line.find("{\"event")?..]).ok())
        {
            match event {
                Event::Job(job) => transcript.job = Some(job),
                Event::Start(subject) => transcript.interrupted = Some(subject),
                Event::Result(record) => {
                    transcript.interrupted = None;
                    transcript.records.push(record);
                }
                Event::End => transcript.ended = true,
            }
        }
        transcript
    }
}

/// The words of `cases` that are for `rsrdma bench`.
pub fn among(cases: &[String]) -> Vec<String> {
    cases.iter().filter(|case| *case != crate::imb_binary::CASE).cloned().collect()
}

/// The word of `--cases` or `--skip` that names the case of `row`.
pub fn selector(row: &Row) -> String {
    let memory = row.memory.map(|memory| format!("{memory}/")).unwrap_or_default();
    let size = if row.bytes > 0 { format!(":{}", row.bytes) } else { String::new() };
    format!("{memory}{}{size}", row.case)
}

/// Runs one round. Cases that failed in an earlier round are not tried again.
pub fn run(launcher: &Launcher, selection: &Selection, results: &mut Results) -> Result<()> {
    let (peer, hosts) = (launcher.peer.name, launcher.hosts);
    let row = |Subject { case, bytes, memory }, time| {
        Row::new(peer, Setting { hosts, memory }, &case, bytes, time)
    };
    let failed_before =
        results.of(peer).filter(|row| row.hosts == hosts && row.status.is_failure());
    let mut skip: Vec<_> = failed_before.filter(|row| !row.is_imb()).map(selector).collect();
    skip.extend_from_slice(&selection.skip);
    // Only stock Open MPI is the measure of our overhead, and the machine's limits are the same for all.
    match peer {
        STOCK => {}
        _ if launcher.is_ours() => skip.push("limits".into()),
        _ => skip.extend(["limits".into(), "overhead".into()]),
    }

    loop {
        let (transcript, ending) = launch(launcher, selection, &skip)?;
        let Some(Job { library, one_host }) = transcript.job else {
            bail!("{peer} did not start; see {}", launcher.log().display());
        };
        ensure!(one_host == (hosts == 1), "{peer} did not place its ranks on {hosts} host(s)");
        results.note(launcher.peer.library.title(), library);
        // Cases with threads run only in a job that has no others, so they are left for the next.
        let has_others = !transcript.ended || !transcript.records.iter().all(Record::needs_threads);
        let (postponed, records): (Vec<_>, Vec<_>) = transcript
            .records
            .into_iter()
            .partition(|record| has_others && record.needs_threads() && record.value.is_none());
        let made_progress = !records.is_empty();
        for Record { subject, served_by, value, failure } in records {
            let time = value.ok_or(failure.map_or(Status::Wrong, |failure| failure.kind));
            let row = Row { served_by: served_by.unwrap_or_default(), ..row(subject, time) };
            let as_meant = row.served_by.is_empty()
                || row.served_by.starts_with("rsrdma/") == launcher.is_ours();
            ensure!(as_meant, "{} served {} for the peer {peer}", row.served_by, row.label());
            skip.push(selector(&row));
            results.add(row);
        }
        match transcript.interrupted {
            // An earlier case may have done the damage, so a peer gets another try in a fresh job. We get none.
            Some(_) if made_progress && ending == Status::Crashed && !launcher.is_ours() => {}
            Some(subject) => {
                let lost = row(subject, Err(ending));
                let setting = lost.setting();
                skip.push(selector(&lost));
                results.add(lost);
                if setting.memory.is_some()
                    && is_hopeless(results.of(peer).filter(|row| row.setting() == setting))
                {
                    let rest = Row::new(peer, setting, "all", 0, Err(Status::Abandoned));
                    skip.push(selector(&rest));
                    results.add(rest);
                }
            }
            None if transcript.ended && (ending == Status::Ok || !launcher.is_ours()) => {
                if postponed.is_empty() {
                    return Ok(());
                }
            }
            None => ensure!(
                made_progress && !launcher.is_ours(),
                "{peer} failed outside any case; see {}",
                launcher.log().display()
            ),
        }
    }
}

fn is_hopeless<'a>(rows: impl Iterator<Item = &'a Row>) -> bool {
    let failed: Vec<_> =
        rows.filter(|row| !row.is_imb()).map(|row| row.status.is_failure()).collect();
    failed.len() >= FAILURES_BEFORE_ABANDONING && !failed.contains(&false)
}

/// Runs one job, and tells how it ended.
fn launch(
    launcher: &Launcher,
    selection: &Selection,
    skip: &[String],
) -> Result<(Transcript, Status)> {
    let memories: Vec<_> = selection.memories.iter().map(Memory::to_string).collect();
    let mut arguments = vec![
        "bench".into(),
        "--json".into(),
        format!("--cases={}", selection.cases.join(",")),
        format!("--memory={}", memories.join(",")),
        format!("--budget={}", selection.budget_ms),
        format!("--time-limit={}", selection.patience.as_secs()),
    ];
    arguments.extend((!skip.is_empty()).then(|| format!("--skip={}", skip.join(","))));
    // The benchmark ends a case that hangs. This is for a launcher that does.
    let time_limit = selection.patience * 10 + Duration::from_millis(selection.budget_ms) * 1000;
    let outcome = launcher.run(launcher.rsrdma(), &arguments, time_limit)?;

    let transcript = Transcript::parse(&outcome.stdout);
    let explained = transcript.ended
        && transcript.records.iter().any(|record| {
            record.failure.as_ref().is_some_and(|failure| failure.kind == Status::Wrong)
        });
    let ending = match outcome.status {
        _ if outcome.succeeded() || explained => Status::Ok,
        Some(_) if !outcome.stderr.contains("rsrdma bench: hung") => Status::Crashed,
        _ => Status::Hung,
    };
    Ok((transcript, ending))
}
