//! MPICH's `test/mpi/{rma,errors/rma,threads/rma}`, as its own test lists run them.

use std::fs;

use crate::{Case, ensure, is_on_mpich, prepared};

const LISTS: [(&str, &str); 4] = [
    ("rma", "testlist"),
    ("errors/rma", "testlist"),
    ("threads/rma", "testlist"),
    ("rma", "testlist.dtp"),
];

/// Programs that cannot pass on Open MPI with any component, and why.
const SKIPS: [(&str, &str); 2] = [
    ("rmanull", "Open MPI's MPI_Win_lock refuses MPI_PROC_NULL before it asks a component"),
    (
        "badrma",
        "Open MPI's MPI_Accumulate refuses empty operands of unlike types before it asks a component",
    ),
];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (directory, list) in LISTS {
        let lines =
            fs::read_to_string(prepared(&format!("mpich/test/mpi/{directory}/{list}"))).unwrap();
        let group = if list == "testlist" { directory } else { "datatypes" };
        let entries =
            lines.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
        cases.extend(entries.map(|line| case(directory, group, line)));
    }
    cases
}

/// Why an entry is not run. The generated list has some that return before they make a window.
fn skip(program: &str, entry: &str) -> Option<&'static str> {
    let has_struct = entry.contains("arg=-type=MPI_INT:");
    if has_struct && (program.starts_with("acc") || program.starts_with("lock")) {
        Some("it accumulates, and so returns at once when given a struct type")
    } else if has_struct && entry.contains("arg=-count=16000000") {
        Some("it returns at once when the data exceeds the suite's own limit of 1 GiB")
    } else if program == "accfence2_am" {
        Some("its own guard against overflow ends it before it makes a window")
    } else {
        SKIPS
            .iter()
            .find(|(skipped, _)| *skipped == program && !is_on_mpich())
            .map(|(_, cause)| *cause)
    }
}

/// An entry is `PROGRAM RANKS [arg=ARGUMENT | OTHER=SETTING]...`.
fn case(directory: &str, group: &str, entry: &str) -> Case {
    let mut words = entry.split_whitespace();
    let program = words.next().unwrap();
    let ranks = words.next().unwrap().parse().unwrap();
    let arguments: Vec<_> = words.filter_map(|word| word.strip_prefix("arg=")).collect();

    let name = format!("mpich::{group}::{program}::{ranks}{}", arguments.concat());
    let job =
        crate::job(prepared(&format!("mpich/test/mpi/{directory}")).join(program)).args(arguments);
    let (job, hosts) = match program {
        // This does nothing unless ranks 0 and 2 share one host, and ranks 1 and 3 another.
        "win_shared_put_flush_get" => (job.round_robin(), 2..=2),
        // And this unless its two ranks share a host.
        "fence_shm" => (job, 1..=1),
        _ => (job, 1..=ranks),
    };
    Case {
        makes_windows: program != "allocmem",
        hosts,
        verify: |outcome| {
            ensure(outcome.stdout.contains("No Errors"), "errors were found", outcome)
        },
        skip: skip(program, entry),
        ..Case::new(name, job, ranks)
    }
}
