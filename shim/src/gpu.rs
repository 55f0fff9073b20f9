//! Recognises CUDA device memory, which the CPU cannot touch, so that a window on it can be refused.
//!
//! It uses the driver only if the application has loaded it, and never initialises it.

use std::{
    ffi::{c_int, c_uint, c_void},
    mem,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use osc_rdma::memory::Span;

use crate::loader;

/// `cuPointerGetAttributes`. It needs no context, and answers zeros for memory that CUDA does not know.
type GetAttributes = unsafe extern "C" fn(c_uint, *const c_int, *const *mut c_uint, u64) -> c_int;

const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8;
const CU_MEMORYTYPE_DEVICE: c_uint = 2;
const CUDA_SUCCESS: c_int = 0;

/// Says why `memory` cannot be in a window, if it is on a GPU. Managed and pinned memory can.
pub fn check_is_host_memory(memory: Span) -> Result<(), String> {
    let (start, len) = (memory.start().addr(), memory.len());
    if len > 0 && driver().is_some_and(|driver| is_device_memory(driver, start)) {
        return Err(format!(
            "the {len} bytes at {start:#x} are GPU memory, and rsrdma serves only host memory"
        ));
    }
    Ok(())
}

fn is_device_memory(get_attributes: GetAttributes, address: usize) -> bool {
    let (mut memory_type, mut is_managed) = (0, 0);
    let attributes = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED];
    let values = [&raw mut memory_type, &raw mut is_managed];
    // SAFETY: each attribute has a place for its value, which is no wider than an `unsigned`.
    let status = unsafe { get_attributes(2, attributes.as_ptr(), values.as_ptr(), address as u64) };
    // The call fails if the driver is not initialised, and then there is no device memory.
    status == CUDA_SUCCESS && memory_type == CU_MEMORYTYPE_DEVICE && is_managed == 0
}

/// The application may load the driver at any time, so each new library means a new search.
fn driver() -> Option<GetAttributes> {
    static DRIVER: OnceLock<GetAttributes> = OnceLock::new();
    static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
    let loads = loader::load_count();
    if SEARCHED_AT.load(Ordering::Acquire) != loads {
        if let Some(found) = find_driver() {
            DRIVER.get_or_init(|| found);
        }
        SEARCHED_AT.store(loads, Ordering::Release);
    }
    DRIVER.get().copied()
}

fn find_driver() -> Option<GetAttributes> {
    let path = loader::find_library("libcuda.so")?;
    // SAFETY: `RTLD_NOLOAD` loads nothing. The handle is never closed, so the function stays valid, and
    // its type is that of `cuda.h`.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
        let function = libc::dlsym(handle, c"cuPointerGetAttributes".as_ptr());
        mem::transmute::<*mut c_void, Option<GetAttributes>>(function)
    }
}
