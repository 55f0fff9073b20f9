//! What ARMCI-MPI's `make check` runs, with its default methods and with the ones that hand datatypes to MPI.

use std::fs;

use crate::{Case, prepared};

const WINDOWLESS: [&str; 2] = ["test_groups", "test_group_split"];

pub fn cases() -> Vec<Case> {
    let list = fs::read_to_string(prepared("armci-mpi/tests.list")).unwrap();
    let mut cases = Vec::new();
    // The conflict tree's tests are not MPI programs.
    for program in list.split_whitespace().filter(|program| !program.contains("ctree")) {
        let name = program.rsplit('/').next().unwrap();
        let ranks = if name == "ping-pong" { 2 } else { 4 };
        let job = crate::job(prepared(&format!("armci-mpi/{program}")));
        let direct =
            job.clone().env("ARMCI_STRIDED_METHOD", "DIRECT").env("ARMCI_IOV_METHOD", "DIRECT");
        let uses_armci = !program.starts_with("tests/mpi/");
        for (methods, job) in
            [("default", job)].into_iter().chain(uses_armci.then_some(("direct", direct)))
        {
            let case = Case::new(format!("armci::{methods}::{name}"), job, ranks);
            cases.push(Case { makes_windows: !WINDOWLESS.contains(&name), ..case });
        }
    }
    cases
}
