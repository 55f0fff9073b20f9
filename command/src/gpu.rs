//! Memory on a GPU, for `bench` and `info`. The CUDA driver is loaded at the first use.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
    sync::OnceLock,
};

use libloading::Library;

/// The driver, with a context that is current on the thread that opened it.
pub struct Gpu(Library);

/// Calls a function of the driver. Its parameters must have the types that are given.
macro_rules! call {
    ($gpu:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        match $gpu.0.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes()) {
            Ok(function) => $gpu.check(stringify!($name), function($($argument),*)),
            Err(missing) => Err(missing.to_string()),
        }
    };
}

static OPENED: OnceLock<Result<Gpu, String>> = OnceLock::new();

impl Gpu {
    /// Ranks take the host's GPUs in turn.
    pub fn open(rank: c_int) -> Result<&'static Self, String> {
        // SAFETY: these are the driver's functions, and each writes only what it is given.
        let open = || unsafe {
            let gpu = Self(Library::new("libcuda.so.1").map_err(|cause| cause.to_string())?);
            let (mut count, mut device, mut context) = (0, 0, ptr::null_mut());
            call!(gpu, cuInit(0 => u32))?;
            call!(gpu, cuDeviceGetCount(&mut count => *mut c_int))?;
            call!(gpu, cuDeviceGet(&mut device => *mut c_int, rank % count.max(1) => c_int))?;
            call!(gpu, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, device => c_int))?;
            call!(gpu, cuCtxSetCurrent(context => *mut c_void))?;
            Ok(gpu)
        };
        OPENED.get_or_init(open).as_ref().map_err(|cause| format!("cannot use a GPU: {cause}"))
    }

    fn check(&self, call: &str, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: on success, the text is a static string.
        let text = unsafe {
            let describe = self.0.get::<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>(
                b"cuGetErrorString",
            );
            let is_known = describe.is_ok_and(|describe| describe(code, &mut text) == 0);
            if is_known { CStr::from_ptr(text) } else { c"an unknown error" }
        };
        Err(format!("{call}: {}", text.to_string_lossy()))
    }

    pub fn allocate(&'static self, len: usize) -> Result<GpuMemory, String> {
        let mut start = ptr::null_mut();
        // SAFETY: it writes only the pointer.
        unsafe { call!(self, cuMemAlloc_v2(&mut start => *mut *mut c_void, len.max(1) => usize)) }?;
        Ok(GpuMemory { gpu: self, start })
    }
}

/// Uninitialised memory from `cuMemAlloc`.
pub struct GpuMemory {
    gpu: &'static Gpu,
    pub start: *mut c_void,
}

impl GpuMemory {
    /// Copies between this memory and the host's, in either direction, and waits for the end.
    ///
    /// # Safety
    /// Both must have `len` bytes.
    pub unsafe fn copy(&self, to: *mut c_void, from: *const c_void, len: usize) {
        // SAFETY: the caller's promise.
        let copied = unsafe {
            call!(self.gpu, cuMemcpy(to => *mut c_void, from => *const c_void, len => usize))
                .and_then(|()| call!(self.gpu, cuStreamSynchronize(ptr::null_mut() => *mut c_void)))
        };
        copied.unwrap_or_else(|cause| panic!("{cause}"));
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        // SAFETY: allocated in `allocate`. It fails only on a context that has failed before.
        let _ = unsafe { call!(self.gpu, cuMemFree_v2(self.start => *mut c_void)) };
    }
}
