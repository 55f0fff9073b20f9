//! The functions of `libcuda.so.1` that this crate calls. Those that it cannot do without date from CUDA 11.7
//! or before.
//!
//! While a thread of the application is in a blocking copy or frees memory, the driver makes nearly all calls
//! on its context wait, look-ups included, until the kernels before that call have ended.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    ptr,
};

use bytemuck::{Pod, Zeroable};
use libloading::Library;
use osc_rdma::memory::{DeviceError, Span};

pub(crate) type Result<T> = std::result::Result<T, DeviceError>;

/// A `CUresult`.
pub(crate) type Status = c_int;
pub(crate) const SUCCESS: Status = 0;
pub(crate) const NOT_READY: Status = 600;

pub(crate) const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;

/// Such a stream does not wait for the application's default stream.
pub(crate) const NON_BLOCKING: c_uint = 1;

/// In any other capture mode, our calls would spoil a graph that the application is capturing.
const RELAXED: c_int = 2;

/// A context, module, function, stream or physical allocation. Any thread may use it.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

impl Handle {
    pub(crate) const NULL: Self = Self(0);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct IpcHandle([u8; 64]);

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access([c_int; 3]);

impl Access {
    pub(crate) fn read_and_write(device: c_int) -> Self {
        const ON_DEVICE: c_int = 1;
        const READ_AND_WRITE: c_int = 3;
        Self([ON_DEVICE, device, READ_AND_WRITE])
    }
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig<'a> {
    pub(crate) blocks: [c_uint; 3],
    pub(crate) threads: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) stream: Handle,
    pub(crate) attribute: &'a LaunchAttribute,
    pub(crate) attributes: c_uint,
}

/// A `CUlaunchAttribute`: its name, and a union of 64 bytes.
#[repr(C)]
pub(crate) struct LaunchAttribute(pub(crate) u64, pub(crate) [u64; 8]);

pub(crate) type Uuid = [u8; 16];

/// What the driver knows of an address in the memory of a GPU, which may be managed.
#[derive(Clone, Copy)]
pub(crate) struct DeviceMemory {
    pub(crate) device: c_int,
    /// Null for pools and `cuMemCreate`, whose memory belongs to no context.
    pub(crate) context: Handle,
    /// As [`Driver::allocation_id`] gives it.
    pub(crate) id: u64,
    /// `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`.
    pub(crate) has_blocking_copies: bool,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)* [newer] $($newer:ident($($its_argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub(crate) $newer: Option<unsafe extern "C" fn($($its_argument),*) -> Status>,)*
        }

        impl Driver {
            /// Loads the driver, or takes it if it is loaded. It is neither initialised nor ever unloaded.
            pub(crate) fn load(path: &OsStr) -> Result<Self> {
                let failure = |cause| DeviceError(format!("cannot load the CUDA driver: {cause}"));
                // SAFETY: the driver's constructors are harmless, and these are the types of `cuda.h`.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new(path).map_err(failure)?);
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).map_err(failure)?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|found| *found),)*
                    })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(&mut c_int);
    cuGetErrorString(Status, &mut *const c_char);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut u64, usize);
    cuPointerSetAttribute(&c_int, c_int, usize);
    cuThreadExchangeStreamCaptureMode(&mut c_int);

    cuDeviceGetCount(&mut c_int);
    cuDeviceGet(&mut c_int, c_int);
    cuDeviceGetAttribute(&mut c_int, c_int, c_int);
    cuDeviceGetName(*mut u8, c_int, c_int);
    cuDeviceGetUuid(&mut Uuid, c_int);
    cuDeviceGetPCIBusId(*mut u8, c_int, c_int);
    cuDeviceGetP2PAttribute(&mut c_int, c_int, c_int, c_int);
    cuDeviceTotalMem_v2(&mut usize, c_int);
    cuDevicePrimaryCtxGetState(c_int, &mut c_uint, &mut c_int);
    cuDevicePrimaryCtxRetain(&mut Handle, c_int);

    cuCtxCreate_v2(&mut Handle, c_uint, c_int);
    cuCtxDestroy_v2(Handle);
    cuCtxGetCurrent(&mut Handle);
    cuCtxGetDevice(&mut c_int);
    cuCtxGetFlags(&mut c_uint);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(&mut Handle);
    cuCtxGetStreamPriorityRange(&mut c_int, &mut c_int);

    cuModuleLoadData(&mut Handle, *const u8);
    cuModuleGetFunction(&mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuStreamCreateWithPriority(&mut Handle, c_uint, c_int);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamIsCapturing(Handle, &mut c_int);
    cuStreamWriteValue64_v2(Handle, *mut u64, u64, c_uint);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *const *const c_void, *const *const c_void
    );

    cuMemAlloc_v2(&mut *mut u8, usize);
    cuMemFree_v2(*mut u8);
    cuMemcpyAsync(*mut u8, *const u8, usize, Handle);
    cuMemHostRegister_v2(*mut u8, usize, c_uint);
    cuMemHostGetDevicePointer_v2(&mut *mut u8, *mut u8, c_uint);
    cuMemGetAddressRange_v2(&mut *mut u8, &mut usize, *mut u8);
    cuIpcGetMemHandle(&mut IpcHandle, *mut u8);
    cuIpcOpenMemHandle_v2(&mut *mut u8, IpcHandle, c_uint);
    cuIpcCloseMemHandle(*mut u8);

    cuMemRetainAllocationHandle(&mut Handle, *mut u8);
    cuMemExportToShareableHandle(&mut c_int, Handle, c_int, u64);
    cuMemImportFromShareableHandle(&mut Handle, usize, c_int);
    cuMemRelease(Handle);
    cuMemAddressReserve(&mut *mut u8, usize, usize, usize, u64);
    cuMemAddressFree(*mut u8, usize);
    cuMemMap(*mut u8, usize, usize, Handle, u64);
    cuMemUnmap(*mut u8, usize);
    cuMemSetAccess(*mut u8, usize, &Access, usize);

    [newer]
    cuCtxGetId(Handle, &mut u64);
    cuCtxSetFlags(c_uint);
    cuMemGetHandleForAddressRange(&mut c_int, *mut u8, usize, c_int, u64);
    cuLaunchKernelEx(&LaunchConfig<'_>, Handle, *const *const c_void, *const *const c_void);
}

