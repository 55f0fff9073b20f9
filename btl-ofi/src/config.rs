//! What a user can choose.

use std::{ffi::c_void, fmt::Debug, path::PathBuf};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// How memory is registered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MrMode {
    /// Whatever the provider asks for.
    #[default]
    Auto,
    /// Virtual addresses and the provider's own keys, as most hardware has it.
    Basic,
}

/// Whether the NIC is given GPU memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuDirect {
    /// If the provider can take it without calling CUDA.
    #[default]
    Auto,
    /// Even if the provider calls CUDA, which may wait for a kernel that waits for the transfer.
    Force,
    /// Never.
    Off,
}

/// The MPI library's hooks on `munmap` and its relatives, which keep registration caches right.
pub trait MemoryHooks: Debug + Sync {
    /// Has `release` called before any range of pages is unmapped or replaced. False if it cannot.
    fn start(&self, release: fn(*const c_void, usize)) -> bool;

    /// Undoes a successful [`start`](Self::start).
    fn stop(&self);
}

/// The settings of the libfabric transport.
#[derive(Clone, Debug)]
pub struct Config {
    /// The only providers to use, best first. Empty for any.
    pub provider_include: Vec<String>,
    /// Providers never to use.
    pub provider_exclude: Vec<String>,
    /// The interfaces to use, as libfabric's domains or as subnets, with commas between them. `None` for any.
    pub interface: Option<String>,
    /// Without `interface`, the only IP interfaces to use: names or subnets, as in `btl_tcp_if_include`.
    pub tcp_include: Vec<String>,
    /// Without either, the IP interfaces never to use: starts of names or subnets, as in `btl_tcp_if_exclude`.
    pub tcp_exclude: Vec<String>,
    /// The most interfaces to stripe large transfers over.
    pub rails: usize,
    /// How memory is registered.
    pub mr_mode: MrMode,
    /// The most operations to hand to one rail at a time. `None` for the provider's own limit.
    pub queue_size: Option<usize>,
    /// Whether writes and reads count as needing no CPU at the target. `None` goes by the provider.
    pub offload: Option<bool>,
    /// Whether the NIC is given GPU memory.
    pub gpu_direct: GpuDirect,
    /// Whether the registration of a buffer in GPU memory is kept for a moment after its last transfer.
    pub caches_device_buffers: bool,
    /// Whether the process has loaded the CUDA driver, as a libfabric that is built for CUDA does.
    pub has_gpu_driver: fn() -> bool,
    /// Gives the PCI address of the process's GPU, if that is known.
    pub gpu: fn() -> Option<String>,
    /// Where the MPI library is. A libfabric there is preferred to the system's.
    pub library_directory: Option<PathBuf>,
    /// Without them, no registration is cached on our account.
    pub memory_hooks: Option<&'static dyn MemoryHooks>,
    /// How many bytes the process may lock, if there is a limit. By default, `ulimit -l`.
    pub lockable: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            provider_include: Vec::new(),
            provider_exclude: Vec::new(),
            interface: None,
            tcp_include: Vec::new(),
            tcp_exclude: Vec::new(),
            rails: 1,
            mr_mode: MrMode::Auto,
            queue_size: None,
            offload: None,
            gpu_direct: GpuDirect::Auto,
            caches_device_buffers: true,
            has_gpu_driver: || false,
            gpu: || None,
            library_directory: None,
            memory_hooks: None,
            lockable: (getrlimit(Resource::RLIMIT_MEMLOCK).ok())
                .and_then(|(soft, _)| (soft != RLIM_INFINITY).then_some(soft as usize)),
        }
    }
}
