//! Puts the engine before an MPI that loads no component, in a process that has already started.

use std::{
    ffi::{CString, c_int},
    fmt::Display,
    os::unix::ffi::OsStringExt,
};

use rsrdma_abi::Symbols;
use rsrdma_launch::{PRELOADED, unpack};

use crate::{Error, ErrorKind, Result};

/// Does what preloading would have done, unless that has happened.
///
/// # Safety
/// MPI must not be initialised, and no other thread may call it meanwhile.
pub unsafe fn interpose() -> Result<()> {
    if Symbols::of_loaded(c"librsrdma.so").is_some() {
        return Ok(());
    }
    let file = unpack(&PRELOADED).map_err(failure)?;
    let name = CString::new(file.clone().into_os_string().into_vec()).map_err(failure)?;
    // SAFETY: the library is the one that this crate carries, which declares the function so.
    let code = unsafe {
        let library = Symbols::load(&name, libc::RTLD_LOCAL);
        let library =
            library.ok_or_else(|| failure(format_args!("cannot load {}", file.display())))?;
        library.function::<unsafe extern "C" fn() -> c_int>("rsrdma_interpose").map_err(failure)?()
    };
    if code == 0 {
        Ok(())
    } else {
        Err(failure("it cannot take over MPI's calls, for the reason on stderr"))
    }
}

fn failure(cause: impl Display) -> Error {
    ErrorKind::Engine(cause.to_string()).into()
}
