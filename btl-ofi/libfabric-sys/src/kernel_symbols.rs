//! Spares a host without an RDMA device the slowest step of libfabric's start.
//!
//! The verbs provider reads all of the kernel's symbols, up to twice, to learn whether a NIC could reach GPU memory.
//! It does so before it looks for a NIC, whichever provider is wanted. An unreadable list means "no" to it.

use std::{
    ffi::{CStr, c_char},
    fs, io, ptr,
};

use crate::{Library, imports::SharedObject};

/// Hides the list from a library that has not started its providers yet, unless the host has a verbs device.
///
/// The code of this crate must stay loaded from then on.
pub fn hide_kernel_symbols_without_nic(library: &Library) -> io::Result<()> {
    if fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
        return Ok(());
    }
    let replacement = |name: &CStr| (name == c"fopen").then_some(open as *const ());
    // SAFETY: libfabric is never unloaded, and the replacement has the original's type.
    let redirect = |object: &SharedObject| unsafe { object.redirect(replacement) };
    SharedObject::all().iter().filter(|object| object.path == library.path).try_for_each(redirect)
}

unsafe extern "C" fn open(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: the contracts are the same, and `errno` is this thread's.
    unsafe {
        if CStr::from_ptr(path) != c"/proc/kallsyms" {
            return libc::fopen(path, mode);
        }
        libc::__errno_location().write(libc::ENOENT);
    }
    ptr::null_mut()
}
