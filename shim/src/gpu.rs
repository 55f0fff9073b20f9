//! Which windows serve GPU memory.
//!
//! A window does if the application had loaded the CUDA driver when it was made. We load the driver only
//! when an info key names CUDA's memory.

#![forbid(unsafe_code)]

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

use gpu_cuda::Cuda;
use osc_rdma::memory::Span;

use crate::{loader, parameters::Settings, process::settings};

pub static CUDA: LazyLock<Arc<Cuda>> = LazyLock::new(|| {
    let (shares_memory, uses_copy_engines) = (settings().cuda_ipc, settings().cuda_copy_engines);
    Cuda::new(gpu_cuda::Options { shares_memory, uses_copy_engines }).into()
});

/// Whether the process has the driver. It may load it at any time, so each new library means a new search.
fn has_driver() -> bool {
    static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
    let loads = loader::load_count();
    if SEARCHED_AT.load(Ordering::Acquire) != loads {
        if let Some(path) = loader::find_library("libcuda.so")
            && let Err(cause) = CUDA.load_driver(OsStr::from_bytes(path.to_bytes()))
        {
            tracing::warn!("{cause}");
        }
        SEARCHED_AT.store(loads, Ordering::Release);
    }
    CUDA.has_driver()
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
        let (is_allowed, has_driver) = (settings.cuda, has_driver());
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
            // Open MPI may offer the answer again, which must not hide a wrong value.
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
            Self { is_allowed: false, .. } => Err("osc_rsrdma_cuda is off"),
            Self { asserts_gpu: Some(false), .. } if !self.allocates_on_gpu() => {
                Err("mpi_assert_memory_alloc_kinds rules that out")
            }
            Self { has_driver: false, .. } => {
                Err("the CUDA driver was not loaded when the window was made")
            }
            _ => Ok(()),
        }
    }

    /// The value of `mpi_memory_alloc_kinds`.
    pub fn supported(self) -> &'static str {
        if self.serves_gpu().is_ok() { "mpi,system,cuda" } else { "mpi,system" }
    }

    /// Says why the window cannot have what it is to allocate, or the memory that it is given.
    pub fn check(self, given: Span) -> Result<(), String> {
        let (start, len) = (given.start(), given.len());
        match (self.allocation, self.serves_gpu()) {
            (Allocation::Unknown, _) => Err("rsrdma_alloc_kind takes system or cuda:device".into()),
            (Allocation::Gpu, Err(why)) if !self.is_allowed => {
                Err(format!("rsrdma_alloc_kind asks for GPU memory, but {why}"))
            }
            // This try fails as the first did, and gives the loader's words.
            (Allocation::Gpu, Err(_)) => {
                CUDA.load_driver(gpu_cuda::DRIVER).map_err(|cause| cause.0)
            }
            (_, Err(why)) if len > 0 && has_driver() && CUDA.is_out_of_reach(start) => {
                Err(format!("the {len} bytes at {start:p} are GPU memory, but {why}"))
            }
            _ => Ok(()),
        }
    }
}
