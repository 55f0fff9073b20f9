//! Puts a carried library into a file that the dynamic loader can open.

use std::{
    env,
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
};

use nix::{
    sys::statvfs::{FsFlags, statvfs},
    unistd::{geteuid, mkstemp},
};

use crate::{
    carried::{COMPONENT, Carried, MPOOL_FILE},
    environment::setting,
    error::Error,
};

/// Puts a library into the user's cache unless it is there, and returns its file.
///
/// Any number of processes, on any number of hosts, may do so at once.
pub fn unpack(library: &Carried) -> Result<PathBuf, Error> {
    let mut faults = Vec::new();
    for cache in caches() {
        match unpack_into(&cache, library) {
            Ok(folder) => return Ok(folder.join(library.name)),
            Err(error) => faults.push(format!("{}: {error}", cache.display())),
        }
    }
    Err(Error::NoCache(faults.join("; ")))
}

/// The folders to try. Compute nodes often have no home directory, or one that is read-only.
fn caches() -> Vec<PathBuf> {
    let named = |variable| setting(variable).map(PathBuf::from);
    if let Some(chosen) = named("RSRDMA_CACHE_DIR") {
        return vec![chosen];
    }
    let home = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")));
    let temporary = env::temp_dir().join(format!("rsrdma-{}", geteuid()));
    home.map(|cache| cache.join("rsrdma")).into_iter().chain([temporary]).collect()
}

fn unpack_into(cache: &Path, library: &Carried) -> io::Result<PathBuf> {
    let cache = std::path::absolute(cache)?;
    if cache.as_os_str().as_encoded_bytes().contains(&b':') {
        return Err(io::Error::other("a search path cannot have a folder with a colon in it"));
    }
    make_private(&cache)?;
    if statvfs(&cache)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("its file system is mounted noexec"));
    }
    let build = concat!(env!("CARGO_PKG_VERSION"), "-", env!("RSRDMA_DIGEST"));
    let folder = cache.join(build);
    make_private(&folder)?;
    publish(&cache, &folder, library)?;
    if library.name != COMPONENT.name {
        return Ok(folder);
    }
    match symlink(COMPONENT.name, folder.join(MPOOL_FILE)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(folder),
    }
}

fn publish(cache: &Path, folder: &Path, &Carried { name, bytes }: &Carried) -> io::Result<()> {
    let library = folder.join(name);
    let is_whole = || fs::read(&library).is_ok_and(|found| found == bytes);
    if is_whole() {
        return Ok(());
    }
    // Another rank's `MPI_Init` may be listing the folder, and fails if a name goes meanwhile.
    let (file, draft) = mkstemp(&cache.join(".draft-XXXXXX"))?;
    let published = fs::File::from(file).write_all(bytes).and_then(|()| {
        // The first writer wins: on NFS, replacing a file kills the processes that have it mapped.
        if fs::hard_link(&draft, &library).is_ok() || is_whole() {
            return Ok(());
        }
        fs::rename(&draft, &library)
    });
    let _ = fs::remove_file(&draft);
    published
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
