//! The calls that this project's Open MPI component adds to MPI, as `include/rsrdma.h` declares them.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::transmute_copy,
    sync::OnceLock,
};

use mpi_sys::{MPI_Aint, MPI_Count, MPI_Datatype, MPI_Op, MPI_Request, MPI_Win};

use crate::Rank;

/// How many notification counters each rank has in a new window, and how many it may ask for.
pub const FIRST_COUNTERS: usize = 64;
pub const MAX_COUNTERS: usize = 128;

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Kind {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
}

/// A count of a datatype, at an address or a displacement.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Elements<Start>(pub Start, pub MPI_Count, pub MPI_Datatype);

/// An operation with a notification. What its kind does not use may be anything.
#[repr(C)]
pub struct Notified {
    pub kind: Kind,
    pub rank: Rank,
    pub counter: c_int,
    pub origin: Elements<*mut c_void>,
    pub result: Elements<*mut c_void>,
    pub target: Elements<MPI_Aint>,
    pub op: MPI_Op,
}

/// An operation on many rows, each at a rank and a displacement.
#[repr(C)]
pub struct Indexed {
    pub kind: Kind,
    pub flags: c_int,
    pub origin: *const c_void,
    pub result: *mut c_void,
    pub ranks: *const Rank,
    pub displacements: *const MPI_Aint,
    pub count: MPI_Count,
    pub width: MPI_Count,
    pub datatype: MPI_Datatype,
    pub op: Aligned<MPI_Op>,
}

/// Some MPIs' handles have four bytes.
#[repr(C, align(8))]
pub struct Aligned<Handle>(pub Handle);

/// The component's entry points.
pub struct Engine {
    win_path: unsafe extern "C" fn(MPI_Win, Rank) -> *const c_char,
    pub indexed: unsafe extern "C" fn(&Indexed, MPI_Win) -> c_int,
    pub notified: unsafe extern "C" fn(&Notified, MPI_Win) -> c_int,
    pub notified_with_request: unsafe extern "C" fn(&Notified, MPI_Win, &mut MPI_Request) -> c_int,
    pub set_counters: unsafe extern "C" fn(MPI_Win, c_int) -> c_int,
    pub notify_reset: unsafe extern "C" fn(MPI_Win, c_int, *mut u64) -> c_int,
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
            let loaded = [c"librsrdma.so", c"mca_osc_rsrdma.so"]
                .map(|name| libc::dlopen(name.as_ptr(), flags));
            let library = loaded.into_iter().find(|library| !library.is_null())?;
            Some(Self {
                win_path: function(library, c"rsrdma_win_path")?,
                indexed: function(library, c"rsrdma_indexed")?,
                notified: function(library, c"rsrdma_notified")?,
                notified_with_request: function(library, c"rsrdma_notified_with_request")?,
                set_counters: function(library, c"rsrdma_set_counters")?,
                notify_reset: function(library, c"rsrdma_notify_reset")?,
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
