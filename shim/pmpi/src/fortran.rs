//! Fortran's `MPI_Win_get_attr`, the one call of its bindings that passes through none of C's.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
};

use rsrdma_abi::{Aint, Win, loader};

use crate::{
    attributes::predefined,
    export::{Lazy, missing, next},
    face::preloaded,
};

/// The window, the key, and places for the value, the flag and the code. `mpi_f08` may leave the last out.
type GetAttr = unsafe extern "C" fn(&c_int, &c_int, *mut Aint, *mut c_void, *mut c_int);

/// Python loads a Fortran library outside the search order.
fn original(name: &str) -> *mut c_void {
    next(name)
        .or_else(|| loader::find_definition(name))
        .map_or_else(|| missing(name), NonNull::as_ptr)
}

fn window(handle: c_int) -> Win {
    let library = &preloaded().library;
    // SAFETY: it takes any number.
    let converted = library.fortran_converter("Win").map(|convert| unsafe { convert(handle) });
    Win(library.abi.handle(converted.unwrap_or(handle as usize)))
}

macro_rules! spellings {
    ($($name:literal)*) => {$(
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn get_attr(win: &c_int, key: &c_int, value: *mut Aint, found: *mut c_void, code: *mut c_int) {
                static ORIGINAL: Lazy = Lazy::new();
                // SAFETY: that is the function's declaration. It sets the flag, whose truth only the compiler knows.
                unsafe {
                    ORIGINAL.get::<GetAttr>(|| original($name))(win, key, value, found, code);
                    let key = key.wrapping_sub(preloaded().library.abi.fortran_key_offset);
                    predefined(window(*win), key).inspect(|&(_, ours)| value.write(ours));
                }
            }
        };
    )*};
}

spellings! {
    "mpi_win_get_attr" "mpi_win_get_attr_" "mpi_win_get_attr__" "MPI_WIN_GET_ATTR" "mpi_win_get_attr_f08_"
    "pmpi_win_get_attr" "pmpi_win_get_attr_" "pmpi_win_get_attr__" "PMPI_WIN_GET_ATTR" "pmpi_win_get_attr_f08_"
    "pmpir_win_get_attr_f08_"
}
