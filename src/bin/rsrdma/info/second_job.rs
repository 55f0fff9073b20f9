//! The paths within a host that has only one rank, tried in a job of two ranks that this one starts there.

#![forbid(unsafe_code)]

use std::{
    env,
    error::Error,
    process::{Command, Stdio},
};

use serde::Deserialize;

use super::paths::Trial;
use crate::launcher;

/// The starts of the names of the variables that the job inherits. With the others, `mpirun` would take
/// itself for a part of this job, or of its allocation.
const INHERITED: [&str; 9] = [
    "PATH",
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "LD_LIBRARY_PATH",
    "OPAL_PREFIX",
    "OMPI_MCA_osc_",
    "RSRDMA_",
    "FI_",
];

/// The ranks may have only this one's core, and need no network.
const OPTIONS: &str = "-n 2 --host localhost:2 --oversubscribe --bind-to none --allow-run-as-root \
                       --timeout 60 --mca mpi_yield_when_idle 1 --mca pml ob1";

/// Set in the job, so that it never starts a third.
const IS_SECOND: &str = "RSRDMA_INFO_IS_SECOND_JOB";

#[derive(Deserialize)]

struct Report {
    paths: Vec<Trial>,
}

pub fn try_paths() -> Result<Vec<Trial>, Box<dyn Error>> {
    if env::var_os(IS_SECOND).is_some() {
        return Err("the ranks of the second job did not find each other".into());
    }
    let library = launcher::loaded_library().canonicalize()?;
    let mut places = library.ancestors().map(|folder| folder.join("bin/mpirun"));
    let mpirun =
        places.find(|file| file.exists()).ok_or("found no mpirun beside the MPI library")?;
    let inherited = env::vars_os().filter(|(name, _)| {
        INHERITED.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    });
    let mut job = Command::new(&mpirun);
    job.args(OPTIONS.split_whitespace()).arg(env::current_exe()?).args(["info", "--json"]);
    job.env_clear().envs(inherited).env(IS_SECOND, "1");
    let output = job.stderr(Stdio::inherit()).output()?;
    // After a failed trial, the launcher's complaint may follow the report.
    match serde_json::Deserializer::from_slice(&output.stdout).into_iter().next() {
        Some(Ok(Report { paths })) => Ok(paths),
        _ => Err(format!("{} ended with {}", mpirun.display(), output.status).into()),
    }
}
