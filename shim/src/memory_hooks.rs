//! Lends Open MPI's memory hooks to libfabric's registration cache.

#![forbid(unsafe_code)]

use std::{ffi::c_void, sync::OnceLock};

use btl_ofi::MemoryHooks;

use crate::ompi::library;

static RELEASE: OnceLock<fn(*const c_void, usize)> = OnceLock::new();

#[derive(Debug)]
pub struct OpenMpiHooks;

impl MemoryHooks for OpenMpiHooks {
    fn start(&self, release: fn(*const c_void, usize)) -> bool {
        RELEASE.get_or_init(|| release);
        library().add_release_hook(hook)
    }

    fn stop(&self) {
        library().remove_release_hook(hook);
    }
}

extern "C" fn hook(start: *const c_void, len: usize, _: *mut c_void, _: bool) {
    if let Some(release) = RELEASE.get() {
        release(start, len);
    }
}
