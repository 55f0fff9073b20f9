//! Gives libfabric's registration cache the MPI library's memory hooks as its monitor.
//!
//! The cache has to hear of every page that goes away. libfabric's own monitor patches `munmap` and its
//! relatives over Open MPI's patches, so that Open MPI's caches go stale. So we import a monitor that
//! passes Open MPI's notices on, as Open MPI 5 does for its own OFI components. libfabric starts it with
//! the first domain that has a cache, and stops it with the last. If it cannot start, they have none.
//!
//! The import is refused if Open MPI has made its own, or if another monitor runs already. The cache then
//! works with that one.

use std::{
    env,
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
    },
};

use libfabric_sys::{self as sys, Library, Version};

use super::Object;
use crate::{MemoryHooks, releases::Releases};

/// The version that introduced the `mr_cache` object.
const INTERFACE: Version = Version::new(1, 13);

static OPERATIONS: sys::fi_ops_mem_monitor = sys::fi_ops_mem_monitor {
    size: size_of::<sys::fi_ops_mem_monitor>(),
    start: Some(start),
    stop: Some(stop),
    subscribe: Some(subscribe),
    unsubscribe: Some(unsubscribe),
    valid: Some(is_valid),
};

static HOOKS: OnceLock<&dyn MemoryHooks> = OnceLock::new();
/// It is static, since a hook may be running on any thread when it is closed.
// SAFETY: it consists of numbers and pointers.
static mut STORAGE: sys::fid_mem_monitor = unsafe { std::mem::zeroed() };
/// That one, while it is imported.
static MONITOR: AtomicPtr<sys::fid_mem_monitor> = AtomicPtr::new(ptr::null_mut());
static IS_STARTED: AtomicBool = AtomicBool::new(false);
/// Keeps the hooks on while it is started.
static RELEASES: Mutex<Option<Releases>> = Mutex::new(None);
/// The number of [`Monitor`]s.
static USERS: Mutex<usize> = Mutex::new(0);

/// Keeps the monitor imported. It must outlive the domains that are opened after it.
pub struct Monitor(());

impl Monitor {
    /// Imports the monitor, unless it is there or the user has chosen one.
    pub fn import(library: &Library, hooks: Option<&'static dyn MemoryHooks>) -> Self {
        let mut users = USERS.lock().unwrap_or_else(PoisonError::into_inner);
        *users += 1;
        if let Some(hooks) = hooks {
            HOOKS.get_or_init(|| hooks);
        }
        if *users > 1
            || !MONITOR.load(SeqCst).is_null()
            || env::var_os("FI_MR_CACHE_MONITOR").is_some()
        {
            return Self(());
        }
        let (monitor, none) = (&raw mut STORAGE, ptr::null_mut());
        // SAFETY: libfabric does not have the monitor, and the lock keeps other importers out.
        unsafe {
            (*monitor).export_ops = ptr::from_ref(&OPERATIONS).cast_mut();
            (*monitor).fid.fclass = sys::FI_CLASS_MEM_MONITOR as usize;
            let cache = Object::open(library, "fi_open", |out| {
                (library.open)(INTERFACE.0, c"mr_cache".as_ptr(), none, 0, 0, out, none)
            });
            if cache.is_ok_and(|cache| sys::fi_import_fid(cache.fid(), monitor.cast(), 0) == 0) {
                MONITOR.store(monitor, SeqCst);
            }
        }
        Self(())
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let mut users = USERS.lock().unwrap_or_else(PoisonError::into_inner);
        *users -= 1;
        if *users > 0 {
            return;
        }
        // Some other library's domain still uses the monitor, but the hooks end with MPI. Its cache
        // finds no entry valid from now on.
        if IS_STARTED.load(SeqCst) {
            return stop(ptr::null_mut());
        }
        let monitor = MONITOR.swap(ptr::null_mut(), SeqCst);
        if !monitor.is_null() {
            // SAFETY: it was imported, and no cache uses it.
            unsafe { sys::fi_close(monitor.cast()) };
        }
    }
}

extern "C" fn start(_: *mut sys::fid_mem_monitor) -> c_int {
    Releases::forward_to(release);
    let releases = HOOKS.get().and_then(|&hooks| Releases::watch(hooks));
    let is_started = releases.is_some();
    *RELEASES.lock().unwrap_or_else(PoisonError::into_inner) = releases;
    IS_STARTED.store(is_started, SeqCst);
    tracing::info!("libfabric's registration cache is {}", if is_started { "on" } else { "off" });
    if is_started { 0 } else { -sys::FI_ENOSYS }
}

extern "C" fn stop(_: *mut sys::fid_mem_monitor) {
    IS_STARTED.store(false, SeqCst);
    RELEASES.lock().unwrap_or_else(PoisonError::into_inner).take();
}

fn release(start: *const c_void, len: usize) {
    if !IS_STARTED.load(SeqCst) {
        return;
    }
    let monitor = MONITOR.load(SeqCst);
    // SAFETY: the monitor is static, and libfabric filled in its `import_ops` when it took it.
    unsafe {
        if let Some(notify) = monitor.as_ref().and_then(|monitor| (*monitor.import_ops).notify) {
            notify(monitor, start, len);
        }
    }
}

/// The hooks report every range, so there is nothing to subscribe to.
extern "C" fn subscribe(_: *mut sys::fid_mem_monitor, _: *const c_void, _: usize) -> c_int {
    0
}

extern "C" fn unsubscribe(_: *mut sys::fid_mem_monitor, _: *const c_void, _: usize) {}

extern "C" fn is_valid(_: *mut sys::fid_mem_monitor, _: *const c_void, _: usize) -> bool {
    IS_STARTED.load(SeqCst)
}
