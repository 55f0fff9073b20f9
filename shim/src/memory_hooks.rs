//! Lends the process's memory hooks to the caches of addresses: the library's, or else UCX's.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{Mutex, OnceLock},
};

use btl_ofi::MemoryHooks;

use crate::{face::face, mutex::lock, ucx};

type Release = fn(*const c_void, usize);

/// The caches: libfabric's of registrations, and ours of what is not on a GPU.
pub const FABRIC: usize = 0;
pub const GPU: usize = 1;

static RELEASE: [OnceLock<Release>; 2] = [const { OnceLock::new() }; _];

/// Held while its hooks are the ones in use.
static UCX: [Mutex<Option<ucx::Handler>>; 2] = [const { Mutex::new(None) }; _];

/// Hooks are told apart by their functions, so each cache has its own.
#[derive(Debug)]
pub struct ProcessHooks<const CACHE: usize>;

impl<const CACHE: usize> MemoryHooks for ProcessHooks<CACHE> {
    fn start(&self, release: fn(*const c_void, usize)) -> bool {
        RELEASE[CACHE].get_or_init(|| release);
        face().add_release_hook(hook::<CACHE>)
            || ucx::Handler::set(ucx::UNMAPPED, 0, ucx_handler::<CACHE>)
                .map(|ucx| *lock(&UCX[CACHE]) = Some(ucx))
                .is_some()
    }

    fn stop(&self) {
        if lock(&UCX[CACHE]).take().is_none() {
            face().remove_release_hook(hook::<CACHE>);
        }
    }
}

extern "C" fn ucx_handler<const CACHE: usize>(_: c_int, event: *const c_void, _: *mut c_void) {
    // SAFETY: the handler is set for that event alone.
    let event = unsafe { &*event.cast::<ucx::Unmapped>() };
    hook::<CACHE>(event.start, event.len, ptr::null_mut(), false);
}

extern "C" fn hook<const CACHE: usize>(start: *const c_void, len: usize, _: *mut c_void, _: bool) {
    if let Some(release) = RELEASE[CACHE].get() {
        release(start, len);
    }
}
