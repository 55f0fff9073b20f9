//! Finds the Open MPI that loaded the component, and its symbols.

use std::{
    ffi::{CStr, CString, OsStr, c_int, c_void},
    mem::MaybeUninit,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
    ptr::NonNull,
    sync::OnceLock,
};

use super::{
    internals::Internals,
    mpi::{self, Calls, Comm, Datatype, Errhandler, LargeCountCalls, Op},
};

/// A release series of Open MPI. Its internal interfaces stay the same within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Series {
    V4_1,
    V5_0,
    V6_0,
}

impl Series {
    /// Reads the series from a version such as `Open MPI v5.0.7`.
    fn of(version: &str) -> Option<Self> {
        let mut numbers = version.strip_prefix("Open MPI v")?.split('.');
        match (numbers.next()?, numbers.next()?) {
            ("4", "1") => Some(Self::V4_1),
            ("5", "0") => Some(Self::V5_0),
            ("6", "0") => Some(Self::V6_0),
            _ => None,
        }
    }
}

/// Why the component cannot work in this process.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    /// The process uses only Open MPI's lower layers, or a series whose library has another name.
    #[error(
        "this process has no libmpi.so.40 or libmpi.so.0: rsrdma works with Open MPI 4.1, 5.0 and 6.0"
    )]
    NoLibrary,
    /// The library's version is none that we know the inside of.
    #[error("{0} is not supported: rsrdma works with Open MPI 4.1, 5.0 and 6.0")]
    Series(String),
    /// The library lacks something that its series should have.
    #[error("this build of Open MPI is not supported: it has no symbol {0}")]
    Symbol(String),
}

/// The symbols of `libmpi` and of the libraries that it needs.
#[derive(Clone, Copy)]
pub(super) struct Symbols(NonNull<c_void>);

// SAFETY: the dynamic loader's handles may be used from any thread, and this one is never closed.
unsafe impl Send for Symbols {}
// SAFETY: as for `Send`.
unsafe impl Sync for Symbols {}

impl Symbols {
    fn open() -> Option<Self> {
        // Releases number the library 40, and builds from Git 0.
        [40, 0].into_iter().find_map(Self::open_numbered)
    }

    fn open_numbered(number: u32) -> Option<Self> {
        let name = format!("libmpi.so.{number}");
        let loaded = |name: &str| Self::dlopen(&CString::new(name).ok()?, libc::RTLD_NOLOAD);
        loaded(&name).or_else(|| {
            // 6.0's `ompi_info` and applications on its standard ABI load only the core of the library.
            let core = loaded(&format!("libopen_mpi.so.{number}"))?;
            let core = file_of(Self::find(core.0.as_ptr(), "ompi_win_t_class")?)?;
            let beside = core.with_file_name(name).into_os_string();
            Self::dlopen(&CString::new(beside.into_vec()).ok()?, libc::RTLD_LOCAL)
        })
    }

    fn dlopen(name: &CStr, mode: c_int) -> Option<Self> {
        // SAFETY: at most this loads Open MPI's own C bindings.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | mode) }).map(Self)
    }

    fn find(scope: *mut c_void, name: &str) -> Option<NonNull<c_void>> {
        let name = CString::new(name).ok()?;
        // SAFETY: `scope` is `RTLD_DEFAULT` or an open handle.
        NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) })
    }

    /// Looks in the library alone: in an application on the standard ABI, the global scope has
    /// functions of the same names that take other handles.
    ///
    /// # Safety
    /// `F` must be a pointer to a function that is declared as `name` is.
    pub(super) unsafe fn function<F: Copy>(self, name: &str) -> Result<F, Unsupported> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let address =
            Self::find(self.0.as_ptr(), name).ok_or_else(|| Unsupported::Symbol(name.into()))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }

    /// Looks in the global scope first: an executable holds its own copy of each object that it names,
    /// and then the library's is dead. Python loads the library outside that scope.
    pub(super) fn object(self, name: &str) -> Result<NonNull<c_void>, Unsupported> {
        Self::find(libc::RTLD_DEFAULT, name)
            .or_else(|| Self::find(self.0.as_ptr(), name))
            .ok_or_else(|| Unsupported::Symbol(name.into()))
    }
}

/// The predefined handles that the component itself uses.
#[allow(missing_docs, reason = "these are MPI's names")]
pub struct Handles {
    pub byte: Datatype,
    pub bor: Op,
    pub comm_world: Comm,
    pub comm_self: Comm,
    pub errors_are_fatal: Errhandler,
    /// 4.1 has none.
    pub errors_abort: Option<Errhandler>,
}

impl Handles {
    fn resolve(from: Symbols) -> Result<Self, Unsupported> {
        let address = |name| from.object(name).map(NonNull::as_ptr);
        Ok(Self {
            byte: Datatype(address("ompi_mpi_byte")?),
            bor: Op(address("ompi_mpi_op_bor")?),
            comm_world: Comm(address("ompi_mpi_comm_world")?),
            comm_self: Comm(address("ompi_mpi_comm_self")?),
            errors_are_fatal: Errhandler(address("ompi_mpi_errors_are_fatal")?),
            errors_abort: address("ompi_mpi_errors_abort").ok().map(Errhandler),
        })
    }
}

