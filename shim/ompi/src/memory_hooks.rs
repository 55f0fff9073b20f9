//! Open MPI's hooks on `munmap` and its relatives, which tell registration caches of freed memory.

use std::{
    ffi::{OsStr, c_int, c_void},
    fs::File,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    ptr,
};

use rsrdma_abi::{functions, loader};
use rsrdma_shim::ReleaseHook;

use crate::library::OpenMpi;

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

impl OpenMpi {
    /// The component works without these, so they are resolved only here.
    fn memory_framework(&self) -> Option<(Functions, *mut c_void)> {
        Functions::resolve(self.symbols)
            .ok()
            .zip(self.symbols.object("opal_memory_base_framework").ok().map(|found| found.as_ptr()))
    }

    /// Has `hook` told of all memory that goes away. False if Open MPI cannot do that.
    pub fn add_release_hook(&self, hook: ReleaseHook) -> bool {
        let Some((calls, framework)) = self.memory_framework() else { return false };
        // SAFETY: the framework counts its users, and the hook is never unloaded.
        unsafe {
            let are_on = || (calls.support)() & FULL_SUPPORT == FULL_SUPPORT;
            if !are_on() && is_munmap_taken() || (calls.open)(framework, 0) != 0 {
                return false;
            }
            let is_added = are_on() && (calls.register)(hook, ptr::null_mut()) == 0;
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

/// Whether a library such as UCX may have patched `munmap`. A second patch would cut its cache off.
fn is_munmap_taken() -> bool {
    // SAFETY: this loads nothing, and the C library is never unloaded.
    let munmap = unsafe {
        let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlsym(library, c"munmap".as_ptr())
    };
    // SAFETY: code is readable, and a function is longer than the jump that a patch puts at its start.
    munmap.is_null()
        || file_bytes_at(munmap.addr()) != Some(unsafe { munmap.cast::<[u8; 16]>().read() })
}

/// What the file of a loaded library holds for an address.
fn file_bytes_at(address: usize) -> Option<[u8; 16]> {
    let (offset, path) =
        loader::find_map(|object| Some((object.file_offset(address)?, object.path().to_owned())))?;
    let (file, mut bytes) = (File::open(OsStr::from_bytes(path.to_bytes())).ok()?, [0; 16]);
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_shows_as_a_difference_from_the_file() {
        // SAFETY: this is the C library's setting for `getopt`, which nothing in this process calls.
        let setting = unsafe {
            let setting = libc::dlsym(libc::RTLD_DEFAULT, c"opterr".as_ptr()).cast::<c_int>();
            setting.write(7);
            setting
        };
        assert!(file_bytes_at(setting.addr()).unwrap().starts_with(&1i32.to_ne_bytes()));
    }

    #[test]
    fn the_c_librarys_own_munmap_is_free() {
        assert!(!is_munmap_taken());
    }
}
