//! What the launcher says of the job. MPI cannot be asked: it may not be running, or may have no world.

#![forbid(unsafe_code)]

use std::{env, fs, iter, os::unix::process::parent_id};

/// How the variable starts in which `mpirun --mca osc_rsrdma_NAME` passes a setting on.
pub const MCA_PREFIX: &str = "OMPI_MCA_osc_rsrdma_";

fn first_of(variables: &[&str]) -> Option<String> {
    variables.iter().find_map(|variable| env::var(variable).ok())
}

fn number(variables: &[&str]) -> Option<u32> {
    first_of(variables)?.parse().ok()
}

/// This process's rank in the job.
pub fn rank() -> Option<u32> {
    number(&["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"])
}

/// The job's number of ranks.
pub fn ranks() -> Option<u32> {
    number(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
}

/// How many of them are on this host.
pub fn ranks_on_host() -> Option<u32> {
    number(&["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"])
}

/// A name that all ranks of the job have, and no other job of its time.
pub fn job() -> Option<String> {
    first_of(&["PMIX_NAMESPACE", "PALS_APID"])
        .or_else(hydra_job)
        .or_else(|| first_of(&["SLURM_JOB_ID"]))
}

/// Hydra names no job, but tells its daemons where `mpiexec` listens.
fn hydra_job() -> Option<String> {
    ancestors().find_map(|process| {
        let command = fs::read_to_string(format!("/proc/{process}/cmdline")).ok()?;
        let after = |option| command.split('\0').skip_while(|&word| word != option).nth(1);
        let address = after("--control-port").map(String::from);
        address.or_else(|| {
            Some(format!("{}:{}", after("--upstream-host")?, after("--upstream-port")?))
        })
    })
}

/// The ids of this process's parent, of its parent, and so on.
pub fn ancestors() -> impl Iterator<Item = u32> {
    iter::successors(Some(parent_id()), |process| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    })
}
