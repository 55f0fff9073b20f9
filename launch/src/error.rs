//! What can keep the engine from a process.

use std::path::PathBuf;

/// Why a process cannot be given the engine.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No folder can hold the engine's library. Each one that was tried is listed with its fault.
    #[error(
        "found no folder for rsrdma's library ({0}); set RSRDMA_CACHE_DIR to a folder of your own"
    )]
    NoCache(String),
    /// The user's setting of the parameter `osc`, given here, asks for other components.
    #[error(
        "the MCA parameter osc is {0:?}, which rules rsrdma out; drop `--mca osc` and unset OMPI_MCA_osc"
    )]
    Excluded(String),
    /// `LD_PRELOAD` cannot name this file.
    #[error(
        "{0} cannot be preloaded, since its name has a blank in it; set RSRDMA_CACHE_DIR to another folder"
    )]
    Blank(PathBuf),
}
