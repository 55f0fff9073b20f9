//! The process as `gpu-cuda` sees it, and which windows serve GPU memory.
//!
//! All do, unless a parameter or their info rules that out. We load the driver only when an info key names
//! CUDA's memory.

#![forbid(unsafe_code)]

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use btl_ofi::{GpuDirect, MemoryHooks};
use gpu_cuda::Cuda;
use osc_rdma::memory::{Device, Span};
use rsrdma_abi::loader;

use crate::{
    log,
    memory_hooks::{GPU, ProcessHooks},
    mutex::lock,
    parameters::{Settings, settings},
    runtime,
};

pub static CUDA: LazyLock<Arc<Cuda>> = LazyLock::new(|| {
    Arc::new(Cuda::new(gpu_cuda::Options {
        shares_memory: settings().cuda_ipc,
        uses_copy_engines: settings().cuda_copy_engines,
        stall_after: Duration::from_secs(settings().stall_seconds as u64),
        process: &ThisProcess,
    }))
});

static WATCHES_UNMAPS: Mutex<bool> = Mutex::new(false);

/// Gives the memory hooks back, which end with MPI.
pub fn stop() {
    if std::mem::take(&mut *lock(&WATCHES_UNMAPS)) {
        CUDA.known_host().clear();
        ProcessHooks::<GPU>.stop();
    }
}

pub fn gpu_direct(settings: &Settings) -> GpuDirect {
    match settings.gpu_direct {
        _ if !settings.cuda => GpuDirect::Off,
        "auto" => GpuDirect::Auto,
        "force" => GpuDirect::Force,
        _ => GpuDirect::Off,
    }
}

struct ThisProcess;

impl gpu_cuda::Process for ThisProcess {
    fn find_driver(&self) -> Option<OsString> {
        /// The count of loads at the last search that found none.
        static ABSENT_AT: AtomicU64 = AtomicU64::new(0);
        let loads = loader::load_count();
        if ABSENT_AT.load(Ordering::Relaxed) == loads {
            return None;
        }
        let path = loader::find_library("libcuda.so");
        if path.is_none() {
            ABSENT_AT.store(loads, Ordering::Relaxed);
        }
        path.map(|path| OsString::from_vec(path.into_bytes()))
    }

    fn watch_loads(&self) -> Option<&'static AtomicUsize> {
        loader::watch_loads()
    }

    fn watch_unmaps(&self) -> bool {
        let mut watches = lock(&WATCHES_UNMAPS);
        *watches = *watches
            || ProcessHooks::<GPU>.start(|start, len| CUDA.known_host().remove(start.cast(), len));
        *watches
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
        runtime::spawn_outside_mpi(work)
    }

    fn warn(&self, message: &str) {
        log::say(message);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Allocation {
    System,
    Gpu,
    Unknown,
}

/// The kinds of memory that one rank may use with a window.
#[derive(Clone, Copy)]
pub struct MemoryKinds {
    is_allowed: bool,
    has_driver: bool,
    /// Whether `mpi_assert_memory_alloc_kinds` includes GPU memory, if it is given.
    asserts_gpu: Option<bool>,
    /// What `MPI_Win_allocate` takes.
    allocation: Allocation,
}

impl MemoryKinds {
    pub fn new(settings: &Settings) -> Self {
        let (is_allowed, has_driver) = (settings.cuda, CUDA.has_driver());
        Self { is_allowed, has_driver, asserts_gpu: None, allocation: Allocation::System }
    }

    /// Takes a value of `mpi_assert_memory_alloc_kinds`.
    pub fn assert(&mut self, kinds: &str) {
        let names_gpu = |kind: &str| {
            let kind = kind.trim().to_ascii_lowercase();
            kind == "cuda" || kind.strip_prefix("cuda:").is_some_and(|only| only != "host")
        };
        self.asserts_gpu = Some(kinds.split(',').any(names_gpu));
        if self.asserts_gpu == Some(true) {
            self.load_driver();
        }
    }

    /// Takes a value of `rsrdma_alloc_kind` unless it is empty, and gives the one in effect.
    pub fn offer_allocation(&mut self, kind: &str) -> &'static str {
        self.allocation = match kind.to_ascii_lowercase().as_str() {
            // The library may offer the answer again, which must not hide a wrong value.
            _ if self.allocation == Allocation::Unknown => self.allocation,
            "" => self.allocation,
            "system" => Allocation::System,
            "cuda" | "cuda:device" => Allocation::Gpu,
            _ => Allocation::Unknown,
        };
        if self.allocates_on_gpu() {
            self.load_driver();
            return "cuda:device";
        }
        "system"
    }

    fn load_driver(&mut self) {
        if self.is_allowed && !self.has_driver {
            let loaded = CUDA.load_driver(gpu_cuda::DRIVER);
            self.has_driver = loaded.inspect_err(|cause| tracing::warn!("{cause}")).is_ok();
        }
    }

    pub fn allocates_on_gpu(self) -> bool {
        self.allocation == Allocation::Gpu
    }

    /// Says why the window serves only host memory, if it does.
    pub fn serves_gpu(self) -> Result<(), &'static str> {
        match self {
            Self { is_allowed: false, .. } => Err("RSRDMA_CUDA is off"),
            Self { asserts_gpu: Some(false), .. } if !self.allocates_on_gpu() => {
                Err("mpi_assert_memory_alloc_kinds rules that out")
            }
            _ => Ok(()),
        }
    }

    /// The value of `mpi_memory_alloc_kinds`, which names CUDA only to a process that has it.
    pub fn supported(self) -> &'static str {
        if self.serves_gpu().is_ok() && self.has_driver { "mpi,system,cuda" } else { "mpi,system" }
    }

    /// Says why the window cannot have what it is to allocate, or the memory that it is given.
    pub fn check(self, given: Span) -> Result<(), String> {
        let (start, len) = (given.start(), given.len());
        match (self.allocation, self.serves_gpu()) {
            (Allocation::Unknown, _) => Err("rsrdma_alloc_kind takes system or cuda:device".into()),
            (Allocation::Gpu, Err(why)) => {
                Err(format!("rsrdma_alloc_kind asks for GPU memory, but {why}"))
            }
            // This try fails as the first did, and gives the loader's words.
            (Allocation::Gpu, Ok(())) if !self.has_driver => {
                CUDA.load_driver(gpu_cuda::DRIVER).map_err(|cause| cause.0)
            }
            (_, Err(why)) if len > 0 && CUDA.is_out_of_reach(start) => {
                Err(format!("the {len} bytes at {start:p} are GPU memory, but {why}"))
            }
            _ => Ok(()),
        }
    }
}
