//! The settings that make Open MPI load the component that this crate carries.

use std::ffi::OsString;

pub use rsrdma_launch::Error;
use rsrdma_launch::Route;

/// Unpacks the component, and returns the environment variables that make Open MPI use it.
///
/// They must be set before `MPI_Init`. They keep the user's own component path. They leave Open MPI no
/// other one-sided component to fall back to, unless `OMPI_MCA_osc` names some beside `rsrdma`.
///
/// ```no_run
/// let mut program = std::process::Command::new("./app");
/// program.envs(rsrdma::component::environment()?);
/// # Ok::<(), rsrdma::component::Error>(())
/// ```
pub fn environment() -> Result<Vec<(&'static str, OsString)>, Error> {
    Route::Component.environment()
}
