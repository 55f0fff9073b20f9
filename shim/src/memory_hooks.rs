//! Lends the process's memory hooks to libfabric's registration cache: Open MPI's, or else UCX's.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{Mutex, OnceLock},
};

use btl_ofi::MemoryHooks;

use crate::{ompi::library, process::lock, ucx};

static RELEASE: OnceLock<fn(*const c_void, usize)> = OnceLock::new();

/// Held while its hooks are the ones in use.
static UCX: Mutex<Option<ucx::Handler>> = Mutex::new(None);

#[derive(Debug)]
pub struct ProcessHooks;

impl MemoryHooks for ProcessHooks {
    fn start(&self, release: fn(*const c_void, usize)) -> bool {
        RELEASE.get_or_init(|| release);
        library().add_release_hook(hook)
            || ucx::Handler::set(ucx::UNMAPPED, 0, ucx_handler)
                .map(|ucx| *lock(&UCX) = Some(ucx))
                .is_some()
    }

    fn stop(&self) {
        if lock(&UCX).take().is_none() {
            library().remove_release_hook(hook);
        }
    }
}

extern "C" fn ucx_handler(_: c_int, event: *const c_void, _: *mut c_void) {
    // SAFETY: the handler is set for that event alone.
    let event = unsafe { &*event.cast::<ucx::Unmapped>() };
    hook(event.start, event.len, ptr::null_mut(), false);
}

extern "C" fn hook(start: *const c_void, len: usize, _: *mut c_void, _: bool) {
    if let Some(release) = RELEASE.get() {
        release(start, len);
    }
}
