//! Selects the component through Open MPI's own functions, for a process that may not change its environment.
//!
//! The steps are those of `MPI_T_init_thread`, which may also precede `MPI_Init`, but for one framework only.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr,
};

use super::engine::function;
use crate::{ErrorKind, Result};

/// `MCA_BASE_REGISTER_ALL`: load the components that a parameter file leaves out too.
const REGISTER_ALL: c_int = 1;

/// `MCA_BASE_VAR_SOURCE_SET`.
const SOURCE_SET: c_int = 4;

/// Calls one of Open MPI's functions by name, since other MPIs do not have it.
macro_rules! opal {
    ($name:literal($($argument:expr => $type:ty),*)) => {
        check($name, symbol::<unsafe extern "C" fn($($type),*) -> c_int>($name)?($($argument),*))
    };
}

/// Calls `initialize` with the components of `folder` on Open MPI's path, and with `osc` set to `selection`.
///
/// # Safety
/// The MPI must be Open MPI, and no other thread may call it meanwhile.
pub unsafe fn with_components<R>(
    folder: &Path,
    selection: &str,
    initialize: impl FnOnce() -> R,
) -> Result<R> {
    let [folder, selection] = [folder.as_os_str().as_bytes(), selection.as_bytes()]
        .map(|text| CString::new(text).expect("paths and variables hold no NUL"));
    let mut index = 0;
    // SAFETY: each call has the type that it has in Open MPI 4.1 to 6.0, and copies the strings that it keeps.
    unsafe {
        let osc = symbol::<*mut c_void>(c"ompi_osc_base_framework")?;
        opal!(c"opal_init_util"(ptr::null_mut() => *mut c_int, ptr::null_mut() => *mut c_void))?;
        opal!(c"mca_base_component_repository_add"(folder.as_ptr() => *const c_char))?;
        opal!(c"mca_base_framework_register"(osc => *mut c_void, REGISTER_ALL => c_int))?;
        opal!(c"mca_base_var_find_by_name"(c"osc".as_ptr() => *const c_char, &mut index => &mut c_int))?;
        opal!(c"mca_base_var_set_value"(
            index => c_int,
            selection.as_ptr() => *const c_char,
            selection.count_bytes() + 1 => usize,
            SOURCE_SET => c_int,
            ptr::null() => *const c_char
        ))?;
        let initialized = initialize();
        // These only give up our references. MPI has its own now.
        opal!(c"mca_base_framework_close"(osc => *mut c_void))?;
        opal!(c"opal_finalize_util"())?;
        Ok(initialized)
    }
}

/// # Safety
/// `F` must be the type of a pointer to Open MPI's `name`.
unsafe fn symbol<F>(name: &CStr) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe { function(libc::RTLD_DEFAULT, name) }
        .ok_or_else(|| ErrorKind::Engine(format!("this Open MPI has no {name:?}")).into())
}

fn check(name: &CStr, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(ErrorKind::Engine(format!("Open MPI's {name:?} returned {code}")).into()),
    }
}
