//! A run as a table for people: a row for each case and size, and a column for each kind of memory.

use std::io::{self, Write};

use clap::ValueEnum;

use super::catalog::{CASES, Group};
use super::memory::Memory;
use super::record::{Event, Failure, Record, Subject};

const LABEL: usize = 32;
const CELL: usize = 18;

/// Prints events as they come, so that a crash leaves the name of its case on the screen.
pub struct Table {
    memories: Vec<Memory>,
    baseline: Vec<Record>,
    /// The row being printed, and how many of its columns are done.
    row: Option<(String, usize)>,
    servers: Vec<(Memory, String)>,
    notes: Vec<String>,
}

impl Table {
    /// With a `baseline`, each figure is shown beside the earlier one and the speed-up over it.
    pub fn new(memories: &[Memory], baseline: Vec<Record>) -> Self {
        Self {
            memories: memories.to_vec(),
            baseline,
            row: None,
            servers: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn show(&mut self, event: &Event, out: &mut impl Write) -> io::Result<()> {
        match event {
            Event::Job { library, ranks, one_host } => {
                let place = if *one_host { "one host" } else { "different hosts" };
                writeln!(
                    out,
                    "{library}, {ranks} ranks, origin and target on {place}. Times in microseconds.\n"
                )?;
                self.write_headings(out)?;
            }
            Event::Start(subject) => self.move_to(subject, out)?,
            Event::Result(record) => self.write_result(record, out)?,
            Event::End => self.write_footer(out)?,
        }
        out.flush()
    }

    fn write_headings(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "{:LABEL$}", "")?;
        for memory in &self.memories {
            self.write_column(out, [memory.to_string(), memory.to_string(), String::new()])?;
        }
        if let Some(earlier) = self.baseline.first() {
            let was_stock = earlier.served_by.as_ref().is_some_and(|by| by.starts_with("stock"));
            let headings = [if was_stock { "stock" } else { "baseline" }, "this run", "speed-up"];
            write!(out, "\n{:LABEL$}", "")?;
            self.memories
                .iter()
                .try_for_each(|_| self.write_column(out, headings.map(String::from)))?;
        }
        Ok(())
    }

    fn write_column(
        &self,
        out: &mut impl Write,
        [before, now, speed_up]: [String; 3],
    ) -> io::Result<()> {
        match self.baseline.is_empty() {
            true => write!(out, "{now:>CELL$}"),
            false => write!(out, "  {before:>CELL$}{now:>CELL$}{speed_up:>10}"),
        }
    }

    fn move_to(&mut self, subject: &Subject, out: &mut impl Write) -> io::Result<()> {
        let label = label(subject);
        let done = match &self.row {
            Some((current, done)) if *current == label => *done,
            _ => write!(out, "\n{label:LABEL$}").map(|()| 0)?,
        };
        let column =
            self.memories.iter().position(|&memory| Some(memory) == subject.memory).unwrap_or(0);
        (done..column).try_for_each(|_| self.write_column(out, Default::default()))?;
        self.row = Some((label, column + 1));
        Ok(())
    }

    fn write_result(&mut self, record: &Record, out: &mut impl Write) -> io::Result<()> {
        if let (Some(memory), Some(server)) = (record.subject.memory, &record.served_by)
            && !self.servers.contains(&(memory, server.clone()))
        {
            self.servers.push((memory, server.clone()));
        }
        if let Some(Failure::Wrong(detail) | Failure::Unavailable(detail)) = &record.failure {
            let memory =
                record.subject.memory.map(|memory| format!(" on {memory}")).unwrap_or_default();
            self.notes.push(format!("{}{memory}: {detail}", label(&record.subject)));
        }
        let before = self.baseline.iter().find(|before| before.subject == record.subject);
        let speed_up =
            before.and_then(|before| Some(format!("{:.1}x", before.value? / record.value?)));
        self.write_column(
            out,
            [before.map(figure).unwrap_or_default(), figure(record), speed_up.unwrap_or_default()],
        )
    }

    fn write_footer(&self, out: &mut impl Write) -> io::Result<()> {
        if !self.servers.is_empty() {
            write!(out, "\n{:LABEL$}", "served by")?;
            for &memory in &self.memories {
                let earlier =
                    self.baseline.iter().find(|record| record.subject.memory == Some(memory));
                let before =
                    earlier.and_then(|record| record.served_by.clone()).unwrap_or_default();
                let now: Vec<_> = self
                    .servers
                    .iter()
                    .filter(|(on, _)| *on == memory)
                    .map(|(_, by)| &**by)
                    .collect();
                self.write_column(out, [before, now.join("+"), String::new()])?;
            }
        }
        writeln!(out)?;
        self.notes.iter().try_for_each(|note| writeln!(out, "{note}"))
    }
}

/// Prints every group and case.
pub fn list(out: &mut impl Write) -> io::Result<()> {
    for group in Group::value_variants() {
        let name = group.to_possible_value().expect("no variant is hidden");
        writeln!(out, "{}: {}", name.get_name(), name.get_help().unwrap_or_default())?;
        for case in CASES.iter().filter(|case| case.group == *group) {
            let sizes: Vec<_> =
                case.sizes.iter().filter(|&&bytes| bytes > 0).map(|&bytes| size(bytes)).collect();
            let sizes =
                if sizes.is_empty() { String::new() } else { format!(" ({})", sizes.join(", ")) };
            writeln!(out, "  {:25}{}{sizes}", case.name, case.about)?;
        }
    }
    Ok(())
}

fn label(subject: &Subject) -> String {
    match subject.bytes {
        0 if subject.case.starts_with("helper-") => format!("{} (% of a core)", subject.case),
        0 => subject.case.clone(),
        bytes => format!("{} {}", subject.case, size(bytes)),
    }
}

fn size(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

fn figure(record: &Record) -> String {
    match (record.value, &record.failure) {
        (Some(value), _) => format!("{value:.4}"),
        (None, Some(Failure::Wrong(_))) => "WRONG".into(),
        (None, _) => "-".into(),
    }
}