/// The Open MPI of this process.
pub struct Library {
    pub(super) symbols: Symbols,
    pub(super) internals: Internals,
    /// Its name and version, such as `Open MPI v5.0.7`.
    pub version: String,
    /// Whether it is Debian's own build, which uses the system's libraries.
    pub is_debians: bool,
    /// The series of that version.
    pub series: Series,
    /// Its predefined handles.
    pub handles: Handles,
    /// Its MPI calls.
    pub calls: Calls,
    /// Its large-count calls, if it has them.
    pub large_count_calls: Option<LargeCountCalls>,
}

impl Library {
    fn find() -> Result<Self, Unsupported> {
        let symbols = Symbols::open().ok_or(Unsupported::NoLibrary)?;
        let description = description(symbols)?;
        let version = description.split(',').next().unwrap_or_default().to_owned();
        let is_debians = description.contains("package: Debian");
        let series = Series::of(&version).ok_or_else(|| Unsupported::Series(version.clone()))?;
        let calls = Calls::resolve(symbols)?;
        let large_count_calls = LargeCountCalls::resolve(symbols).ok();
        let (internals, handles) = (Internals::resolve(symbols)?, Handles::resolve(symbols)?);
        Ok(Self {
            symbols,
            internals,
            version,
            is_debians,
            series,
            handles,
            calls,
            large_count_calls,
        })
    }

    /// The file that it was loaded from.
    pub fn file(&self) -> Option<PathBuf> {
        file_of(NonNull::new(self.calls.finalized as *mut c_void)?)
    }

    /// The address of a global object. That of `ompi_mpi_int` is the handle `MPI_INT`, and so on.
    pub fn object(&self, name: &str) -> Option<*mut c_void> {
        self.symbols.object(name).ok().map(NonNull::as_ptr)
    }

    /// A function that the tables lack.
    ///
    /// # Safety
    /// `F` must be a pointer to a function that is declared as `name` is.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe { self.symbols.function(name) }.ok()
    }
}

fn file_of(symbol: NonNull<c_void>) -> Option<PathBuf> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `dladdr` fills `found` when it succeeds, with a name that lives as long as the library.
    unsafe {
        (libc::dladdr(symbol.as_ptr(), found.as_mut_ptr()) != 0).then(|| {
            OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes()).into()
        })
    }
}

fn description(symbols: Symbols) -> Result<String, Unsupported> {
    type Get = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
    let mut text = [0u8; mpi::MAX_LIBRARY_VERSION_STRING as usize + 1];
    // SAFETY: the buffer is as long as MPI asks, and the call is legal before `MPI_Init`.
    unsafe { symbols.function::<Get>("PMPI_Get_library_version")?(text.as_mut_ptr(), &mut 0) };
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
}

static LIBRARY: OnceLock<Result<Library, Unsupported>> = OnceLock::new();

/// Finds the library, once.
pub fn load() -> Result<&'static Library, &'static Unsupported> {
    LIBRARY.get_or_init(Library::find).as_ref()
}

/// The library that [`load`] found. Open MPI calls nothing more in a component that declined.
#[inline]
pub fn library() -> &'static Library {
    match LIBRARY.get() {
        Some(Ok(library)) => library,
        _ => unreachable!("the component runs without its library"),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    #[test]
    fn a_build_from_git_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let (source, library) = (folder.path().join("mpi.c"), folder.path().join("libmpi.so.0"));
        let code = r#"void PMPI_Get_library_version(char *text) { __builtin_strcpy(text, "Open MPI v5.0.9a1, git"); }"#;
        fs::write(&source, code).unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-Wl,-soname,libmpi.so.0", "-o"])
            .args([&library, &source]);
        assert!(compiler.status().unwrap().success());

        assert!(Symbols::open_numbered(0).is_none());
        let path = CString::new(library.into_os_string().into_vec()).unwrap();
        Symbols::dlopen(&path, libc::RTLD_LOCAL).unwrap();
        let found = description(Symbols::open_numbered(0).unwrap()).unwrap();
        assert_eq!(Series::of(&found), Some(Series::V5_0));
    }

    #[test]
    fn only_known_series_are_recognised() {
        assert_eq!(Series::of("Open MPI v4.1.4"), Some(Series::V4_1));
        assert_eq!(Series::of("Open MPI v5.0.11"), Some(Series::V5_0));
        assert_eq!(Series::of("Open MPI v6.0.0rc2"), Some(Series::V6_0));
        for other in ["Open MPI v4.0.7", "Open MPI v4.10.0", "Open MPI v6.1.0a1", "MPICH 4.1", ""] {
            assert_eq!(Series::of(other), None, "{other}");
        }
    }
}
