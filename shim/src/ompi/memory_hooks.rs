//! Open MPI's hooks on `munmap` and its relatives, which tell registration caches of freed memory.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use super::Library;

/// Called before a range of pages goes away, on the thread that frees it, maybe inside `free`.
pub type ReleaseHook = extern "C" fn(*const c_void, usize, *mut c_void, bool);

/// `OPAL_MEMORY_FREE_SUPPORT` and `OPAL_MEMORY_MUNMAP_SUPPORT`.
const FULL_SUPPORT: c_int = 0b11;

functions! {
    Functions {
        open = mca_base_framework_open(*mut c_void, c_int);
        close = mca_base_framework_close(*mut c_void);
        support = opal_mem_hooks_support_level();
        register = opal_mem_hooks_register_release(ReleaseHook, *mut c_void);
        unregister = opal_mem_hooks_unregister_release(ReleaseHook);
    }
}

impl Library {
    /// The component works without these, so they are resolved only here.
    fn memory_framework(&self) -> Option<(Functions, *mut c_void)> {
        Functions::resolve(self.symbols).ok().zip(self.object("opal_memory_base_framework"))
    }

    /// Has `hook` told of all memory that goes away. False if Open MPI cannot do that.
    pub fn add_release_hook(&self, hook: ReleaseHook) -> bool {
        let Some((calls, framework)) = self.memory_framework() else { return false };
        // SAFETY: the framework counts its users, and the hook is never unloaded.
        unsafe {
            let is_patched = || (calls.support)() & FULL_SUPPORT == FULL_SUPPORT;
            if !is_patched() && ucx_may_have_patched() || (calls.open)(framework, 0) != 0 {
                return false;
            }
            let is_added = is_patched() && (calls.register)(hook, ptr::null_mut()) == 0;
            if !is_added {
                (calls.close)(framework);
            }
            is_added
        }
    }

    /// Undoes a successful [`add_release_hook`](Self::add_release_hook).
    pub fn remove_release_hook(&self, hook: ReleaseHook) {
        if let Some((calls, framework)) = self.memory_framework() {
            // SAFETY: this gives back what `add_release_hook` took.
            unsafe {
                (calls.unregister)(hook);
                (calls.close)(framework);
            }
        }
    }
}

/// Unless Open MPI lends it its hooks, UCX patches `munmap` itself. A second patch would cut its cache off.
fn ucx_may_have_patched() -> bool {
    // SAFETY: this loads nothing, and gives back the reference that it takes.
    unsafe {
        let handle = libc::dlopen(c"libucm.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !handle.is_null() && libc::dlclose(handle) == 0
    }
}
