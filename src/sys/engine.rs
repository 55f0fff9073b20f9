//! The calls that this project's Open MPI component adds to MPI, as `include/rsrdma.h` declares them.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::transmute_copy,
    sync::OnceLock,
};

use mpi_sys::{MPI_Aint, MPI_Count, MPI_Datatype, MPI_Op, MPI_Win};

use crate::Rank;

/// The number of notification counters that the engine keeps for each rank of a window.
pub const COUNTERS: usize = 64;

/// The component's entry points.
pub struct Engine {
    win_path: unsafe extern "C" fn(MPI_Win, Rank) -> *const c_char,
    pub put_notify: unsafe extern "C" fn(
        *const c_void,
        MPI_Count,
        MPI_Datatype,
        Rank,
        MPI_Aint,
        MPI_Count,
        MPI_Datatype,
        c_int,
        MPI_Win,
    ) -> c_int,
    pub accumulate_notify: unsafe extern "C" fn(
        *const c_void,
        MPI_Count,
        MPI_Datatype,
        Rank,
        MPI_Aint,
        MPI_Count,
        MPI_Datatype,
        MPI_Op,
        c_int,
        MPI_Win,
    ) -> c_int,
    pub notify_read: unsafe extern "C" fn(MPI_Win, c_int, *mut u64) -> c_int,
    pub notify_wait: unsafe extern "C" fn(MPI_Win, c_int, u64, *mut u64) -> c_int,
}

impl Engine {
    /// The engine, if it serves `window`.
    ///
    /// # Safety
    /// `window` must be live.
    pub unsafe fn serving(window: MPI_Win) -> Option<&'static Self> {
        // Open MPI has loaded its osc components by the time that the first window exists.
        static LOADED: OnceLock<Option<Engine>> = OnceLock::new();
        let engine = LOADED.get_or_init(Self::find).as_ref()?;
        // SAFETY: the window is live, and every window has a rank 0.
        unsafe { engine.path(window, 0) }.map(|_| engine)
    }

    /// How the engine reaches `rank`, if it serves `window`.
    ///
    /// # Safety
    /// `window` must be live.
    pub unsafe fn path(&self, window: MPI_Win, rank: Rank) -> Option<&'static str> {
        // SAFETY: the answer is null or a literal of the component, which is never unloaded.
        unsafe {
            let path = (self.win_path)(window, rank);
            (!path.is_null()).then(|| CStr::from_ptr(path))?.to_str().ok()
        }
    }

    /// Looks for the component among the libraries that are loaded, and keeps it loaded.
    fn find() -> Option<Self> {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: `RTLD_NOLOAD` runs no code, and each field has the type of its symbol.
        unsafe {
            let library = libc::dlopen(c"mca_osc_rsrdma.so".as_ptr(), flags);
            if library.is_null() {
                return None;
            }
            Some(Self {
                win_path: function(library, c"rsrdma_win_path")?,
                put_notify: function(library, c"rsrdma_put_notify")?,
                accumulate_notify: function(library, c"rsrdma_accumulate_notify")?,
                notify_read: function(library, c"rsrdma_notify_read")?,
                notify_wait: function(library, c"rsrdma_notify_wait")?,
            })
        }
    }
}

/// # Safety
/// `library` must be open, and `F` the type of a pointer to its function `name`.
pub(super) unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}
