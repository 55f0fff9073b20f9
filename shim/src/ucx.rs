//! UCX's memory hooks, as `ucm/api/ucm.h` declares them.
//!
//! An MPI library that is linked to UCX has them from the start, even if it uses UCX for nothing.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use libloading::os::unix::{Library, RTLD_LAZY};

pub const MMAP: c_int = 1 << 0;
pub const MUNMAP: c_int = 1 << 1;
pub const MREMAP: c_int = 1 << 2;
pub const MADVISE: c_int = 1 << 6;

/// It comes before any pages go away, with an [`Unmapped`].
pub const UNMAPPED: c_int = 1 << 17;

/// The call itself has the priority zero.
pub const BEFORE_THE_CALL: c_int = -1;

#[repr(C)]
pub struct Unmapped {
    pub start: *const c_void,
    pub len: usize,
}

/// How the events of the four calls start.
#[repr(C)]
pub struct Call {
    _result: usize,
    pub start: *const c_void,
    pub len: usize,
    /// The advice of `madvise`, or the protection and flags of `mmap`.
    pub ints: [c_int; 2],
}

/// Takes the kind of event, the event, and a null.
type Function = extern "C" fn(c_int, *const c_void, *mut c_void);

/// Has a function called until it is dropped.
pub struct Handler {
    ucx: Library,
    events: c_int,
    function: Function,
}

impl Handler {
    /// Only if the process has UCX already, and UCX finds that its hooks work.
    pub fn set(events: c_int, priority: c_int, function: Function) -> Option<Self> {
        type Set = unsafe extern "C" fn(c_int, c_int, Function, *mut c_void) -> i8;
        // SAFETY: this loads nothing. That is the function's declaration, and ours is never unloaded.
        unsafe {
            let ucx = Library::open(Some("libucm.so.0"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            let set = ucx.get::<Set>(b"ucm_set_event_handler").ok()?;
            let status = set(events, priority, function, ptr::null_mut());
            (status == 0).then(|| Self { ucx, events, function })
        }
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        type Unset = unsafe extern "C" fn(c_int, Function, *mut c_void);
        // SAFETY: that is its declaration.
        unsafe {
            if let Ok(unset) = self.ucx.get::<Unset>(b"ucm_unset_event_handler") {
                unset(self.events, self.function, ptr::null_mut());
            }
        }
    }
}
