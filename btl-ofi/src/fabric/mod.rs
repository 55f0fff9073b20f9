//! libfabric's objects as Rust values. Every call into the library is made below this module.
//!
//! One that may open a descriptor, as any may that connects or makes progress, goes through
//! [`sys::on_our_behalf`].

mod info;
mod mr_cache;
mod rail;
mod request;
mod warm_up;

use std::{
    ffi::{CStr, c_char, c_int},
    path::Path,
    ptr,
    sync::{Mutex, PoisonError},
};

pub use info::{Atomics, Demands, Info, Modes, providers};
use libfabric_sys::{self as sys, Library};
pub use mr_cache::Monitor;
use osc_rdma::btl::BtlError;
pub use rail::{Access, Completion, Descriptor, Fault, MemoryRegion, Rail};
pub use request::{AtomicCall, Context, Local, Remote, Request};

static LIBRARY: Mutex<Option<&'static Library>> = Mutex::new(None);

/// The process's libfabric, loaded on first use. A failure is not remembered, since its cause may be
/// temporary, such as a lack of file descriptors.
pub fn library(directory: Option<&Path>) -> Result<&'static Library, BtlError> {
    let mut loaded = LIBRARY.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(library) = *loaded {
        return Ok(library);
    }
    let library = Library::load(directory)
        .map_err(|cause| BtlError::Failed(format!("cannot load libfabric: {cause}")))?;
    if let Err(cause) = sys::hide_kernel_symbols_without_nic(&library) {
        tracing::info!("libfabric will start slowly: {cause}");
    }
    // The first query makes libfabric load its providers, and the libraries that they need.
    sys::keeping_signal_handlers(|| providers(&library));
    if let Err(cause) = sys::keep_descriptors_from_children(&library) {
        tracing::warn!("child processes will inherit libfabric's sockets: {cause}");
    }
    Ok(loaded.insert(Box::leak(Box::new(library))))
}

/// Turns a return value other than zero into libfabric's words for it. efa returns some errors unnegated.
fn check(library: &Library, call: &str, code: c_int) -> Result<(), BtlError> {
    match code {
        0 => Ok(()),
        _ => Err(BtlError::Failed(format!("{call}: {}", library.describe(code)))),
    }
}

/// # Safety
/// `string` must be null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into()
}

/// An open libfabric object, closed on drop. Each `T` starts with a `fid`.
struct Object<T>(*mut T);

// SAFETY: under `FI_THREAD_DOMAIN` any thread may use an object, one at a time. All the objects of a
// domain belong to one transport, which is not `Sync`.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    /// Keeps the object that `open` stores through its argument.
    fn open(
        library: &Library,
        call: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, BtlError> {
        let mut object = ptr::null_mut();
        check(library, call, sys::on_our_behalf(|| open(&mut object)))?;
        match object.is_null() {
            true => Err(BtlError::Failed(format!("{call} gave no object"))),
            false => Ok(Self(object)),
        }
    }

    fn fid(&self) -> *mut sys::fid {
        self.0.cast()
    }

    /// Closes it, unless something is still bound to it.
    fn close(&mut self) {
        // SAFETY: a pointer that is not null is an open object.
        if !self.0.is_null() && unsafe { sys::fi_close(self.fid()) } == 0 {
            self.0 = ptr::null_mut();
        }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_takes_both_zero_and_a_pointer() {
        let library = library(None).unwrap();
        let cause = |code| Object::<sys::fid>::open(library, "fi_domain", |_| code).err().unwrap();
        assert_eq!(cause(sys::FI_ENOSYS), cause(-sys::FI_ENOSYS));
        assert_eq!(cause(0).to_string(), "fi_domain gave no object");
    }
}
