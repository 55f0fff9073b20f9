//! Which launcher started this process, and which MPI library goes with it.
//!
//! The command is linked to the MPI that it was built with. Under the launcher of another, each rank
//! would take itself for a job of its own. Open MPI's series share one ABI, so there we change library.

use std::{
    env,
    error::Error,
    ffi::{CStr, OsStr},
    fs, io,
    mem::MaybeUninit,
    os::unix::{
        ffi::OsStrExt,
        process::{CommandExt, parent_id},
    },
    path::{Path, PathBuf},
    process::Command,
};

const OPEN_MPI: &str = "libmpi.so.40";

/// A family of `mpirun` commands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    OpenMpi,
    /// That of MPICH, Intel MPI and their kin.
    Hydra,
}

impl Launcher {
    pub fn of_this_process() -> Option<Self> {
        [("OMPI_COMM_WORLD_SIZE", Self::OpenMpi), ("MPI_LOCALNRANKS", Self::Hydra)]
            .into_iter()
            .find_map(|(variable, launcher)| env::var_os(variable).map(|_| launcher))
    }
}

/// The file of the MPI library in this process.
pub fn loaded_library() -> PathBuf {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `dladdr` fills `found` when it succeeds, with a name that lives as long as the library.
    unsafe {
        if libc::dladdr(mpi_sys::PMPI_Finalize as *const _, found.as_mut_ptr()) == 0 {
            return PathBuf::new();
        }
        OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes()).into()
    }
}

pub fn has_open_mpi() -> bool {
    mpi::environment::library_version().is_ok_and(|name| name.starts_with("Open MPI"))
}

/// Returns if this process has the launcher's MPI. Otherwise it starts anew with that one, or fails.
///
/// Without a launcher, the `mpirun` on `PATH` counts.
pub fn adopt_its_library() -> Result<(), Box<dyn Error>> {
    let (launcher, loaded) = (Launcher::of_this_process(), loaded_library());
    if launcher.is_some_and(|launcher| (launcher == Launcher::OpenMpi) != has_open_mpi()) {
        let loaded = loaded.display();
        return Err(format!(
            "this command was built with {loaded}, but started by the launcher of another kind of \
             MPI; use that library's mpirun, or build the command with the other's mpicc on PATH"
        )
        .into());
    }
    let wanted = match launcher {
        _ if !loaded.ends_with(OPEN_MPI) => None,
        Some(_) => launchers_folder(),
        None => env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .find_map(|folder| folder.join("mpirun").canonicalize().ok())
            .and_then(|mpirun| folder_beside(&mpirun)),
    };
    let is_loaded =
        |folder: &Path| folder.join(OPEN_MPI).canonicalize().ok() == loaded.canonicalize().ok();
    let Some(wanted) = wanted.filter(|folder| !is_loaded(folder)) else { return Ok(()) };

    let search = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let search: Vec<_> = search.iter().flat_map(env::split_paths).collect();
    if search.first() == Some(&wanted) {
        let (wanted, loaded) = (wanted.display(), loaded.display());
        return Err(format!(
            "the launcher's MPI is in {wanted}, but this command is bound to {loaded}"
        )
        .into());
    }
    let search = env::join_paths([wanted].into_iter().chain(search))?;
    Err(restart_with([("LD_LIBRARY_PATH", search)]).into())
}

/// Starts this command anew with more environment variables, and returns only if that fails.
///
/// Setting them here would race with any thread that one of MPI's libraries started as it loaded.
pub fn restart_with(
    variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
) -> io::Error {
    match env::current_exe() {
        Ok(command) => Command::new(command).args(env::args_os().skip(1)).envs(variables).exec(),
        Err(error) => error,
    }
}

/// From 5.0 on `mpirun` says where its library is. 4.1's daemon is one of our ancestors.
fn launchers_folder() -> Option<PathBuf> {
    if let Some(folder) = env::var_os("OMPI_LIBDIR_LOC").map(PathBuf::from) {
        return folder.join(OPEN_MPI).exists().then_some(folder);
    }
    let parent_of = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(parent_id()), parent_of)
        .filter_map(|pid| fs::read_link(format!("/proc/{pid}/exe")).ok())
        .find(|program| program.ends_with("orterun") || program.ends_with("orted"))
        .and_then(|daemon| folder_beside(&daemon))
}

/// Where Open MPI's library is, given one of its commands.
fn folder_beside(command: &Path) -> Option<PathBuf> {
    let prefix = command.ancestors().nth(2)?;
    ["lib", "lib64", &format!("lib/{}-linux-gnu", env::consts::ARCH)]
        .map(|folder| prefix.join(folder))
        .into_iter()
        .find(|folder| folder.join(OPEN_MPI).exists())
}
