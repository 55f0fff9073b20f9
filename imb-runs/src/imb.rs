//! The Intel MPI Benchmarks: reading their output, and timing with them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rsrdma_harness::Outcome;

use crate::imb_binary::Binary;
use crate::launch::Launcher;
use crate::results::{Memory, Results, Row, Setting, Status};

/// The benchmarks that the comparison times, in their non-aggregate mode.
pub const TIMED: [&str; 3] = ["Accumulate", "Unidir_put", "Unidir_get"];

/// What their windows are made over.
pub const MEMORY: Option<Memory> = Some(Memory::AllocMem);

/// One line of figures.
#[derive(Debug, PartialEq)]
pub struct Sample {
    pub benchmark: String,
    pub bytes: usize,
    /// The first column of times, in microseconds. Absent if IMB gave up on the size.
    pub time: Option<f64>,
}

/// What a job printed.
#[derive(Default)]
pub struct Output {
    pub samples: Vec<Sample>,
    /// For each defect that a checking build found, the benchmark.
    pub defects: Vec<String>,
}

pub fn parse(text: &str) -> Output {
    let (mut benchmark, mut columns, mut output) = ("", Vec::new(), Output::default());
    for line in text.lines() {
        // IMB's column of defects can stay at zero while it complains of wrong data, so both count.
        if line.contains(": Error ") {
            output.defects.push(benchmark.into());
        }
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#", "Benchmarking", name] => (benchmark, columns) = (name, Vec::new()),
            ref heading @ ["#bytes", ..] => columns = heading.to_vec(),
            ref cells @ [bytes, _, ..] if !columns.is_empty() => {
                let Ok(bytes) = bytes.parse() else { continue };
                let cell = |column: Option<usize>| cells.get(column?)?.parse::<f64>().ok();
                let time = cell(columns.iter().position(|name| name.ends_with("[usec]")));
                output.samples.push(Sample { benchmark: benchmark.into(), bytes, time });
                let defects = cell(columns.iter().position(|&name| name == "defects"));
                if defects.is_some_and(|defects| defects != 0.0) {
                    output.defects.push(benchmark.into());
                }
            }
            _ => {}
        }
    }
    output
}

/// The variable that makes the component report at exit. IMB cannot ask who served it, so that is the proof.
pub const REPORT: (&str, &str) = ("OMPI_MCA_osc_rsrdma_report", "1");

/// Whether the component reported having done work.
pub fn served_by_us(outcome: &Outcome) -> bool {
    let operations =
        |line: &str| line.split_once("report: path ")?.1.split(' ').nth(1)?.parse().ok();
    outcome.stderr.lines().filter_map(operations).any(|count: u64| count > 0)
}

/// Times a round of those of [`TIMED`] in which the peer contends. If a benchmark ends the job, those after it get a new one.
pub fn time(
    launcher: &Launcher,
    binary: &Binary,
    patience: Duration,
    round: usize,
    results: &mut Results,
) -> Result<()> {
    let (peer, setting) = (launcher.peer.name, Setting { hosts: launcher.hosts, memory: MEMORY });
    let sizes: Vec<usize> = (1..=11).map(|power| 1 << (2 * power)).collect();
    let sizes_file = launcher.scratch.join("sizes");
    fs::write(&sizes_file, sizes.iter().map(|size| format!("{size}\n")).collect::<String>())?;
    // At most so many repetitions, and so many megabytes, for each size.
    let repetitions = if launcher.hosts == 1 { "2000,48,2000" } else { "100,12,100" };

    let case = |benchmark| format!("IMB {benchmark}");
    let failed = |row: &Row| row.setting() == setting && row.status.is_failure();
    let lost = |benchmark| results.of(peer).any(|row| failed(row) && row.case == case(benchmark));
    let contends = |benchmark| {
        let row =
            |&bytes| Row::new(peer, setting, &case(benchmark), bytes, Err(Status::Unavailable));
        sizes.iter().map(row).any(|row| results.contends(&row, round))
    };
    let mut pending: Vec<_> =
        TIMED.into_iter().filter(|&benchmark| !lost(benchmark) && contends(benchmark)).collect();
    while !pending.is_empty() {
        let report = format!("{}={}", REPORT.0, REPORT.1);
        let (imb, sizes_file) = (binary.path.to_string_lossy(), sizes_file.to_string_lossy());
        let options = ["-iter", repetitions, "-aggregate_mode", "non_aggregate"];
        let arguments =
            [&[&report, &*imb, "-msglen", &sizes_file], &options[..], &pending].concat();
        let outcome = launcher.run(Path::new("env"), &arguments, patience * 10)?;
        if launcher.is_ours() {
            let log = launcher.log();
            ensure!(
                outcome.succeeded() && served_by_us(&outcome),
                "rsrdma did not serve IMB to its end; see {}",
                log.display()
            );
        }

        let samples = parse(&outcome.stdout).samples;
        let ending = if outcome.status.is_some() { Status::Crashed } else { Status::Hung };
        'job: while !pending.is_empty() {
            let benchmark = pending.remove(0);
            for &bytes in &sizes {
                let sample =
                    samples.iter().find(|one| one.benchmark == benchmark && one.bytes == bytes);
                let time = sample.and_then(|sample| sample.time);
                results.add(Row::new(peer, setting, &case(benchmark), bytes, time.ok_or(ending)));
                if time.is_none() {
                    break 'job;
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_found_by_their_headings_and_complaints_are_defects() {
        let Output { samples, defects } = parse(
            "# Benchmarking Accumulate
             # #processes = 2
             #bytes #repetitions t_min[usec] t_max[usec] t_avg[usec] defects
             4 10 1.50 2.50 2.00 0.25
             8 out-of-mem.; needed X= 1.0 GB
             # Benchmarking Unidir_Get
             #bytes #repetitions t[usec] defects
             1: Error MPI_Get,size = 4,sample #0
             4 10 7.00 0.00",
        );
        let figures: Vec<_> =
            samples.iter().map(|one| (&*one.benchmark, one.bytes, one.time)).collect();
        assert_eq!(
            figures,
            [("Accumulate", 4, Some(1.5)), ("Accumulate", 8, None), ("Unidir_Get", 4, Some(7.0))]
        );
        assert_eq!(defects, ["Accumulate", "Unidir_Get"]);
    }
}
