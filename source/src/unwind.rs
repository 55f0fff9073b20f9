//! The return addresses of the calling thread.

#![allow(unsafe_code, reason = "it calls the unwinder and the loader")]

use std::{
    ffi::{CStr, c_int, c_void},
    mem::MaybeUninit,
    ptr,
};

/// No walk goes further.
const MOST_FRAMES: usize = 48;

// The unwinder that Rust's own panics use. Unlike `backtrace`, it can stop early.
unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Gives `visit` the return addresses from here outwards, for as long as it returns true.
pub(crate) fn walk<F: FnMut(usize) -> bool>(visit: F) {
    unsafe extern "C" fn step<F: FnMut(usize) -> bool>(
        frame: *mut c_void,
        state: *mut c_void,
    ) -> c_int {
        const GO_ON: c_int = 0;
        const END_OF_STACK: c_int = 5;
        // SAFETY: the unwinder passes its own frame, and the argument below.
        let ((visit, left), address) =
            unsafe { (&mut *state.cast::<(F, usize)>(), _Unwind_GetIP(frame)) };
        *left -= 1;
        if address != 0 && visit(address) && *left > 0 { GO_ON } else { END_OF_STACK }
    }
    // SAFETY: the argument outlives the walk.
    unsafe { _Unwind_Backtrace(step::<F>, ptr::from_mut(&mut (visit, MOST_FRAMES)).cast()) };
}

/// Gives `pick` the names of the exported functions that this thread is in, from here outwards.
pub fn find_exported_caller<T>(mut pick: impl FnMut(&str) -> Option<T>) -> Option<T> {
    let mut addresses = Vec::new();
    walk(|address| {
        addresses.push(address);
        true
    });
    addresses.into_iter().find_map(|address| {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: it fills the record, whose name is null or a string of an object that is on the stack.
        pick(unsafe {
            libc::dladdr(ptr::without_provenance(address), info.as_mut_ptr());
            let name = info.assume_init().dli_sname;
            (!name.is_null()).then(|| CStr::from_ptr(name))?.to_str().ok()?
        })
    })
}
