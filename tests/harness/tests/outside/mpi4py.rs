//! mpi4py's window tests.

use libtest_mimic::Failed;
use rsrdma_harness::Outcome;

use crate::{Case, ensure, prepared};

pub fn cases() -> Vec<Case> {
    let case = |module| {
        let job = crate::job(prepared("mpi4py/bin/python")).directory(prepared("mpi4py/test"));
        // `prepare` has put MPICH there. Otherwise the wheel takes the default MPI.
        let job = job.env("LD_LIBRARY_PATH", prepared("mpi4py/lib"));
        Case {
            verify,
            ..Case::new(format!("mpi4py::{module}"), job.args(["main.py", "-v", module]), 2)
        }
    };
    ["test_rma", "test_rma_nb", "test_win"].map(case).into()
}

/// When a trial window fails, mpi4py skips everything and still prints OK.
fn verify(outcome: &Outcome) -> Result<(), Failed> {
    ensure(
        outcome.stderr.contains("Ran ") && !outcome.stderr.contains("Ran 0 "),
        "no test ran",
        outcome,
    )?;
    ensure(!outcome.stderr.contains("skipped"), "tests were skipped", outcome)
}
