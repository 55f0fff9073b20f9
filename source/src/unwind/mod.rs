//! The return addresses of the calling thread.

#![allow(unsafe_code, reason = "it reads the stack, and calls the unwinder and the loader")]

#[cfg(target_arch = "x86_64")]
mod x86_64;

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
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

/// Gives `visit` the return addresses from here outwards, for as long as it returns true.
pub(crate) fn walk(mut visit: impl FnMut(usize) -> bool) {
    let mut left = MOST_FRAMES;
    let mut visit = |address| {
        left -= 1;
        visit(address) && left > 0
    };
    #[cfg(target_arch = "x86_64")]
    let Err(reached) = x86_64::walk(&mut visit) else { return };
    #[cfg(not(target_arch = "x86_64"))]
    let reached = 0;
    walk_slowly(reached, &mut visit);
}

/// The same by the system's unwinder, for the frames beyond the one whose stack pointer is `reached`.
fn walk_slowly(mut reached: usize, visit: &mut dyn FnMut(usize) -> bool) {
    type Visitor<'a> = &'a mut dyn FnMut(usize, usize) -> bool;

    unsafe extern "C" fn step(frame: *mut c_void, visitor: *mut c_void) -> c_int {
        const GO_ON: c_int = 0;
        const END_OF_STACK: c_int = 5;
        // SAFETY: the unwinder passes its own frame, and the argument below.
        let goes_on = unsafe {
            (*visitor.cast::<Visitor<'_>>())(_Unwind_GetIP(frame), _Unwind_GetCFA(frame))
        };
        if goes_on { GO_ON } else { END_OF_STACK }
    }

    let mut visitor: Visitor<'_> = &mut |address, stack_pointer| {
        if stack_pointer <= reached {
            return true;
        }
        // Beyond a signal's handler, the stack may be at lower addresses.
        reached = 0;
        address != 0 && visit(address)
    };
    // SAFETY: the argument outlives the walk.
    unsafe { _Unwind_Backtrace(step, (&raw mut visitor).cast()) };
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
