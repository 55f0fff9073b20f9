//! Lends the process's memory hooks to libfabric's registration cache: Open MPI's, or else UCX's.
//!
//! An Open MPI that is linked to UCX has its hooks from the start, even if it uses UCX for nothing.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{Mutex, OnceLock},
};

use btl_ofi::MemoryHooks;
use libloading::os::unix::{Library, RTLD_LAZY};

use crate::{ompi::library, process::lock};

/// `UCM_EVENT_VM_UNMAPPED` of `ucm/api/ucm.h`, which comes before any pages go away.
const UNMAPPED: c_int = 1 << 17;

#[repr(C)]
struct Unmapped {
    start: *const c_void,
    len: usize,
}

type UcxHandler = extern "C" fn(c_int, &Unmapped, *mut c_void);

static RELEASE: OnceLock<fn(*const c_void, usize)> = OnceLock::new();

/// Held while its hooks are the ones in use.
static UCX: Mutex<Option<Library>> = Mutex::new(None);

#[derive(Debug)]
pub struct ProcessHooks;

impl MemoryHooks for ProcessHooks {
    fn start(&self, release: fn(*const c_void, usize)) -> bool {
        RELEASE.get_or_init(|| release);
        library().add_release_hook(hook)
            || add_ucx_handler().map(|ucx| *lock(&UCX) = Some(ucx)).is_some()
    }

    fn stop(&self) {
        let Some(ucx) = lock(&UCX).take() else { return library().remove_release_hook(hook) };
        type Unset = unsafe extern "C" fn(c_int, UcxHandler, *mut c_void);
        // SAFETY: that is its declaration.
        unsafe {
            _ = ucx
                .get::<Unset>(b"ucm_unset_event_handler")
                .map(|unset| unset(UNMAPPED, ucx_handler, ptr::null_mut()));
        }
    }
}

/// Only if the process has UCX already, and UCX finds that its hooks work.
fn add_ucx_handler() -> Option<Library> {
    type Set = unsafe extern "C" fn(c_int, c_int, UcxHandler, *mut c_void) -> i8;
    // SAFETY: this loads nothing. That is the function's declaration, and the handler is never unloaded.
    unsafe {
        let ucx = Library::open(Some("libucm.so.0"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let status = ucx.get::<Set>(b"ucm_set_event_handler").ok()?(
            UNMAPPED,
            0,
            ucx_handler,
            ptr::null_mut(),
        );
        (status == 0).then_some(ucx)
    }
}

extern "C" fn ucx_handler(_: c_int, event: &Unmapped, _: *mut c_void) {
    hook(event.start, event.len, ptr::null_mut(), false);
}

extern "C" fn hook(start: *const c_void, len: usize, _: *mut c_void, _: bool) {
    if let Some(release) = RELEASE.get() {
        release(start, len);
    }
}