/// Calls a function of the driver, and gives any failure in the driver's words.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Driver {
    #[inline]
    pub(crate) fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == SUCCESS { Ok(()) } else { Err(self.error(function, status)) }
    }

    #[cold]
    fn error(&self, function: &str, status: Status) -> DeviceError {
        let mut text = ptr::null();
        // SAFETY: the driver gives a static string, or null for a status that it does not know.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        DeviceError(format!("{function}: {} (CUDA error {status})", text.to_string_lossy()))
    }

    /// It needs no context. It fails if the driver is not initialised, and then there is no device memory.
    #[inline]
    fn attributes<const N: usize>(
        &self,
        address: *const u8,
        names: [c_int; N],
    ) -> Option<[u64; N]> {
        const { assert!(cfg!(target_endian = "little"), "a narrow value fills the low bytes") };
        let mut values = [0; N];
        let places = values.each_mut().map(ptr::from_mut);
        // SAFETY: each attribute has a place for its value, which is no wider than 64 bits.
        let status = unsafe {
            (self.cuPointerGetAttributes)(
                N as c_uint,
                names.as_ptr(),
                places.as_ptr(),
                address.addr(),
            )
        };
        (status == SUCCESS).then_some(values)
    }

    /// `None` for the host's memory.
    #[inline]
    pub(crate) fn look_up(&self, address: *const u8) -> Option<DeviceMemory> {
        const CONTEXT: c_int = 1;
        const MEMORY_TYPE: c_int = 2;
        const DEVICE_ORDINAL: c_int = 9;
        const DEVICE_MEMORY: u64 = 2;
        let [memory_type, device, context, id, syncs] = self
            .attributes(address, [MEMORY_TYPE, DEVICE_ORDINAL, CONTEXT, BUFFER_ID, SYNC_MEMOPS])?;
        (memory_type == DEVICE_MEMORY).then_some(DeviceMemory {
            device: device as c_int,
            context: Handle(context as usize),
            id,
            has_blocking_copies: syncs != 0,
        })
    }

    pub(crate) fn is_managed(&self, address: *const u8) -> bool {
        const IS_MANAGED: c_int = 8;
        self.attributes(address, [IS_MANAGED]).is_some_and(|[is_managed]| is_managed != 0)
    }

    /// A number that only the allocation at `address` ever has in this process, or zero if there is none.
    #[inline]
    pub(crate) fn allocation_id(&self, address: *const u8) -> u64 {
        self.attributes(address, [BUFFER_ID]).map_or(0, |[id]| id)
    }

    /// The allocation that holds `address`. It needs a current context.
    pub(crate) fn allocation_at(&self, address: *mut u8) -> Result<Span> {
        let (mut base, mut len) = (ptr::null_mut(), 0);
        // SAFETY: it only writes its answers.
        unsafe { call!(self, cuMemGetAddressRange_v2(&mut base, &mut len, address)) }?;
        Ok(Span::new(base, len))
    }

    /// The same, or all the addresses that were reserved with it.
    pub(crate) fn range_around(&self, address: *const u8) -> Span {
        const RANGE: [c_int; 2] = [11, 12];
        let [start, len] = self.attributes(address, RANGE).unwrap_or_default();
        Span::new(ptr::with_exposed_provenance_mut(start as usize), len as usize)
    }

    /// Whether a stream has finished. It fails if a kernel of its context has.
    ///
    /// # Safety
    /// It must be a stream of the current context.
    pub(crate) unsafe fn query(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the caller's promise.
        match unsafe { (self.cuStreamQuery)(stream) } {
            NOT_READY => Ok(false),
            status => self.check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// For a thread of our own, and for good.
    pub(crate) fn allow_calls_during_captures(&self) {
        // SAFETY: it changes only the thread's mode.
        unsafe { (self.cuThreadExchangeStreamCaptureMode)(&mut { RELAXED }) };
    }

    /// The calling thread's context, or null.
    pub(crate) fn current_context(&self) -> Handle {
        let mut context = Handle::NULL;
        // SAFETY: it only writes the answer.
        unsafe { (self.cuCtxGetCurrent)(&mut context) };
        context
    }

    /// Whether a GPU's primary context is in use.
    pub(crate) fn has_primary_context(&self, device: c_int) -> bool {
        let mut is_active = 0;
        // SAFETY: it only writes its answers.
        unsafe { (self.cuDevicePrimaryCtxGetState)(device, &mut 0, &mut is_active) };
        is_active != 0
    }

    /// Zero until something initialises the driver.
    pub(crate) fn device_count(&self) -> c_int {
        let mut count = 0;
        // SAFETY: it only writes the answer.
        unsafe { (self.cuDeviceGetCount)(&mut count) };
        count
    }

    /// The GPU of the thread's context, or else one that the process is known to use. It does not initialise
    /// the driver.
    pub(crate) fn device_in_use(&self) -> Option<c_int> {
        self.current_device()
            .or_else(|| (0..self.device_count()).find(|&device| self.has_primary_context(device)))
    }

    /// As Linux writes it.
    pub(crate) fn pci_address(&self, device: c_int) -> Result<String> {
        let mut text = [0; 32];
        // SAFETY: it only writes the answer, for which there is room.
        unsafe {
            call!(self, cuDeviceGetPCIBusId(text.as_mut_ptr(), text.len() as c_int, device))
        }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    /// `None` if the driver is older than that attribute.
    pub(crate) fn device_attribute(&self, device: c_int, name: c_int) -> Option<c_int> {
        let mut value = 0;
        // SAFETY: it only writes the answer.
        (unsafe { (self.cuDeviceGetAttribute)(&mut value, name, device) } == SUCCESS)
            .then_some(value)
    }

    /// Makes `context` current on this thread, for as long as the result lives.
    ///
    /// # Safety
    /// The context must not have been destroyed.
    pub(crate) unsafe fn enter(&self, context: Handle) -> Result<Entered<'_>> {
        let mut capture_mode = RELAXED;
        // SAFETY: the caller's promise, and `drop` undoes both calls.
        unsafe {
            call!(self, cuCtxPushCurrent_v2(context))?;
            (self.cuThreadExchangeStreamCaptureMode)(&mut capture_mode);
        }
        Ok(Entered { driver: self, capture_mode })
    }

    /// The GPU of the calling thread's context, if it has one.
    pub(crate) fn current_device(&self) -> Option<c_int> {
        let mut device = 0;
        // SAFETY: it only writes the answer.
        (unsafe { (self.cuCtxGetDevice)(&mut device) } == SUCCESS).then_some(device)
    }

    /// The GPUs that this process can see. It initialises the driver.
    pub(crate) fn devices(&self) -> Result<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: each call only writes its answer.
        unsafe {
            call!(self, cuInit(0))?;
            call!(self, cuDeviceGetCount(&mut count))?;
            let mut device = 0;
            let get = |ordinal| call!(self, cuDeviceGet(&mut device, ordinal)).map(|()| device);
            (0..count).map(get).collect()
        }
    }

    pub(crate) fn uuid(&self, device: c_int) -> Result<Uuid> {
        let mut uuid = Uuid::default();
        // SAFETY: it only writes the answer.
        unsafe { call!(self, cuDeviceGetUuid(&mut uuid, device)) }.map(|()| uuid)
    }

    /// A GPU's name, and its bytes of memory.
    pub(crate) fn describe(&self, device: c_int) -> Result<(String, usize)> {
        let (mut name, mut bytes) = ([0; 256], 0);
        // SAFETY: each call only writes its answer, for which there is room.
        unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int, device))?;
            call!(self, cuDeviceTotalMem_v2(&mut bytes, device))?;
        }
        Ok((CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(), bytes))
    }

    /// Whether the atomics of `device` work on the memory of `other`, as they do across NVLink.
    pub(crate) fn has_peer_atomics(&self, device: c_int, other: c_int) -> bool {
        const NATIVE_ATOMICS: c_int = 3;
        let mut has = 0;
        // SAFETY: it only writes the answer.
        unsafe { (self.cuDeviceGetP2PAttribute)(&mut has, NATIVE_ATOMICS, device, other) };
        has != 0
    }
}

/// Keeps a context current on this thread, and then gives the thread back as it was.
pub(crate) struct Entered<'a> {
    driver: &'a Driver,
    capture_mode: c_int,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: `enter` pushed the context.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default());
        }
    }
}
