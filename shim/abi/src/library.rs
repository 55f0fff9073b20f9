//! One MPI library: which it is, its predefined handles and its calls.

use std::{
    ffi::{CStr, OsString, c_int},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use crate::{
    abi::Abi,
    calls::{Calls, LargeCountCalls},
    handles::{Comm, Datatype, Errhandler, Group, Info, Op, Win},
    loader,
    mpich::MPICH,
    open_mpi::{self, OPEN_MPI},
    standard::STANDARD,
    symbols::{MissingSymbol, Symbols},
};

/// Every MPI library has this function, and neither tools nor rsrdma define it.
const MARK: &str = "PMPI_Get_library_version";

/// What the libraries with MPICH's ABI say of themselves. Cray's says "CRAY MPICH".
const MPICH_NAMES: [&str; 3] = ["MPICH", "Intel(R) MPI", "MVAPICH"];

/// Why rsrdma cannot work with a process's MPI.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    /// It may be linked statically, or be a stub.
    #[error("this process has loaded no shared MPI library")]
    NoLibrary,
    /// Its name and version, and its file.
    #[error(
        "{0} ({1}) is not supported: rsrdma works with the ABIs of Open MPI, of MPICH and of MPI 5.0"
    )]
    Abi(String, PathBuf),
    /// It is older than MPI 3.0, or not whole.
    #[error(transparent)]
    Symbol(#[from] MissingSymbol),
}

/// The predefined handles that rsrdma itself uses.
#[allow(missing_docs, reason = "these are MPI's names")]
pub struct Handles {
    pub byte: Datatype,
    pub bor: Op,
    pub comm_world: Comm,
    pub comm_self: Comm,
    pub comm_null: Comm,
    pub datatype_null: Datatype,
    pub group_null: Group,
    pub info_null: Info,
    pub win_null: Win,
    pub errors_are_fatal: Errhandler,
    /// Since MPI 4.0.
    pub errors_abort: Option<Errhandler>,
}

/// An MPI library that is loaded.
pub struct Library {
    /// Its handles and constants.
    pub abi: &'static Abi,
    /// Its symbols.
    pub symbols: Symbols,
    /// The file that it was loaded from.
    pub file: PathBuf,
    /// All that `MPI_Get_library_version` says.
    pub description: String,
    /// Its name and version, such as `Open MPI v5.0.7`.
    pub version: String,
    /// Its predefined handles.
    pub handles: Handles,
    /// Its calls.
    pub calls: Calls,
    /// Its large-count calls, if it has them.
    pub large_count_calls: Option<LargeCountCalls>,
}

impl Library {
    /// The first that this process has loaded, whatever its file is called, and in whichever scope.
    pub fn find() -> Result<Self, Unsupported> {
        let file =
            loader::find_definition(MARK).and_then(|mark| loader::file_at(mark.addr().get()));
        Self::new(file.and_then(|file| Symbols::of_loaded(&file)).ok_or(Unsupported::NoLibrary)?)
    }

