//! The mpool component: it serves `MPI_Alloc_mem` from memory that the ranks of a host can map.

use std::{
    env,
    ffi::{c_char, c_int},
    ptr::{self, NonNull},
};

use rsrdma_shim::{alloc_mem, fault::contain};

use crate::{
    abi::{self, Header, MpoolComponent, MpoolModule, Versioned},
    library::{self, Series},
};

/// Above Open MPI's own allocator, which has 50.
const PRIORITY: c_int = 60;

/// Open MPI finds this by name.
#[unsafe(export_name = "mca_mpool_rsrdma_component")]
static mut COMPONENT: MpoolComponent = MpoolComponent {
    header: Header::new("opal", Versioned::new("mpool", [3, 0, 0]), register),
    metadata: [0; 9],
    query,
};

static MODULE: MpoolModule =
    MpoolModule { component: &raw const COMPONENT, base: None, alloc, realloc, free, rest: [0; 5] };

/// It declines in silence: the osc component gives the reason.
extern "C" fn register() -> c_int {
    let Ok(Ok(library)) = contain(|| Ok(library::load())) else { return abi::NOT_AVAILABLE };
    if library.series >= Series::V5_0 {
        // SAFETY: Open MPI registers from one thread.
        unsafe { COMPONENT.header.framework.version = [3, 1, 0] };
    } else if library.description.contains("package: Debian") && will_load_psm_twice() {
        // This is our only call before Open MPI's first load.
        btl_ofi::keep_psm_loaded();
    }
    0
}

/// Unless its components are named, Debian's 4.1 tries PSM and drops it. A job on several hosts then loads it
/// again with libfabric.
fn will_load_psm_twice() -> bool {
    env::var_os("OMPI_COMM_WORLD_SIZE") != env::var_os("OMPI_COMM_WORLD_LOCAL_SIZE")
        && ["OMPI_MCA_pml", "OMPI_MCA_mtl"].into_iter().all(|name| env::var_os(name).is_none())
}

unsafe extern "C" fn query(
    hints: *const c_char,
    priority: *mut c_int,
    module: *mut *const MpoolModule,
) -> c_int {
    // Only our osc component gains from shareable memory, so it says whether we serve. Hints ask for a special kind of memory, such as huge pages.
    if !alloc_mem::is_serving() || !hints.is_null() {
        return abi::NOT_AVAILABLE;
    }
    // SAFETY: Open MPI passes places for both.
    unsafe {
        priority.write(PRIORITY);
        module.write(&MODULE);
    }
    0
}

/// After a null, Open MPI falls back to `malloc`.
extern "C" fn alloc(_: *const MpoolModule, size: usize, align: usize, _flags: u32) -> *mut u8 {
    alloc_mem::allocate(size, align).map_or(ptr::null_mut(), NonNull::as_ptr)
}

/// MPI has no call that gets here, and the old memory stays valid after a null.
extern "C" fn realloc(_: *const MpoolModule, _start: *mut u8, _size: usize) -> *mut u8 {
    ptr::null_mut()
}

unsafe extern "C" fn free(_: *const MpoolModule, start: *mut u8) {
    // SAFETY: Open MPI passes only what `alloc` returned, when the application frees it.
    NonNull::new(start).map(|start| unsafe { alloc_mem::free(start) });
}
