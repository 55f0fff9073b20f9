//! The program's MPI, and the checker's own calls of it.

use std::{
    ffi::{CStr, c_int},
    os::unix::ffi::OsStrExt,
    ptr,
    sync::{LazyLock, OnceLock},
};

use libfabric_sys::SharedObject;
use rsrdma_abi::{Comm, Datatype, Group, Info, Library, Status, Symbols, Win, loader};

use crate::{next::Next, say};

/// The program's MPI. Without one that rsrdma knows, the process ends.
pub fn library() -> &'static Library {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    LIBRARY.get_or_init(|| {
        Library::find().unwrap_or_else(|why| {
            say(format_args!("rsrdma: {why}\n"));
            std::process::exit(1)
        })
    })
}

/// `MPI_STATUS_IGNORE`, which is `MPI_STATUSES_IGNORE` too.
pub fn no_status() -> usize {
    library().abi.status_ignore
}

/// The source and the tag in a status.
///
/// # Safety
/// It must be one that the library has filled in.
pub unsafe fn envelope(status: *const Status) -> (c_int, c_int) {
    // SAFETY: the caller's promise.
    unsafe {
        status.cast::<c_int>().add(library().abi.status_source).cast::<[c_int; 2]>().read().into()
    }
}

/// Whether several threads may be in MPI at once.
pub fn is_threaded() -> bool {
    static IS_THREADED: LazyLock<bool> = LazyLock::new(|| {
        let mut level = 0;
        // SAFETY: MPI is running.
        unsafe { (library().calls.query_thread)(&mut level) };
        level == library().abi.constants.thread_multiple
    });
    *IS_THREADED
}

/// Unbinds our functions that the library lacks. mpi4py, for one, asks by weak symbols whether it has those of MPI 4.0.
pub fn hide_what_is_missing() {
    let Some(own) = loader::file_at((hide_what_is_missing as *const ()).addr()) else { return };
    let Some(ours) = Symbols::of_loaded(&own) else { return };
    let is_missing = |name: &CStr| {
        let name =
            name.to_str().ok().filter(|name| name.trim_start_matches('P').starts_with("MPI_"))?;
        (ours.address(name).is_some() && library().symbols.address(name).is_none()).then(ptr::null)
    };
    for object in SharedObject::all()
        .iter()
        .filter(|object| object.path.as_os_str().as_bytes() != own.as_bytes())
    {
        // SAFETY: a weak symbol may be null, and a call of any other would end the process anyway.
        _ = unsafe { object.redirect(is_missing) };
    }
}

/// No function has more. C lets a caller pass more than its callee takes.
pub const MOST_ARGUMENTS: usize = 13;

/// Any function of MPI.
pub struct Function;

impl Function {
    /// # Safety
    /// The arguments must suit it.
    pub unsafe fn call(next: &Next, arguments: &[usize]) -> c_int {
        type W = usize;
        let [a, b, c, d, e, f, g, h, i, j, k, l, m] = padded(arguments);
        // SAFETY: the caller's promise.
        unsafe {
            next.get::<unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W) -> c_int>()(
                a, b, c, d, e, f, g, h, i, j, k, l, m,
            )
        }
    }
}

pub fn padded(arguments: &[usize]) -> [usize; MOST_ARGUMENTS] {
    std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))
}

/// What fits an argument of MPI.
pub trait Word {
    fn word(self) -> usize;
}

macro_rules! words {
    ($($type:ty: |$value:ident| $word:expr;)*) => {$(
        impl Word for $type {
            fn word(self) -> usize {
                let $value = self;
                $word
            }
        }
    )*};
}

words! {
    usize: |number| number;
    u32: |number| number as usize;
    c_int: |number| number as usize;
    Comm: |handle| handle.0;
    Datatype: |handle| handle.0;
    Group: |handle| handle.0;
    Info: |handle| handle.0;
    Win: |handle| handle.0;
}

impl<T> Word for *const T {
    fn word(self) -> usize {
        self.expose_provenance()
    }
}

impl<T> Word for *mut T {
    fn word(self) -> usize {
        self.expose_provenance()
    }
}

/// Makes a call of the checker's own, named without `PMPI_`. It goes through rsrdma's preloaded library, if any.
macro_rules! pmpi {
    ($name:ident($($argument:expr),*)) => {
        $crate::mpi::Function::call($crate::next::next!("PMPI_", stringify!($name)), &[$($crate::mpi::Word::word($argument)),*])
    };
}
pub(crate) use pmpi;
