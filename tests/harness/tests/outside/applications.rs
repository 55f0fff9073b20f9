//! NWChem on Global Arrays, and Fortran coarrays on OpenCoarrays, from Debian's packages.

use std::process::Command;

use libtest_mimic::Failed;
use rsrdma_harness::{InTime, Job, Outcome, build_directory, rsrdma_binary, source_root};

use crate::{Case, MPI, ensure, prepared};

const ENERGIES: [&str; 4] =
    ["Total SCF energy", "Total MP2 energy", "Total CCSD(T) energy", "Total DFT energy"];
const TOLERANCE_IN_HARTREE: f64 = 1e-7;

pub fn cases() -> Vec<Case> {
    let coarrays = Case {
        verify: |outcome| {
            ensure(outcome.stdout.contains("coarrays are right"), "unfinished", outcome)
        },
        ..Case::new("opencoarrays".into(), crate::job(prepared("coarrays")), 4)
    };
    vec![coarrays, Case { verify: verify_energies, ..Case::new("nwchem".into(), nwchem(), 4) }]
}

/// The profile of NWChem on two hosts must have the calls that a timer at the PMPI layer sees. It prints both times.
pub fn profile_agrees_with_a_timer() -> Result<(), Failed> {
    let directory = tempfile::tempdir_in(build_directory())?;
    let outcome = nwchem()
        .on(2, 1)
        .profile(directory.path())
        .env("LD_PRELOAD", prepared("timer.so"))
        .succeeds();
    let sum = |column| -> f64 {
        let of_rank =
            |line: &str| line.strip_prefix("timed ")?.split(' ').nth(column)?.parse::<f64>().ok();
        outcome.stderr.lines().filter_map(of_rank).sum()
    };
    let (calls, timed) = (sum(0), sum(1));
    let report = Command::new(rsrdma_binary())
        .args(["report", "--json"])
        .arg(directory.path())
        .output_in_time();
    let report: serde_json::Value = serde_json::from_slice(&report.stdout)?;
    let profiled = report["total"]["nanos"].as_f64().ok_or("the report has no total")? / 1e9;
    println!("NWChem's one-sided calls: {profiled:.3} s by the profile, {timed:.3} s by the timer");
    ensure(
        calls > 0.0 && report["total"]["calls"].as_f64() == Some(calls),
        "their counts differ",
        &outcome,
    )
}

/// NWChem writes into its working directory, so it gets its host's own.
fn nwchem() -> Job {
    crate::job("sh")
        .args(["-c", r#"cd "$TMPDIR" && exec "nwchem.$0" "$1""#, &MPI])
        .args([source_root().join("tests/outside/water.nw")])
}

/// The reference is one rank on the MPI's own code.
fn verify_energies(outcome: &Outcome) -> Result<(), Failed> {
    let reference = nwchem().on(1, 1).without_exec().mca("osc", "^rsrdma,ucx").succeeds();
    for label in ENERGIES {
        let (found, expected) = (energy(outcome, label)?, energy(&reference, label)?);
        let complaint = format!("{label} is {found}, not {expected}");
        ensure((found - expected).abs() < TOLERANCE_IN_HARTREE, &complaint, outcome)?;
    }
    Ok(())
}

fn energy(outcome: &Outcome, label: &str) -> Result<f64, Failed> {
    let line = outcome.stdout.lines().find(|line| line.contains(label));
    let value = line.and_then(|line| line.split_whitespace().last()?.parse().ok());
    value.ok_or_else(|| format!("there is no {label}: {outcome}").into())
}
