//! The functions of `libcuda.so.1` that this crate calls. All of them date from CUDA 11.7 or before.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    ptr,
};

use bytemuck::{Pod, Zeroable};
use libloading::Library;
use osc_rdma::memory::DeviceError;

pub(crate) type Result<T> = std::result::Result<T, DeviceError>;

/// A `CUresult`.
pub(crate) type Status = c_int;
pub(crate) const SUCCESS: Status = 0;
pub(crate) const NOT_READY: Status = 600;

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

pub(crate) type Uuid = [u8; 16];

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Driver {
            /// Loads the driver, or takes it if it is loaded. It is neither initialised nor ever unloaded.
            pub(crate) fn load(path: &OsStr) -> Result<Self> {
                let failure = |cause| DeviceError(format!("cannot load the CUDA driver: {cause}"));
                // SAFETY: the driver's constructors are harmless, and these are the types of `cuda.h`.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new(path).map_err(failure)?);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes()).map_err(failure)?,)* })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorString(Status, &mut *const c_char);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_int, usize);
    cuThreadExchangeStreamCaptureMode(&mut c_int);

    cuDeviceGetCount(&mut c_int);
    cuDeviceGet(&mut c_int, c_int);
    cuDeviceGetName(*mut u8, c_int, c_int);
    cuDeviceGetUuid(&mut Uuid, c_int);
    cuDeviceGetP2PAttribute(&mut c_int, c_int, c_int, c_int);
    cuDeviceTotalMem_v2(&mut usize, c_int);
    cuDevicePrimaryCtxRetain(&mut Handle, c_int);

    cuCtxGetDevice(&mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(&mut Handle);
    cuCtxGetStreamPriorityRange(&mut c_int, &mut c_int);

    cuModuleLoadData(&mut Handle, *const u8);
    cuModuleGetFunction(&mut Handle, Handle, *const c_char);
    cuStreamCreateWithPriority(&mut Handle, c_uint, c_int);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamIsCapturing(Handle, &mut c_int);
    cuStreamWriteValue64_v2(Handle, *mut u64, u64, c_uint);
    cuStreamWaitValue64_v2(Handle, *mut u64, u64, c_uint);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *const *const c_void, *const *const c_void
    );
    cuLaunchHostFunc(Handle, unsafe extern "C" fn(*const c_void), *const c_void);

    cuMemAlloc_v2(&mut *mut u8, usize);
    cuMemFree_v2(*mut u8);
    cuMemcpyAsync(*mut u8, *const u8, usize, Handle);
    cuMemHostAlloc(&mut *mut u8, usize, c_uint);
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
    ) -> Option<[c_int; N]> {
        let mut values = [0; N];
        let places = values.each_mut().map(ptr::from_mut);
        // SAFETY: each attribute has a place for its value, which is no wider than an `int`.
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

    /// The GPU that has the memory at `address`, which may be managed.
    #[inline]
    pub(crate) fn owner(&self, address: *const u8) -> Option<c_int> {
        const MEMORY_TYPE: c_int = 2;
        const DEVICE_ORDINAL: c_int = 9;
        const DEVICE_MEMORY: c_int = 2;
        let [memory_type, ordinal] = self.attributes(address, [MEMORY_TYPE, DEVICE_ORDINAL])?;
        (memory_type == DEVICE_MEMORY).then_some(ordinal)
    }

    pub(crate) fn is_managed(&self, address: *const u8) -> bool {
        const IS_MANAGED: c_int = 8;
        self.attributes(address, [IS_MANAGED]).is_some_and(|[is_managed]| is_managed != 0)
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
