//! Which launcher started this process.

#![forbid(unsafe_code)]

use std::{env, fs, path::Path, path::PathBuf};

/// A family of `mpiexec` commands. Slurm's and Cray's start any MPI, and so are none of these.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    OpenMpi,
    /// That of MPICH, Intel MPI and MVAPICH.
    Hydra,
}

impl Launcher {
    pub fn of_this_process() -> Option<Self> {
        [("OMPI_COMM_WORLD_SIZE", Self::OpenMpi), ("MPI_LOCALNRANKS", Self::Hydra)]
            .into_iter()
            .find_map(|(variable, launcher)| env::var_os(variable).map(|_| launcher))
    }

    /// Fails under the launcher of another kind of MPI, where each rank would take itself for a job of its own.
    pub fn check(is_open_mpi: bool, library: &Path) -> Result<(), String> {
        let (launcher, kind) = match (Self::of_this_process(), is_open_mpi) {
            (Some(Self::OpenMpi), false) => ("Open MPI", "is not Open MPI"),
            (Some(Self::Hydra), true) => ("MPICH or its kin", "is Open MPI"),
            _ => return Ok(()),
        };
        Err(format!(
            "this job was started by the launcher of {launcher}, but the program uses {}, which \
             {kind}; start it with that library's mpiexec",
            library.display()
        ))
    }

    /// The file of the launcher's process on this host.
    pub fn daemon(self) -> Option<PathBuf> {
        let names: &[_] = match self {
            Self::OpenMpi => &["orterun", "orted", "prterun", "prte", "prted"],
            Self::Hydra => &["hydra_pmi_proxy"],
        };
        rsrdma_abi::launcher::ancestors()
            .filter_map(|process| fs::read_link(format!("/proc/{process}/exe")).ok())
            .find(|program| names.iter().any(|name| program.ends_with(name)))
    }
}