    /// The one that has these symbols.
    pub fn new(symbols: Symbols) -> Result<Self, Unsupported> {
        let mark = symbols.address(MARK).ok_or(Unsupported::NoLibrary)?;
        let file = loader::file_at(mark.addr().get()).unwrap_or_default();
        let file = PathBuf::from(OsString::from_vec(file.into_bytes()));
        let description = describe(symbols)?;
        let first = description.split([',', '\n']).next().unwrap_or_default();
        let words =
            first.split_whitespace().filter(|word| !["Version:", "Version", ":"].contains(word));
        let version = words.collect::<Vec<_>>().join(" ");
        let abi = match file_name(&file) {
            name if name.starts_with(b"libmpi_abi") => &STANDARD,
            _ if symbols.address("ompi_mpi_comm_world").is_some() => &OPEN_MPI,
            _ if MPICH_NAMES.iter().any(|name| description.contains(name)) => &MPICH,
            _ => return Err(Unsupported::Abi(version, file)),
        };
        let optional = |name| find_handle(abi, symbols, name);
        let handle = |name| optional(name).ok_or_else(|| MissingSymbol(format!("for {name}")));
        let handles = Handles {
            byte: Datatype(handle("MPI_BYTE")?),
            bor: Op(handle("MPI_BOR")?),
            comm_world: Comm(handle("MPI_COMM_WORLD")?),
            comm_self: Comm(handle("MPI_COMM_SELF")?),
            comm_null: Comm(handle("MPI_COMM_NULL")?),
            datatype_null: Datatype(handle("MPI_DATATYPE_NULL")?),
            group_null: Group(handle("MPI_GROUP_NULL")?),
            info_null: Info(handle("MPI_INFO_NULL")?),
            win_null: Win(handle("MPI_WIN_NULL")?),
            errors_are_fatal: Errhandler(handle("MPI_ERRORS_ARE_FATAL")?),
            errors_abort: optional("MPI_ERRORS_ABORT").map(Errhandler),
        };
        let (calls, large_count_calls) =
            (Calls::resolve(symbols)?, LargeCountCalls::resolve(symbols).ok());
        Ok(Self { abi, symbols, file, description, version, handles, calls, large_count_calls })
    }

    /// The predefined handle with this name in C, such as `MPI_INT`, if its ABI has one.
    pub fn handle(&self, name: &str) -> Option<usize> {
        find_handle(self.abi, self.symbols, name)
    }

    /// Whether it is Open MPI, by either of its ABIs.
    pub fn is_open_mpi(&self) -> bool {
        self.symbols.address("opal_progress").is_some()
    }

    /// The function that gives C's handle for one of Fortran's, of a `kind` such as `Win`. MPICH's ABI has none,
    /// since its handles are Fortran's.
    pub fn fortran_converter(&self, kind: &str) -> Option<unsafe extern "C" fn(c_int) -> usize> {
        // SAFETY: each has this declaration.
        let find = |form| unsafe { self.symbols.function(&format!("PMPI_{kind}_{form}")) }.ok();
        ["f2c", "fromint"].into_iter().find_map(find)
    }

    /// Whether `MPI_COMM_WORLD` exists now. A program that uses only sessions has none.
    pub fn has_world(&self) -> bool {
        let mut initialized = 0;
        // SAFETY: it may be called at any time.
        unsafe { (self.calls.initialized)(&mut initialized) };
        initialized != 0 && !self.has_finalized()
    }

    /// `MPI_Finalized`, which knows nothing of sessions.
    pub fn has_finalized(&self) -> bool {
        let mut finalized = 0;
        // SAFETY: it may be called at any time.
        unsafe { (self.calls.finalized)(&mut finalized) };
        finalized != 0
    }
}

fn find_handle(abi: &Abi, symbols: Symbols, name: &str) -> Option<usize> {
    if !abi.handles.is_empty() {
        return abi.constant_handle(name);
    }
    let object = open_mpi::symbols(name).iter().find_map(|symbol| symbols.object(symbol).ok())?;
    Some(object.as_ptr().expose_provenance())
}

fn describe(symbols: Symbols) -> Result<String, MissingSymbol> {
    type Get = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
    // Twice the largest `MPI_MAX_LIBRARY_VERSION_STRING` that we know.
    let mut text = vec![0u8; 16 << 10];
    // SAFETY: the buffer is as long as MPI asks, and the call is legal before `MPI_Init`.
    unsafe { symbols.function::<Get>(MARK)?(text.as_mut_ptr(), &mut 0) };
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
}

fn file_name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

/// Whether a file's name is that of an MPI library, of its bindings or of one of its components.
pub fn is_part_of_mpi(path: &Path) -> bool {
    let starts = ["libmpi", "libopen_mpi", "libopen-pal", "mca_"];
    starts.iter().any(|start| file_name(path).starts_with(start.as_bytes()))
}
