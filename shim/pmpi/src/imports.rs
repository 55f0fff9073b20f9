//! Changes which functions the objects that are loaded already are bound to.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    io,
    os::unix::ffi::OsStrExt,
    ptr::{self, NonNull},
};

use libfabric_sys::SharedObject;
use rsrdma_abi::{Library, Symbols, loader};
use rsrdma_shim::log;

fn own_file() -> CString {
    loader::file_at((own_file as *const ()).addr()).unwrap_or_default()
}

/// Binds the imports of all objects but this one to the replacements that their names have.
///
/// # Safety
/// Each replacement must keep its original's contract.
pub unsafe fn rebind(replacement: impl Fn(&CStr) -> Option<*const ()> + Copy) -> io::Result<()> {
    let (own, mut others) = (own_file(), SharedObject::all().into_iter());
    others.try_for_each(|object| {
        let path = CString::new(object.path.as_os_str().as_bytes())?;
        // SAFETY: the caller's promise. The reference waits for the end of the object's loading, and keeps it loaded.
        unsafe {
            let name = if path.is_empty() { ptr::null() } else { path.as_ptr() };
            let Some(held) = NonNull::new(libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD))
            else {
                return Ok(());
            };
            let outcome = if path == own { Ok(()) } else { object.redirect(replacement) };
            libc::dlclose(held.as_ptr());
            outcome
        }
    })
}

/// Binds each import of one of our functions to what `choose` gives, which is told its name and our address.
fn rebind_ours(choose: impl Fn(&str, NonNull<c_void>) -> Option<*const ()>) -> io::Result<()> {
    const STARTS: [&str; 4] = ["MPI_", "PMPI_", "mpi_win_", "pmpi"];
    let symbols = Symbols::of_loaded(&own_file()).ok_or(io::ErrorKind::NotFound)?;
    let replacement = |name: &CStr| {
        let name =
            name.to_str().ok().filter(|name| STARTS.iter().any(|start| name.starts_with(start)))?;
        choose(name, symbols.address(name)?)
    };
    // SAFETY: our functions keep MPI's contracts, and a weak symbol may be null.
    unsafe { rebind(replacement) }
}

/// Unbinds our functions that the library lacks. mpi4py, for one, asks by weak symbols whether it has those of MPI 4.0.
pub fn hide_what_is_missing(library: &Library) {
    let lacks = |name: &str| {
        name.trim_start_matches('P').starts_with("MPI_") && library.symbols.address(name).is_none()
    };
    // The latest of the calls that we define.
    if library.large_count_calls.is_none() || lacks("MPI_Request_get_status_all") {
        _ = rebind_ours(|name, _| lacks(name).then(ptr::null));
    }
}

/// Does for a process that has loaded this library itself, before starting MPI, what preloading would have done.
/// It returns zero, or else has said why not.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_interpose() -> c_int {
    let library = Library::find().ok();
    // A tool's `MPI_` function stays, and reaches us by its own call of `PMPI_`.
    let is_a_tools = |name: &str, ours| {
        let (own, first) = (
            library.as_ref()?.symbols.address(name)?,
            library.as_ref()?.symbols.object(name).ok()?,
        );
        Some(name.starts_with("MPI_") && first != own && first != ours)
    };
    let bound = rebind_ours(|name, ours| {
        (is_a_tools(name, ours) != Some(true)).then_some(ours.as_ptr().cast_const().cast())
    });
    bound
        .inspect_err(|cause| log::say(format_args!("cannot take over MPI's calls: {cause}")))
        .is_err()
        .into()
}
