//! Has a peer run the cases of `rsrdma bench` one at a time, in a new job after each case that ends one.

mod events;
mod job;
#[cfg(test)]
mod tests;

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::events::Event;
pub use self::events::Subject;
use self::job::Job;
use crate::launch::Launcher;
use crate::results::{Memory, Results, Row, Setting, Status};
use crate::setup::{self, Setup};

/// A peer that fails this many cases on a kind of memory, and passes none, cannot make such a window.
const FAILURES_BEFORE_ABANDONING: usize = 2;

#[derive(Clone, Copy)]
pub struct Timing {
    pub budget_ms: u64,
    /// The time after which a case counts as hung.
    pub patience: Duration,
}

/// What the words of `--cases` select on these kinds of memory, in the order of a run.
pub fn select(
    setup: &Setup,
    cases: &[impl AsRef<str>],
    memories: &[Memory],
) -> Result<Vec<Subject>> {
    let cases = cases.iter().map(AsRef::as_ref).filter(|&case| case != crate::imb_binary::CASE);
    let cases: Vec<_> = cases.map(|case| format!("--cases={case}")).collect();
    if cases.is_empty() {
        return Ok(Vec::new());
    }
    let mut list = Command::new(&setup.command);
    list.args(["bench", "--list", "--json"]).args(cases);
    list.args(memories.iter().map(|memory| format!("--memory={memory}")));
    let subject = |line| match Event::parse(line)? {
        Event::Start(subject) => Some(subject),
        _ => None,
    };
    Ok(setup::output(&mut list).context("bad --cases")?.lines().filter_map(subject).collect())
}

/// A peer in one placement, for one round.
pub struct Bench<'a> {
    pub launcher: Launcher<'a>,
    timing: Timing,
    /// The thread level changes every time, so cases with threads have the second to themselves.
    jobs: [Option<Job<'a>>; 2],
}

impl<'a> Bench<'a> {
    pub fn new(launcher: Launcher<'a>, timing: Timing) -> Self {
        Self { launcher, timing, jobs: [None, None] }
    }

    /// The row of a case, without a figure.
    pub fn row(&self, Subject { case, bytes, memory }: &Subject) -> Row {
        let setting = Setting { hosts: self.launcher.hosts, memory: *memory };
        Row::new(self.launcher.peer.name, setting, case, *bytes, Err(Status::Unavailable))
    }

    /// Adds a round of one case to the results, unless the peer has failed it or given up on its memory.
    pub fn measure(&mut self, subject: &Subject, results: &mut Results) -> Result<()> {
        let (blank, is_ours) = (self.row(subject), self.launcher.is_ours());
        let (peer, setting) = (self.launcher.peer.name, blank.setting());
        let rules_out = |row: &Row| {
            row.setting() == setting && row.status == Status::Abandoned
                || row.is_same_case(&blank) && row.status.is_failure()
        };
        if results.of(peer).any(rules_out) {
            return Ok(());
        }
        let slot = &mut self.jobs[usize::from(subject.needs_threads())];
        let (time, served_by) = loop {
            let is_fresh = slot.as_ref().inspect(|job| job.ask(subject)).is_none();
            let mut job = match slot.take() {
                Some(job) => job,
                None => Job::start(self.launcher, self.timing, subject)?,
            };
            results.note(self.launcher.peer.library.title(), job.library.clone());
            if let Some(record) = job.answer() {
                *slot = Some(job);
                break (record.time(), record.served_by.unwrap_or_default());
            }
            // An earlier case may have done the damage, so a peer gets another try in a fresh job. We get none.
            match job.finish()?.max(Status::Hung) {
                Status::Crashed if !is_fresh && !is_ours => {}
                ending => break (Err(ending), String::new()),
            }
        };
        ensure!(
            served_by.is_empty() || served_by.starts_with("rsrdma/") == is_ours,
            "{served_by} served {} for the peer {peer}",
            blank.label()
        );
        results.add(Row::new(peer, setting, &blank.case, blank.bytes, time).served_by(served_by));
        if setting.memory.is_some()
            && is_hopeless(results.of(peer).filter(|row| row.setting() == setting))
        {
            results.add(Row::new(peer, setting, "all", 0, Err(Status::Abandoned)));
        }
        Ok(())
    }

    /// Ends the jobs. Ours must end well.
    pub fn finish(self) -> Result<()> {
        for job in self.jobs.into_iter().flatten() {
            ensure!(
                job.finish()? == Status::Ok || !self.launcher.is_ours(),
                "{} did not end well; see {}",
                self.launcher.peer.name,
                self.launcher.log().display()
            );
        }
        Ok(())
    }
}

fn is_hopeless<'a>(rows: impl Iterator<Item = &'a Row>) -> bool {
    let failed: Vec<_> =
        rows.filter(|row| !row.is_imb()).map(|row| row.status.is_failure()).collect();
    failed.len() >= FAILURES_BEFORE_ABANDONING && !failed.contains(&false)
}
