//! What `include/rsrdma.f90` needs beyond the functions of the header.

use std::{ffi::c_int, sync::OnceLock};

use rsrdma_abi::Library;

type Convert = unsafe extern "C" fn(c_int) -> usize;

/// C's handle for a window, a datatype or an operation, by `kind`. A face may not have installed itself yet.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_handle_from_fortran(kind: c_int, handle: c_int) -> usize {
    static CONVERTERS: OnceLock<[Option<Convert>; 3]> = OnceLock::new();
    let converters = CONVERTERS.get_or_init(|| {
        let library = Library::find().ok();
        ["Win", "Type", "Op"].map(|kind| library.as_ref()?.fortran_converter(kind))
    });
    let convert = converters.get(kind as usize).copied().flatten();
    // SAFETY: it takes any number.
    convert.map_or(handle as usize, |convert| unsafe { convert(handle) })
}
