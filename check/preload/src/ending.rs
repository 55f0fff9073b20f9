//! Leaves the findings behind when the job ends, also without `MPI_Finalize`.

use std::{env, ffi::c_int, fs};

use rsrdma_check::Summary;

use crate::{
    mpi::{self, pmpi},
    rank, say,
};

/// The status of a job with findings. ThreadSanitizer has the same.
pub const FAILURE: c_int = 66;

/// Returns whether it could.
pub fn write_json(summary: &Summary) -> bool {
    let Some(path) = env::var_os("RSRDMA_CHECK_JSON") else { return true };
    let written = fs::write(&path, summary.to_json());
    written
        .inspect_err(|cause| {
            say(format_args!("rsrdma: cannot write {}: {cause}\n", path.display()))
        })
        .is_ok()
}

/// Leaves what this rank knows, since the job is about to end without `MPI_Finalize`.
pub fn save() {
    rank::with(|rank| {
        let mut summary = rank.summary.clone();
        summary
            .gaps
            .insert(format!("all that rank {} had not found when it ended the job", rank.own));
        summary.has_errors().then(|| write_json(&summary))
    });
}

pub fn abort() -> ! {
    save();
    // SAFETY: MPI is running.
    unsafe { pmpi!(Abort(mpi::library().handles.comm_world, FAILURE)) };
    std::process::exit(FAILURE)
}
