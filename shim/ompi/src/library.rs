//! Finds the Open MPI that loaded the component.

use std::{
    ffi::{CString, OsStr},
    ops::Deref,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    sync::OnceLock,
};

pub use rsrdma_abi::Series;
use rsrdma_abi::{Library, MissingSymbol, Symbols, loader};

use crate::internals::Internals;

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
    #[error(transparent)]
    Library(#[from] rsrdma_abi::Unsupported),
}

/// The Open MPI of this process.
pub struct OpenMpi {
    library: Library,
    pub internals: Internals,
    pub series: Series,
    /// Whether the program calls it through the standard ABI.
    pub is_behind_standard_abi: bool,
}

impl Deref for OpenMpi {
    type Target = Library;

    fn deref(&self) -> &Library {
        &self.library
    }
}

impl OpenMpi {
    fn find() -> Result<Self, Unsupported> {
        // Releases number the library 40, and builds from Git 0.
        let library =
            Library::new([40, 0].into_iter().find_map(open).ok_or(Unsupported::NoLibrary)?)?;
        let series = Series::of(&library.version)
            .ok_or_else(|| Unsupported::Series(library.version.clone()))?;
        let internals =
            Internals::resolve(library.symbols).map_err(rsrdma_abi::Unsupported::from)?;
        let is_behind_standard_abi = loader::find_library("libmpi_abi").is_some();
        Ok(Self { library, internals, series, is_behind_standard_abi })
    }

    /// A function that the tables lack.
    ///
    /// # Safety
    /// `F` must be a pointer to a function that is declared as `name` is.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, MissingSymbol> {
        // SAFETY: the caller's promise.
        unsafe { self.symbols.function(name) }
    }
}

/// Opens the C bindings that have this number.
fn open(number: u32) -> Option<Symbols> {
    let name = format!("libmpi.so.{number}");
    let loaded = |name: &str| Symbols::of_loaded(&CString::new(name).ok()?);
    loaded(&name).or_else(|| {
        // 6.0's `ompi_info` and applications on its standard ABI load only the core of the library.
        let core = loaded(&format!("libopen_mpi.so.{number}"))?.address("ompi_win_t_class")?;
        let core = loader::file_at(core.addr().get())?;
        let beside =
            Path::new(OsStr::from_bytes(core.as_bytes())).with_file_name(name).into_os_string();
        // SAFETY: those are Open MPI's own.
        unsafe { Symbols::load(&CString::new(beside.into_vec()).ok()?, libc::RTLD_LOCAL) }
    })
}

static LIBRARY: OnceLock<Result<OpenMpi, Unsupported>> = OnceLock::new();

/// Finds the library, once.
pub fn load() -> Result<&'static OpenMpi, &'static Unsupported> {
    LIBRARY.get_or_init(OpenMpi::find).as_ref()
}

/// The library that [`load`] found. Open MPI calls nothing more in a component that declined.
#[inline]
pub fn open_mpi() -> &'static OpenMpi {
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
        let code = "int ompi_mpi_comm_world;";
        fs::write(&source, code).unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-Wl,-soname,libmpi.so.0", "-o"])
            .args([&library, &source]);
        assert!(compiler.status().unwrap().success());

        assert!(open(0).is_none());
        let path = CString::new(library.into_os_string().into_vec()).unwrap();
        // SAFETY: it has no initialisers.
        unsafe { Symbols::load(&path, libc::RTLD_LOCAL) }.unwrap();
        assert!(open(0).unwrap().address("ompi_mpi_comm_world").is_some());
    }

    #[test]
    fn only_known_series_are_recognised() {
        assert_eq!(Series::of("Open MPI v4.1.4"), Some(Series::V4_1));
        assert_eq!(Series::of("Open MPI v5.0.11"), Some(Series::V5_0));
        assert_eq!(Series::of("Open MPI v5.0.9a1"), Some(Series::V5_0));
        assert_eq!(Series::of("Open MPI v6.0.0rc2"), Some(Series::V6_0));
        for other in ["Open MPI v4.0.7", "Open MPI v4.10.0", "Open MPI v6.1.0a1", "MPICH 4.1", ""] {
            assert_eq!(Series::of(other), None, "{other}");
        }
    }
}
