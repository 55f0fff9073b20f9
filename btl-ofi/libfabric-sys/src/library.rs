//! Loads `libfabric.so.1`.

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_int, c_void},
    fmt, mem,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{fi_fabric_attr, fi_info, fid, fid_fabric, keeping_signal_handlers};

const SONAME: &str = "libfabric.so.1";

/// The layout of `fi_info` that every library since 1.9 serves. Later layouts only add fields at the
/// ends of structures, so callers keep to the older fields, whichever headers they were built with.
const INFO_ABI: &CStr = c"FABRIC_1.3";

/// A version of libfabric's interface, as `FI_VERSION` packs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// Packs a version.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major << 16 | minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

/// A loaded libfabric. It is never unloaded: its providers leave threads and exit handlers behind.
#[derive(Debug)]
pub struct Library {
    /// The file that it came from.
    pub path: PathBuf,
    /// The newest interface that it has.
    pub version: Version,
    /// `fi_getinfo`.
    pub getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    /// `fi_dupinfo`. Its results are good as hints only, since they have the older layout.
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// `fi_freeinfo`.
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// `fi_fabric`.
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    /// `fi_open`.
    pub open: unsafe extern "C" fn(
        u32,
        *const c_char,
        *mut c_void,
        usize,
        u64,
        *mut *mut fid,
        *mut c_void,
    ) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Takes the libfabric that the process has, else the one in `directory`, else the system's.
    pub fn load(directory: Option<&Path>) -> Result<Self, String> {
        let soname = Path::new(SONAME);
        let handle = keeping_signal_handlers(|| {
            open(soname, libc::RTLD_NOLOAD).or_else(|_| {
                let nearby = directory.map(|directory| directory.join(soname));
                open(nearby.as_deref().filter(|path| path.exists()).unwrap_or(soname), 0)
            })
        })?;
        // SAFETY: each type is that of the symbol's version in libfabric's headers.
        unsafe {
            let version: unsafe extern "C" fn() -> u32 =
                symbol(handle, c"fi_version", c"FABRIC_1.0")?;
            Ok(Self {
                path: file_of(version as *const c_void).unwrap_or_else(|| soname.into()),
                version: Version(version()),
                getinfo: symbol(handle, c"fi_getinfo", INFO_ABI)?,
                dupinfo: symbol(handle, c"fi_dupinfo", INFO_ABI)?,
                freeinfo: symbol(handle, c"fi_freeinfo", INFO_ABI)?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                open: symbol(handle, c"fi_open", c"FABRIC_1.5")?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    /// libfabric's words for an error number of either sign.
    pub fn describe(&self, error: c_int) -> String {
        // SAFETY: `fi_strerror` returns a string for every number.
        unsafe { CStr::from_ptr((self.strerror)(error.saturating_abs())) }.to_string_lossy().into()
    }
}

/// Loads the PSM libraries for good, if they are there. Debian's libfabric links them, and each takes 0.1 s.
pub fn keep_psm_loaded() {
    for name in ["libinfinipath.so.4", "libpsm2.so.2"] {
        _ = keeping_signal_handlers(|| open(Path::new(name), 0));
    }
}

fn open(path: &Path, flags: c_int) -> Result<*mut c_void, String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the path is a C string, and libfabric may be loaded at any time.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | flags) };
    if handle.is_null() { Err(loader_error()) } else { Ok(handle) }
}

/// # Safety
/// `handle` must be open, and `F` the symbol's function pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the caller vouches for the handle and the type.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() { Err(loader_error()) } else { Ok(mem::transmute_copy(&address)) }
    }
}

fn loader_error() -> String {
    // SAFETY: the result is null, or a string that lasts until this thread next calls the loader.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}

fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills in the zeroed record; on success its name is a string.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address, &mut found) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
