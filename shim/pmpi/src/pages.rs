//! Stands before the C library's calls that drop, move or replace pages, so that shareable memory can pass for `malloc`'s.
//!
//! It rebinds the imports of the loaded objects. Exporting these functions would mislead UCX and libfabric, which
//! would patch ours in place of the C library's. It does not see that library's own calls, such as those of
//! `free`, and so is no help to a registration cache.

use std::{
    ffi::{CStr, c_int, c_void},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rsrdma_abi::loader;
use rsrdma_shim::{lock, page_watch::Change};

use crate::imports;

static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// False if an object's imports cannot be changed.
pub fn start() -> bool {
    IS_WATCHING.store(true, Relaxed);
    cover_new_objects()
}

/// Watches the objects that have been loaded since the last call too.
pub fn cover_new_objects() -> bool {
    static LOADS_SEEN: Mutex<u64> = Mutex::new(0);
    if !IS_WATCHING.load(Relaxed) {
        return false;
    }
    let (loads, mut seen) = (loader::load_count(), lock(&LOADS_SEEN));
    // SAFETY: each replacement has its original's declaration, and calls it.
    std::mem::replace(&mut *seen, loads) == loads || unsafe { imports::rebind(replacement) }.is_ok()
}

fn replacement(name: &CStr) -> Option<*const ()> {
    let (ours, original) = match name.to_bytes() {
        b"madvise" => (madvise as *const (), libc::madvise as *const ()),
        b"munmap" => (munmap as _, libc::munmap as _),
        b"mremap" => (mremap as _, libc::mremap as _),
        b"mmap" | b"mmap64" => (mmap as _, libc::mmap as _),
        _ => return None,
    };
    // An executable at a fixed address that takes the function's address lends us its own import, which has to stay.
    (!loader::file_at(original.addr())?.is_empty()).then_some(ours)
}

macro_rules! replacements {
    ($($name:ident($start:ident, $len:ident $(, $argument:ident: $type:ty)*) -> $answer:ty, $change:ident if $applies:expr;)*) => {$(
        unsafe extern "C" fn $name($start: *mut c_void, $len: usize $(, $argument: $type)*) -> $answer {
            // SAFETY: the program is making this call.
            unsafe {
                if $applies {
                    Change::$change.prepare($start, $len);
                }
                libc::$name($start, $len $(, $argument)*)
            }
        }
    )*};
}

replacements! {
    madvise(start, len, advice: c_int) -> c_int, Drop if advice == libc::MADV_DONTNEED;
    munmap(start, len) -> c_int, Replace if true;
    // Its last argument is variadic, and so lies where a fixed one would.
    mremap(start, len, new_len: usize, flags: c_int, place: *mut c_void) -> *mut c_void, Move if true;
    mmap(start, len, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut c_void, Replace if flags & libc::MAP_FIXED != 0;
}
