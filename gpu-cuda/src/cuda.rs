//! A process's use of CUDA, as the engine sees it.

use std::{
    ffi::{OsStr, c_int},
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, RwLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use osc_rdma::{
    btl::DevicePages,
    memory::{
        Action, Allocation, Device, DeviceError, DeviceShare, KnownHost, MemoryKind, Operand, Span,
        Stream,
    },
};

use crate::{
    blocking_copies,
    context::Context,
    driver::{DeviceMemory, Driver, Handle, Result},
    gpu::Gpu,
    gpus::Gpus,
    ipc,
    kernels::OtherKernels,
    lookup::Lookup,
    memory,
    options::Options,
    pages, piece,
    stream::CudaStream,
    sync::{lock, read, write},
};

const WITNESSES: usize = 32;

/// A process's use of CUDA. Until that loads the driver, all memory is the host's.
pub struct Cuda {
    options: Options,
    lookup: Lookup,
    /// They share their pinned memory, so a reset of one ends all.
    gpus: RwLock<Option<Arc<Gpus>>>,
    is_opening: Mutex<()>,
    /// How often one was found to have lost its context.
    resets: AtomicU64,
    /// The ids of some allocations in the context of the only GPU. While one lasts, that has not been reset.
    witnesses: [AtomicU64; WITNESSES],
    pub(crate) other_kernels: OtherKernels,
}

/// A GPU, and all of which it is one.
pub(crate) type Found = (Arc<Gpus>, Arc<Gpu>);

impl Cuda {
    /// It loads nothing yet.
    pub fn new(options: Options) -> Self {
        let (gpus, is_opening, resets, witnesses, other_kernels) = Default::default();
        let lookup = Lookup::new(options.process);
        Self { options, lookup, gpus, is_opening, resets, witnesses, other_kernels }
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

    /// The PCI address of the GPU that the process uses, or of the only one that it sees.
    pub fn pci_address(&self) -> Option<String> {
        let driver = self.lookup.find_driver()?;
        driver
            .pci_address(driver.device_in_use().or((driver.device_count() == 1).then_some(0))?)
            .ok()
    }

    /// `len` bytes on the GPU with this place in the survey.
    pub fn allocate_on(&self, device: usize, len: usize) -> Result<Allocation> {
        self.allocate_in(self.gpu(device as c_int, |_| Handle::NULL)?, len, 1)
    }

    fn allocate_in(&self, (gpus, gpu): Found, len: usize, align: usize) -> Result<Allocation> {
        memory::allocate(&gpu, len, align).inspect(|made| gpus.note(|| made.span(), &gpu))
    }

    fn driver(&self) -> Result<&Arc<Driver>> {
        self.lookup.find_driver().ok_or_else(|| DeviceError("the CUDA driver is not loaded".into()))
    }

    /// The process's GPUs as they were last seen, without a call of the driver.
    #[inline]
    fn opened(&self) -> Result<Arc<Gpus>> {
        read(&self.gpus).clone().ok_or_else(no_context)
    }

    #[inline]
    fn alive(&self) -> Option<Arc<Gpus>> {
        read(&self.gpus).clone().filter(|gpus| gpus.are_alive())
    }

    /// The GPU `device`, which is opened on first use. `context` gives a live context there, or null.
    #[inline]
    fn gpu(&self, device: c_int, context: impl FnOnce(&Driver) -> Handle) -> Result<Found> {
        match self.alive().and_then(|gpus| Some((gpus.find(device)?, gpus))) {
            Some((gpu, gpus)) => Ok((gpus, gpu)),
            None => self.open(device, context(self.driver()?)),
        }
    }

    #[cold]
    fn open(&self, device: c_int, context: Handle) -> Result<Found> {
        let _alone = lock(&self.is_opening);
        let others = self.alive();
        if let Some(gpus) = &others
            && let Some(gpu) = gpus.find(device)
        {
            return Ok((gpus.clone(), gpu));
        }
        self.lookup.ask_always();
        // SAFETY: the caller has just found the context.
        let context = unsafe { Context::take(self.driver()?, device, context) }?;
        let pinned = others.as_ref().map(|gpus| gpus.first.pinned.clone());
        let gpu = Arc::new(Gpu::open(context.into(), pinned, self.options)?);
        let board = gpu.mailbox.board();
        // SAFETY: it has room for a board.
        unsafe { memory::upload(&gpu, gpu.board.start(), bytemuck::bytes_of(&board)) }?;
        tracing::info!(gpu = device, "loaded the kernels");
        if let Some(gpus) = others {
            gpus.add(gpu.clone());
            self.witnesses.iter().for_each(|id| id.store(0, Relaxed));
            return Ok((gpus, gpu));
        }
        let gpus = Arc::new(Gpus::new(gpu.clone()));
        let mut current = write(&self.gpus);
        self.resets.fetch_add(current.replace(gpus.clone()).is_some().into(), Relaxed);
        Ok((gpus, gpu))
    }

    /// As [`Device::kind`], but it changes nothing about how copies block.
    pub(crate) fn is_on_device(&self, address: *const u8) -> Result<bool> {
        let memory = self.lookup.look_up(address);
        Ok(memory.map(|memory| self.locate(address, memory)).transpose()?.is_some())
    }

    /// The GPU of the `memory` at `address`.
    fn locate(&self, address: *const u8, memory: DeviceMemory) -> Result<Found> {
        let (gpus, gpu) = self.gpu(memory.device, |driver| match current(driver) {
            Some((device, context))
                if (memory.context, device) == (Handle::NULL, memory.device) =>
            {
                context
            }
            _ => memory.context,
        })?;
        gpus.note(|| gpu.driver.range_around(address), &gpu);
        Ok((gpus, gpu))
    }

    /// Opens the GPU of the `memory` at `address`, and sees to it that blocking copies to that wait.
    #[inline(never)]
    fn admit(&self, address: *const u8, memory: DeviceMemory) -> Result<()> {
        let (gpus, gpu) = self.locate(address, memory)?;
        if memory.context == gpu.context.handle && !gpus.are_several() {
            self.witness(memory).store(memory.id, Relaxed);
        }
        blocking_copies::enforce(&gpu, address, memory)
    }

    fn witness(&self, memory: DeviceMemory) -> &AtomicU64 {
        &self.witnesses[memory.id as usize % WITNESSES]
    }

    /// The GPU that reaches `memory` if that is given, or else that of the thread's context, or else the
    /// process's first. A process without a context is given none.
    pub(crate) fn gpu_for(&self, memory: Option<Span>) -> Result<Found> {
        match (self.alive(), memory, current(self.driver()?)) {
            (Some(gpus), Some(memory), _) => Ok((gpus.clone(), gpus.owner(memory.start()))),
            (_, _, Some((device, context))) => self.gpu(device, |_| context),
            (Some(gpus), ..) => Ok((gpus.clone(), gpus.first.clone())),
            (None, ..) => Err(no_context()),
        }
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
        let Some(memory) = self.lookup.look_up(address) else { return Ok(MemoryKind::Host) };
        let is_known = memory.id != 0 && self.witness(memory).load(Relaxed) == memory.id;
        if !(is_known && memory.has_blocking_copies) {
            self.admit(address, memory)?;
        }
        Ok(MemoryKind::Device)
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
        self.opened()?.first.pinned.allocate(len)
    }

    fn allocate(&self, len: usize, align: usize) -> Result<Allocation> {
        // As in CUDA's runtime, a thread that has chosen no GPU gets the first.
        let found = match (current(self.driver()?), self.alive()) {
            (None, None) => match self.driver()?.devices()?.first() {
                Some(&device) => self.open(device, Handle::NULL)?,
                None => return Err(DeviceError("there is no GPU".into())),
            },
            _ => self.gpu_for(None)?,
        };
        self.allocate_in(found, len, align)
    }

    fn export(&self, span: Span) -> Result<DeviceShare> {
        ipc::export(&self.gpu_for(Some(span))?.1, span)
    }

    fn attach(&self, share: &[u8], len: usize, own: Option<Span>) -> Result<Allocation> {
        let (gpus, gpu) = self.gpu_for(own)?;
        // It may wait for kernels, as loading ours does, which no later operation should.
        blocking_copies::enforce_in_context(&gpu)?;
        ipc::attach(&gpu, share, len).inspect(|mapping| gpus.note(|| mapping.span(), &gpu))
    }

    fn pages(&self, memory: Span, granule: usize) -> Result<DevicePages> {
        pages::around(&self.opened()?.owner(memory.start()), memory, granule)
    }

    fn dma_buf(&self, pages: DevicePages) -> Option<OwnedFd> {
        pages::dma_buf(&*self.opened().ok()?.find(pages.device)?, pages.span)
    }

    fn is_atomic(&self, action: Action, target: Operand<'_>, len: usize) -> bool {
        let address = target.address();
        let has_atomics = |gpus: &Arc<Gpus>| gpus.owner(address).has_atomics_on(address);
        piece::is_atomic(action, target, len) && read(&self.gpus).as_ref().is_none_or(has_atomics)
    }
}
