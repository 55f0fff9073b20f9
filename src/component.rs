//! The Open MPI component that this crate carries, and the settings that make Open MPI load it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

use nix::{
    sys::statvfs::{FsFlags, statvfs},
    unistd::{geteuid, mkstemp},
};

/// The component's shared library.
#[doc(hidden)]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mca_osc_rsrdma.so"));

/// The name under which Open MPI looks for the osc component.
#[doc(hidden)]
pub const OSC_FILE: &str = "mca_osc_rsrdma.so";

/// The name under which Open MPI looks for the mpool component. It must be a link to [`OSC_FILE`]: a
/// copy would be loaded apart, with a heap of its own.
#[doc(hidden)]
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
    /// The user's setting of the parameter `osc`, given here, asks for other components.
    #[error(
        "the MCA parameter osc is {0:?}, which rules rsrdma out; drop `--mca osc` and unset OMPI_MCA_osc"
    )]
    Excluded(String),
}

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
    let selection = selection()?;
    let mut path = unpack()?.into_os_string();
    path.push(":");
    path.push(users_search_path().unwrap_or_else(|| "SYSTEM_DEFAULT:USER_DEFAULT".into()));
    let names =
        SEARCH_PATH.into_iter().filter(|&name| name == SEARCH_PATH[0] || setting(name).is_some());
    let rxm = setting(RXM_RECEIVES).is_none().then(|| (RXM_RECEIVES, "128".into()));
    let ours = names.map(|name| (name, path.clone())).chain([(SELECTION, selection.into())]);
    Ok(ours.chain(rxm).collect())
}

/// The value to give the parameter `osc`.
pub(crate) fn selection() -> Result<String, Error> {
    let users = env::var(SELECTION).unwrap_or_default();
    selection_from(&users).ok_or(Error::Excluded(users))
}

/// Over TCP, libfabric's `ofi_rxm` would fill 64 MiB with receive buffers. Over verbs, 128 is its default.
const RXM_RECEIVES: &str = "FI_OFI_RXM_MSG_RX_SIZE";

const SELECTION: &str = "OMPI_MCA_osc";

/// The names of one parameter. Whichever of them the user has set might win over the first, which is
/// the only one that Open MPI does not pass on to PMIx, to be warned about.
const SEARCH_PATH: [&str; 3] = [
    "OMPI_MCA_opal_mca_base_component_path",
    "OMPI_MCA_mca_base_component_path",
    "OMPI_MCA_mca_component_path",
];

fn setting(variable: &str) -> Option<OsString> {
    env::var_os(variable).filter(|value| !value.is_empty())
}

/// Turns a list of components to use, or after a `^` not to use, into one that names ours, if it allows that.
///
/// The result has no blanks, which Open MPI would take for part of a name.
fn selection_from(users: &str) -> Option<String> {
    let list = users.trim().trim_start_matches('^');
    let names: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let excludes = users.trim().starts_with('^') || names.is_empty();
    match (excludes, names.contains(&"rsrdma")) {
        (true, false) => Some("rsrdma".into()),
        (false, true) => Some(names.join(",")),
        _ => None,
    }
}

/// Our variable overrides the user's parameter file too, so a path from there must be carried over.
fn users_search_path() -> Option<OsString> {
    SEARCH_PATH.into_iter().find_map(setting).or_else(|| {
        let file = Path::new(&setting("HOME")?).join(".openmpi/mca-params.conf");
        search_path_in(&fs::read(file).ok()?)
    })
}

/// Reads as Open MPI does: `name = value` or `--mca name value`, outside comments, and the last counts.
fn search_path_in(file: &[u8]) -> Option<OsString> {
    let mut in_comment = false;
    let path_in = |line: &[u8]| {
        let line = line.trim_ascii();
        if in_comment || line.starts_with(b"/*") {
            in_comment = !line.windows(2).any(|pair| pair == b"*/");
            return None;
        }
        let option = line.strip_prefix(b"--mca").or(line.strip_prefix(b"-mca"));
        let value = SEARCH_PATH.iter().find_map(|variable| {
            let name = variable.strip_prefix("OMPI_MCA_")?.as_bytes();
            match option {
                Some(words) => words.trim_ascii_start().strip_prefix(name),
                None => line.strip_prefix(name)?.trim_ascii_start().strip_prefix(b"="),
            }
        })?;
        (!value.is_empty()).then(|| OsStr::from_bytes(value.trim_ascii_start()).into())
    };
    file.split(|&byte| byte == b'\n').filter_map(path_in).last()
}

/// Puts the component into the user's cache unless it is there, and returns its folder.
///
/// Any number of processes, on any number of hosts, may do so at once.
#[doc(hidden)]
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
    let named = |variable| setting(variable).map(PathBuf::from);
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
    publish(&folder, OSC_FILE, LIBRARY)?;
    match symlink(OSC_FILE, folder.join(MPOOL_FILE)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(folder),
    }
}

/// Unpacks the libraries to preload, and returns the value for `LD_PRELOAD`.
#[doc(hidden)]
pub fn preload(is_component: bool, shares_heap: bool) -> io::Result<OsString> {
    const PRELOADED: &str = "librsrdma.so";
    const ALLOCATOR: &str = "share_heap.so";
    let folder = unpack().map_err(io::Error::other)?;
    if folder.as_os_str().as_bytes().contains(&b' ') {
        return Err(io::Error::other(format!(
            "nothing can be preloaded from {}, which has a blank in it; set RSRDMA_CACHE_DIR to another folder",
            folder.display()
        )));
    }
    publish(&folder, PRELOADED, include_bytes!(concat!(env!("OUT_DIR"), "/librsrdma.so")))?;
    publish(&folder, ALLOCATOR, include_bytes!(concat!(env!("OUT_DIR"), "/share_heap.so")))?;
    let ours = |file| folder.join(file).into_os_string();
    let files = shares_heap.then(|| ours(ALLOCATOR)).into_iter().chain(setting("LD_PRELOAD"));
    let files = files.chain([ours(if is_component { OSC_FILE } else { PRELOADED })]);
    Ok(files.collect::<Vec<_>>().join(OsStr::new(":")))
}

fn publish(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let library = folder.join(name);
    let is_whole = || fs::read(&library).is_ok_and(|found| found == bytes);
    if is_whole() {
        return Ok(());
    }
    let (file, draft) = mkstemp(&folder.join(".draft-XXXXXX"))?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_selection_that_names_us_keeps_other_components() {
        for users in ["", " ", "rsrdma", "^ucx,pt2pt"] {
            assert_eq!(selection_from(users).unwrap(), "rsrdma", "{users}");
        }
        assert_eq!(selection_from(" sm, rsrdma,").unwrap(), "sm,rsrdma");
        for users in ["sm", "rdma,ucx", "^rsrdma", "^ucx, rsrdma"] {
            assert_eq!(selection_from(users), None, "{users}");
        }
    }

    #[test]
    fn the_last_path_in_a_parameter_file_counts() {
        let file =
            b"# caf\xe9\r\nmca_component_path=/old\r\n\tmca_base_component_path = /a b:/c=d \r\n\
                     # mca_base_component_path = /no\r\nbtl = self";
        assert_eq!(search_path_in(file).unwrap(), "/a b:/c=d");
        let file = b"--mca mca_component_path /yes\n/* old:\nmca_component_path = /no\n*/\n";
        assert_eq!(search_path_in(file).unwrap(), "/yes");
        assert_eq!(search_path_in(b"btl = self\n\n=\nmca_base_component_path =\n"), None);
    }
}
