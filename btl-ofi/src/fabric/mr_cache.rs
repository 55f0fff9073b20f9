//! Keeps libfabric's registration cache from starting on our account.
//!
//! The cache needs a memory monitor. The default one patches `munmap` and its relatives over Open MPI's
//! own patches, so that Open MPI's caches go stale. `FI_MR_CACHE_MAX_COUNT=0` would prevent that, but a
//! library must not change the environment of a process that may have threads.
//!
//! So this module imports a monitor and closes it again. libfabric then has no default monitor, and
//! domains open without a cache. Open MPI 5 leaves the same state when it closes its OFI components.
//!
//! The import is refused if Open MPI has exported its own hooks, or if a monitor runs already. The cache
//! then stays on, with a monitor that works, and the transport is correct with it too.

use std::{env, ptr};

use libfabric_sys::{self as sys, Library, Version};

use super::Object;

/// A user who sets one of these has chosen how libfabric caches.
const USER_SETTINGS: [&str; 2] = ["FI_MR_CACHE_MAX_COUNT", "FI_MR_CACHE_MONITOR"];

/// The version that introduced the `mr_cache` object.
const INTERFACE: Version = Version::new(1, 13);

/// Turns the cache off for the domains that are opened from now on, unless it is in use or configured.
pub(super) fn disable(library: &Library) {
    if USER_SETTINGS.iter().any(|name| env::var_os(name).is_some()) {
        return;
    }
    let mut operations = sys::fi_ops_mem_monitor {
        size: size_of::<sys::fi_ops_mem_monitor>(),
        start: Some(refuse_to_start),
        ..Default::default()
    };
    let mut monitor = sys::fid_mem_monitor { export_ops: &mut operations, ..Default::default() };
    monitor.fid.fclass = sys::FI_CLASS_MEM_MONITOR as usize;
    let (monitor, none) = ((&raw mut monitor).cast(), ptr::null_mut());
    // SAFETY: libfabric forgets the monitor when it is closed, which is before it goes out of scope.
    // Its other operations are called only after a successful `start`.
    unsafe {
        let cache = Object::open(library, "fi_open", |out| {
            (library.open)(INTERFACE.0, c"mr_cache".as_ptr(), none, 0, 0, out, none)
        });
        if cache.is_ok_and(|cache| sys::fi_import_fid(cache.fid(), monitor, 0) == 0) {
            sys::fi_close(monitor);
            tracing::debug!("turned libfabric's registration cache off");
        }
    }
}

extern "C" fn refuse_to_start(_: *mut sys::fid_mem_monitor) -> libc::c_int {
    -sys::FI_ENOSYS
}
