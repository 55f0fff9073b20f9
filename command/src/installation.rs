//! Where an installed MPI has its library and its commands.

use std::{
    env,
    error::Error,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LAZY};
use nix::unistd::{AccessFlags, access};
use rsrdma_abi::{Library, Symbols};

use crate::launcher::Launcher;

/// Releases number the library 40, and builds from Git 0.
const OPEN_MPI: [&str; 2] = ["libmpi.so.40", "libmpi.so.0"];

/// Debian's, the usual one, MVAPICH's, and Cray's for each compiler.
const MPICH: [&str; 9] = [
    "libmpich.so.12",
    "libmpi.so.12",
    "libmpi.so.0",
    "libmpi_cray.so.12",
    "libmpi_gnu.so.12",
    "libmpi_intel.so.12",
    "libmpi_nvidia.so.12",
    "libmpi_aocc.so.12",
    "libmpi_amd.so.12",
];

fn library_names(launcher: Option<Launcher>) -> Vec<&'static str> {
    match launcher {
        Some(Launcher::OpenMpi) => OPEN_MPI.into(),
        Some(Launcher::Hydra) => MPICH.into(),
        None => [&OPEN_MPI[..], &MPICH[..]].concat(),
    }
}

/// The library of the launcher that started this process, or else of the one on `PATH`.
pub fn default_library() -> Option<PathBuf> {
    let launcher = Launcher::of_this_process();
    let of_launcher = launcher.and_then(|launcher| {
        // From 5.0 on, Open MPI says where its library is.
        let told = env::var_os("OMPI_LIBDIR_LOC").filter(|_| launcher == Launcher::OpenMpi);
        told.and_then(|folder| library_in(folder.as_ref(), Some(launcher)))
            .or_else(|| library_beside(&launcher.daemon()?, Some(launcher)))
    });
    let on_path = |name: &str| {
        let command = find_program(name.as_ref())?.canonicalize().ok()?;
        // Debian has both kinds in one prefix.
        let is_hydra = command.ends_with("mpiexec.hydra");
        library_beside(&command, launcher.or(is_hydra.then_some(Launcher::Hydra)))
    };
    of_launcher
        .or_else(|| ["mpiexec", "mpirun"].into_iter().find_map(on_path))
        .or_else(|| library_in(&Path::new(&env::var_os("CRAY_MPICH_DIR")?).join("lib"), launcher))
        // The dynamic loader may still know one, by `LD_LIBRARY_PATH` or its cache.
        .or_else(|| {
            let mut names = library_names(launcher).into_iter().map(Path::new);
            names.find_map(|name| Some(load(name).ok()?.file))
        })
}

/// The MPI library of the prefix that has `command`, if it is of that launcher's kind.
pub fn library_beside(command: &Path, launcher: Option<Launcher>) -> Option<PathBuf> {
    let prefix = command.ancestors().nth(2)?;
    ["lib", "lib64", "lib/release", &format!("lib/{}-linux-gnu", env::consts::ARCH)]
        .into_iter()
        .find_map(|folder| library_in(&prefix.join(folder), launcher))
}

fn library_in(folder: &Path, launcher: Option<Launcher>) -> Option<PathBuf> {
    library_names(launcher).into_iter().map(|name| folder.join(name)).find(|file| file.exists())
}

/// The file that a shell would run for `name`.
pub fn find_program(name: &OsStr) -> Option<PathBuf> {
    let can_run = |file: &PathBuf| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into()).filter(can_run);
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(can_run)
}

/// Loads an MPI library into the global scope, for good.
pub fn load(file: &Path) -> Result<Library, Box<dyn Error>> {
    // SAFETY: an MPI library's initialisers run as they would in a program that is linked to it.
    let loaded = unsafe { unix::Library::open(Some(file), RTLD_LAZY | RTLD_GLOBAL) };
    loaded.map_err(|cause| format!("cannot load the MPI library: {cause}"))?.into_raw();
    let name = std::ffi::CString::new(file.as_os_str().as_encoded_bytes())?;
    Ok(Library::new(Symbols::of_loaded(&name).expect("it was just loaded"))?)
}
