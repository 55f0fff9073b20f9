//! CUDA's device memory, as the engine's [`Device`].
//!
//! This crate is internal: its interface may change in any release. It needs no toolkit to build, and
//! only the driver to run. A process uses one GPU: that of the first device memory that it shows us.
//!
//! | File | Job |
//! |---|---|
//! | `stream`, `batch` | Gathers a window's operations into launches, and sees them end |
//! | `piece`, `kernel/` | Cuts an operation into evenly spaced blocks, and applies those |
//! | [`proxy`] | Carries out the operations that kernels and streams start |
//! | `ipc` | Maps the memory of other processes |
//! | `gpu`, `driver` | The context, the stream and pinned memory; the driver's functions |

mod batch;
mod driver;
mod gpu;
mod ipc;
mod piece;
pub mod proxy;
mod stream;

use std::{
    ffi::{OsStr, c_int},
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use osc_rdma::memory::{
    Action, Allocation, Device, DeviceError, DeviceShare, MemoryKind, Operand, Span, Stream,
};

use crate::{
    driver::{Driver, Result},
    gpu::Gpu,
    stream::CudaStream,
};

/// The name by which the loader finds the driver.
pub const DRIVER: &str = "libcuda.so.1";

/// What the user may choose.
#[derive(Clone, Copy)]
pub struct Options {
    /// Whether other processes can map this one's memory.
    pub shares_memory: bool,
    /// Whether the driver copies to and from the host. That needs no turn on a shared GPU, but can wait
    /// for the application's kernels.
    pub uses_copy_engines: bool,
}

/// A process's use of CUDA. Until it is given the driver, all memory is the host's.
pub struct Cuda {
    options: Options,
    driver: OnceLock<Arc<Driver>>,
    gpu: OnceLock<Arc<Gpu>>,
    is_opening: Mutex<()>,
}

impl Cuda {
    /// It loads nothing yet.
    pub fn new(options: Options) -> Self {
        let (driver, gpu, is_opening) = Default::default();
        Self { options, driver, gpu, is_opening }
    }

    /// Loads the driver at `path`, unless it has one. That neither initialises CUDA nor makes a context.
    pub fn load_driver(&self, path: impl AsRef<OsStr>) -> Result<()> {
        if !self.has_driver() {
            _ = self.driver.set(Driver::load(path.as_ref())?.into());
        }
        Ok(())
    }

    /// Whether it has the driver.
    pub fn has_driver(&self) -> bool {
        self.driver.get().is_some()
    }

    /// Whether `address` is in the memory of a GPU and not managed, so that the CPU cannot touch it.
    pub fn is_out_of_reach(&self, address: *const u8) -> bool {
        let driver = self.driver.get();
        driver.is_some_and(|driver| driver.owner(address).is_some() && !driver.is_managed(address))
    }

    /// The name and the bytes of memory of each GPU. It initialises the driver.
    pub fn survey(&self) -> Result<Vec<(String, usize)>> {
        let driver = self.driver()?;
        driver.devices()?.into_iter().map(|device| driver.describe(device)).collect()
    }

    fn driver(&self) -> Result<&Arc<Driver>> {
        self.driver.get().ok_or_else(|| DeviceError("the CUDA driver is not loaded".into()))
    }

    /// The process's GPU. If it has none yet, that is now the one which `choose` names.
    #[inline]
    fn gpu(&self, choose: impl FnOnce(&Driver) -> Result<c_int>) -> Result<&Arc<Gpu>> {
        if let Some(gpu) = self.gpu.get() {
            return Ok(gpu);
        }
        let _alone = self.is_opening.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = self.gpu.get() {
            return Ok(gpu);
        }
        let driver = self.driver()?;
        let gpu = Gpu::open(driver.clone(), choose(driver)?, self.options.uses_copy_engines)?;
        tracing::info!(gpu = gpu.device, "loaded the kernels");
        Ok(self.gpu.get_or_init(|| gpu.into()))
    }

    /// The process's GPU, or else that of the thread's context. A process without one is given none.
    fn current_gpu(&self) -> Result<&Arc<Gpu>> {
        let none = || DeviceError("this process has no CUDA context".into());
        self.gpu(|driver| driver.current_device().ok_or_else(none))
    }
}

impl Device for Cuda {
    #[inline]
    fn kind(&self, address: *const u8) -> Result<MemoryKind> {
        let Some(owner) = self.driver.get().and_then(|driver| driver.owner(address)) else {
            return Ok(MemoryKind::Host);
        };
        match self.gpu(|_| Ok(owner))?.device {
            used if used == owner => Ok(MemoryKind::Device),
            used => Err(DeviceError(format!(
                "{address:p} is on GPU {owner}, but this process has used GPU {used}, and can use only one"
            ))),
        }
    }

    fn open_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(self.current_gpu()?.clone())?))
    }

    fn allocate_pinned(&self, len: usize) -> Result<Allocation> {
        self.current_gpu()?.allocate_pinned(len)
    }

    fn allocate(&self, len: usize, align: usize) -> Result<Allocation> {
        // As in CUDA's runtime, a thread that has chosen no GPU gets the first.
        let first = |driver: &Driver| {
            driver.devices()?.first().copied().ok_or_else(|| DeviceError("there is no GPU".into()))
        };
        self.gpu(|driver| driver.current_device().map_or_else(|| first(driver), Ok))?
            .allocate(len, align)
    }

    fn export(&self, span: Span) -> Result<DeviceShare> {
        if !self.options.shares_memory {
            return Err(DeviceError("CUDA IPC is turned off".into()));
        }
        ipc::export(self.current_gpu()?, span)
    }

    fn attach(&self, share: &[u8], len: usize) -> Result<Allocation> {
        ipc::attach(self.current_gpu()?, share, len)
    }

    fn is_atomic(&self, action: Action, target: Operand<'_>, len: usize) -> bool {
        piece::is_atomic(action, target, len)
    }
}
