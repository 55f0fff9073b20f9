//! The paths within a host that has only one rank, tried in a job of two ranks that this one starts there.

#![forbid(unsafe_code)]

use std::{
    env,
    error::Error,
    process::{Command, Stdio},
};

use serde::Deserialize;

use super::paths::Trial;
use crate::mpi::mpi;

/// The starts of the names of the variables that the job inherits. With the others, `mpirun` would take
/// itself for a part of this job, or of its allocation.
const INHERITED: [&str; 11] = [
    "PATH",
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "LD_LIBRARY_PATH",
    "OPAL_PREFIX",
    "OMPI_MCA_osc_",
    "RSRDMA_",
    "FI_",
    "UCX_",
    "I_MPI_ROOT",
];

/// The ranks may have only this one's core, and need no network.
const OPEN_MPI_OPTIONS: &str = "-n 2 --host localhost:2 --oversubscribe --bind-to none \
                                --allow-run-as-root --mca mpi_yield_when_idle 1 --mca pml ob1";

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
    // Debian has both kinds in one prefix, each under a name of its own.
    let (names, options) = match mpi().library.is_open_mpi() {
        true => (["bin/mpirun.openmpi", "bin/mpirun"], OPEN_MPI_OPTIONS),
        false => (["bin/mpiexec.hydra", "bin/mpiexec"], "-n 2"),
    };
    let library = mpi().library.file.canonicalize()?;
    let mut places = library.ancestors().flat_map(|folder| names.map(|name| folder.join(name)));
    let mpirun =
        places.find(|file| file.exists()).ok_or("found no mpiexec beside the MPI library")?;
    let inherited = env::vars_os().filter(|(name, _)| {
        INHERITED.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    });
    let mut job = Command::new(&mpirun);
    job.args(options.split_whitespace()).arg(env::current_exe()?).args(["info", "--json"]);
    job.env_clear().envs(inherited).envs([(IS_SECOND, "1"), ("MPIEXEC_TIMEOUT", "60")]);
    let output = job.stderr(Stdio::inherit()).output()?;
    // After a failed trial, the launcher's complaint may follow the report.
    match serde_json::Deserializer::from_slice(&output.stdout).into_iter().next() {
        Some(Ok(Report { paths })) => Ok(paths),
        _ => Err(format!("{} ended with {}", mpirun.display(), output.status).into()),
    }
}
