//! The Open MPI component that this crate carries, and the settings that make Open MPI load it.

use std::{
    env,
    ffi::OsString,
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
};

use nix::{
    sys::statvfs::{FsFlags, statvfs},
    unistd::{geteuid, mkstemp},
};

/// The component's shared library.
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mca_osc_rsrdma.so"));

/// The name under which Open MPI looks for the osc component.
pub const OSC_FILE: &str = "mca_osc_rsrdma.so";

/// The name under which Open MPI looks for the mpool component. It must be a link to [`OSC_FILE`]: a
/// copy would be loaded apart, with a heap of its own.
pub const MPOOL_FILE: &str = "mca_mpool_rsrdma.so";

/// Why Open MPI cannot be given the component.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No folder can hold the component. Each one that was tried is listed with its fault.
    #[error(
        "found no folder for the component ({0}); set RSRDMA_CACHE_DIR to a folder of your own"
    )]
    NoCache(String),
}

/// Unpacks the component, and returns the environment variables that make Open MPI use it.
///
/// They must be set before `MPI_Init`, and they build on the user's own settings.
pub fn environment() -> Result<Vec<(&'static str, OsString)>, Error> {
    let mut path = unpack()?.into_os_string();
    path.push(":");
    path.push(env::var_os(SEARCH_PATH).unwrap_or_else(|| "SYSTEM_DEFAULT".into()));
    Ok(vec![(SEARCH_PATH, path), ("OMPI_MCA_osc", "rsrdma".into())])
}

const SEARCH_PATH: &str = "OMPI_MCA_mca_base_component_path";

/// Puts the component into the user's cache unless it is there, and returns its folder.
///
/// Any number of processes, on any number of hosts, may do so at once.
pub fn unpack() -> Result<PathBuf, Error> {
    let mut faults = Vec::new();
    for cache in caches() {
        match unpack_into(&cache) {
            Ok(folder) => return Ok(folder),
            Err(error) => faults.push(format!("{}: {error}", cache.display())),
        }
    }
    Err(Error::NoCache(faults.join("; ")))
}

/// The folders to try. Compute nodes often have no home directory, or one that is read-only.
fn caches() -> Vec<PathBuf> {
    let named = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(chosen) = named("RSRDMA_CACHE_DIR") {
        return vec![chosen];
    }
    let home = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")));
    let temporary = env::temp_dir().join(format!("rsrdma-{}", geteuid()));
    home.map(|cache| cache.join("rsrdma")).into_iter().chain([temporary]).collect()
}

fn unpack_into(cache: &Path) -> io::Result<PathBuf> {
    let cache = std::path::absolute(cache)?;
    if cache.as_os_str().as_encoded_bytes().contains(&b':') {
        return Err(io::Error::other("Open MPI cannot search a path with a colon in it"));
    }
    make_private(&cache)?;
    if statvfs(&cache)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("its file system is mounted noexec"));
    }
    let build = concat!(env!("CARGO_PKG_VERSION"), "-", env!("RSRDMA_COMPONENT_DIGEST"));
    let folder = cache.join(build);
    make_private(&folder)?;
    let library = folder.join(OSC_FILE);
    let is_whole = || fs::read(&library).is_ok_and(|found| found == LIBRARY);
    if !is_whole() {
        let (file, draft) = mkstemp(&folder.join(".draft-XXXXXX"))?;
        let published = fs::File::from(file).write_all(LIBRARY).and_then(|()| {
            // The first writer wins: on NFS, replacing a file kills the processes that have it mapped.
            if fs::hard_link(&draft, &library).is_ok() || is_whole() {
                return Ok(());
            }
            fs::rename(&draft, &library)
        });
        let _ = fs::remove_file(&draft);
        published?;
    }
    match symlink(OSC_FILE, folder.join(MPOOL_FILE)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(folder),
    }
}

/// Makes a folder, and checks that nobody else can have put code into it.
fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let (entry, found) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?);
    let me = geteuid().as_raw();
    if entry.uid() != me || found.uid() != me {
        return Err(io::Error::other("it belongs to another user"));
    }
    if found.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users may write to it"));
    }
    Ok(())
}
