//! CUDA's device memory, as the engine's [`Device`].
//!
//! This crate is internal: its interface may change in any release. It needs no toolkit to build, and
//! only the driver to run. A process uses one GPU: that of the first device memory that it shows us.
//!
//! | File | Job |
//! |---|---|
//! | `lookup` | Tells host memory from the GPU's |
//! | `blocking_copies` | Makes the application's blocking copies wait for their data |
//! | `stream`, `batch` | Gathers a window's operations into batches, and sees them end |
//! | `piece` | Cuts an operation into evenly spaced blocks |
//! | `kernels`, `kernel/` | Our kernels, which apply those |
//! | `mailbox`, `launcher`, `copy_engine` | Gets batches applied while kernels wait for them |
//! | [`proxy`] | Carries out the operations that kernels and streams start |
//! | `ipc` | Maps the memory of other processes |
//! | `gpu`, `pinned`, `driver` | The context and our stream; pinned memory; the driver's functions |

mod batch;
mod blocking_copies;
mod copy_engine;
mod driver;
mod gpu;
mod ipc;
mod kernels;
mod launcher;
mod lookup;
mod mailbox;
mod piece;
mod pinned;
pub mod proxy;
mod stream;

use std::{
    ffi::{OsStr, OsString, c_int},
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use osc_rdma::memory::{
    Action, Allocation, Device, DeviceError, DeviceShare, KnownHost, MemoryKind, Operand, Span,
    Stream,
};

use crate::{
    driver::{DeviceMemory, Driver, Handle, Result},
    gpu::Gpu,
    lookup::Lookup,
    stream::CudaStream,
};

/// The name by which the loader finds the driver.
pub const DRIVER: &str = "libcuda.so.1";

/// What this crate needs of the process that it is a guest in.
pub trait Process: Sync {
    /// The path of the driver, if that has been loaded since the last call.
    fn find_driver(&self) -> Option<OsString>;

    /// A word that is zero until another library is loaded.
    fn watch_loads(&self) -> Option<&'static AtomicUsize>;

    /// Has all memory that is unmapped from now on taken out of [`Device::known_host`]. False if it cannot.
    fn watch_unmaps(&self) -> bool;

    /// Starts a thread in which the engine drives no other library.
    fn spawn(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

    /// Tells the user.
    fn warn(&self, message: &str);
}

/// What the user may choose, and the process.
#[derive(Clone, Copy)]
pub struct Options {
    /// Whether other processes can map this one's memory.
    pub shares_memory: bool,
    /// Whether the driver copies to and from the host, until kernels or streams start operations. That needs
    /// no turn on a shared GPU.
    pub uses_copy_engines: bool,
    /// How long operations may wait for the GPU before the user is told.
    pub stall_after: Duration,
    #[allow(missing_docs)]
    pub process: &'static dyn Process,
}

/// A process's use of CUDA. Until that loads the driver, all memory is the host's.
pub struct Cuda {
    options: Options,
    lookup: Lookup,
    gpu: RwLock<Option<Arc<Gpu>>>,
    is_opening: Mutex<()>,
    /// How many were found to have lost their context.
    resets: AtomicU64,
    other_kernels: proxy::OtherKernels,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cuda {
    /// It loads nothing yet.
    pub fn new(options: Options) -> Self {
        let (gpu, is_opening, resets, other_kernels) = Default::default();
        Self {
            options,
            lookup: Lookup::new(options.process),
            gpu,
            is_opening,
            resets,
            other_kernels,
        }
    }

    /// Loads the driver at `path`, unless it has one. That neither initialises CUDA nor makes a context.
    pub fn load_driver(&self, path: impl AsRef<OsStr>) -> Result<()> {
        self.lookup.load_driver(path.as_ref()).map(drop)
    }

    /// Whether anything in the process has loaded the driver.
    pub fn has_driver(&self) -> bool {
        self.lookup.find_driver().is_some()
    }

    /// Whether `address` is in the memory of a GPU and not managed, so that the CPU cannot touch it.
    pub fn is_out_of_reach(&self, address: *const u8) -> bool {
        let is_so =
            |driver: &Arc<Driver>| driver.look_up(address).is_some() && !driver.is_managed(address);
        self.lookup.find_driver().is_some_and(is_so)
    }

    /// The name and the bytes of memory of each GPU. It initialises the driver.
    pub fn survey(&self) -> Result<Vec<(String, usize)>> {
        let driver = self.driver()?;
        driver.devices()?.into_iter().map(|device| driver.describe(device)).collect()
    }

    fn driver(&self) -> Result<&Arc<Driver>> {
        self.lookup.find_driver().ok_or_else(|| DeviceError("the CUDA driver is not loaded".into()))
    }

    /// The process's GPU as it was last seen, without a call of the driver.
    #[inline]
    fn opened(&self) -> Result<Arc<Gpu>> {
        let gpu = self.gpu.read().unwrap_or_else(PoisonError::into_inner);
        gpu.clone().ok_or_else(no_context)
    }

    /// The process's GPU. If it has none, or that was reset, it is now the one which `choose` names, with a
    /// live context there or null.
    #[inline]
    fn gpu(&self, choose: impl FnOnce(&Driver) -> Result<(c_int, Handle)>) -> Result<Arc<Gpu>> {
        let alive = || self.opened().ok().filter(|gpu| gpu.is_alive());
        if let Some(gpu) = alive() {
            return Ok(gpu);
        }
        let _alone = lock(&self.is_opening);
        if let Some(gpu) = alive() {
            return Ok(gpu);
        }
        let driver = self.driver()?;
        let (device, context) = choose(driver)?;
        self.lookup.ask_always();
        // SAFETY: `choose` has just found the context.
        let gpu = unsafe { Gpu::open(driver, device, context, self.options) }?;
        tracing::info!(gpu = device, "loaded the kernels");
        let mut current = self.gpu.write().unwrap_or_else(PoisonError::into_inner);
        self.resets.fetch_add(current.replace(gpu.clone()).is_some().into(), Relaxed);
        Ok(gpu)
    }

    /// `None` for the host's memory. Any other has to be on the process's GPU.
    #[inline]
    fn locate(&self, address: *const u8) -> Result<Option<(DeviceMemory, Arc<Gpu>)>> {
        let Some(memory) = self.lookup.look_up(address) else { return Ok(None) };
        let owner = memory.device;
        let gpu = self.gpu(|driver| match current(driver) {
            Some(current) if (memory.context, current.0) == (Handle::NULL, owner) => Ok(current),
            _ => Ok((owner, memory.context)),
        })?;
        if gpu.device != owner {
            return Err(DeviceError(format!(
                "{address:p} is on GPU {owner}, but this process has used GPU {}, and can use only one",
                gpu.device
            )));
        }
        Ok(Some((memory, gpu)))
    }

    /// The process's GPU, or else that of the thread's context. A process without one is given none.
    fn current_gpu(&self) -> Result<Arc<Gpu>> {
        self.gpu(|driver| current(driver).ok_or_else(no_context))
    }
}

fn no_context() -> DeviceError {
    DeviceError("this process has no CUDA context".into())
}

/// The GPU and the context of the calling thread.
fn current(driver: &Driver) -> Option<(c_int, Handle)> {
    Some((driver.current_device()?, driver.current_context()))
}

impl Device for Cuda {
    #[inline]
    fn kind(&self, address: *const u8) -> Result<MemoryKind> {
        let Some((memory, gpu)) = self.locate(address)? else { return Ok(MemoryKind::Host) };
        blocking_copies::enforce(&gpu, address, memory).map(|()| MemoryKind::Device)
    }

    fn known_host(&self) -> &Arc<KnownHost> {
        &self.lookup.known_host
    }

    fn resets(&self) -> u64 {
        self.resets.load(Relaxed)
    }

    fn open_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(self.opened()?)?))
    }

    fn allocate_pinned(&self, len: usize) -> Result<Allocation> {
        self.opened()?.allocate_pinned(len)
    }

    fn allocate(&self, len: usize, align: usize) -> Result<Allocation> {
        // As in CUDA's runtime, a thread that has chosen no GPU gets the first.
        let first = |driver: &Driver| match driver.devices()?.first() {
            Some(&device) => Ok((device, Handle::NULL)),
            None => Err(DeviceError("there is no GPU".into())),
        };
        self.gpu(|driver| current(driver).map_or_else(|| first(driver), Ok))?.allocate(len, align)
    }

    fn export(&self, span: Span) -> Result<DeviceShare> {
        ipc::export(&*self.current_gpu()?, span)
    }

    fn attach(&self, share: &[u8], len: usize) -> Result<Allocation> {
        let gpu = self.current_gpu()?;
        // It may wait for kernels, as loading ours does, which no later operation should.
        blocking_copies::enforce_in_context(&gpu)?;
        ipc::attach(&gpu, share, len)
    }

    fn is_atomic(&self, action: Action, target: Operand<'_>, len: usize) -> bool {
        piece::is_atomic(action, target, len)
    }
}
