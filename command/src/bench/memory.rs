//! The ways to get a window, and who serves one.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};
use std::{fmt, ptr, thread};

use clap::ValueEnum;
use rsrdma_abi::{Aint, Win};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::gpu::{Gpu, GpuMemory};
use crate::mpi::{mpi, text};
use crate::world::World;

/// Where a window's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    /// MPI_Win_allocate
    Allocate,
    /// MPI_Win_create over MPI_Alloc_mem
    AllocMem,
    /// MPI_Win_create over malloc
    Malloc,
    /// MPI_Win_create_dynamic, with memory from malloc attached
    Dynamic,
    /// MPI_Win_create_dynamic, with memory from MPI_Alloc_mem attached
    DynamicAllocMem,
    /// MPI_Win_create over cuMemAlloc, with the origin's data on the GPU too
    Cuda,
}

impl Memory {
    pub fn is_dynamic(self) -> bool {
        matches!(self, Self::Dynamic | Self::DynamicAllocMem)
    }

    /// `len` bytes on this rank's GPU, if that is where this memory is.
    pub fn on_gpu(self, world: &World, len: usize) -> Option<GpuMemory> {
        let allocate = || Gpu::open(world.rank)?.allocate(len);
        (self == Self::Cuda).then(|| allocate().unwrap_or_else(|cause| panic!("{cause}")))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no variant is hidden").get_name())
    }
}

/// Uninitialised heap memory. It starts on a cache line, so that times do not depend on the heap's past.
pub struct Heap {
    pub start: *mut c_void,
    layout: Layout,
}

impl Heap {
    pub fn new(len: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), 64).expect("case sizes are below 2 GiB");
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc(layout) };
        if start.is_null() {
            alloc::handle_alloc_error(layout);
        }
        Self { start: start.cast(), layout }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { alloc::dealloc(self.start.cast(), self.layout) };
    }
}

/// Memory from `MPI_Alloc_mem`.
pub struct Allocation {
    start: *mut u8,
    len: usize,
}

impl Allocation {
    fn new(len: usize) -> Self {
        let mut start = ptr::null_mut::<u8>();
        // SAFETY: the call writes only the pointer, and ends the job if it has no memory.
        unsafe {
            (mpi().calls.alloc_mem)(len as Aint, mpi().handles.info_null, (&raw mut start).cast())
        };
        Self { start, len }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: allocated in `new`.
        unsafe { (mpi().calls.free_mem)(self.start.cast()) };
    }
}

/// An allocation of at least a byte, with the same value in each.
pub struct Filled {
    allocation: Allocation,
    value: u8,
}

impl Filled {
    pub fn new(len: usize, value: u8) -> Self {
        let allocation = Allocation::new(len.max(1));
        // SAFETY: the allocation is that long.
        unsafe { allocation.start.write_bytes(value, allocation.len) };
        Self { allocation, value }
    }

    /// Whether both ends and the middle still hold the value, as they would not if allocations overlapped.
    pub fn is_intact(&self) -> bool {
        let Allocation { start, len } = self.allocation;
        // SAFETY: each byte is within the allocation, and was written in `new`.
        [0, len / 2, len - 1].iter().all(|&at| unsafe { start.add(at).read() } == self.value)
    }
}

/// An MPI window and the memory behind it, untouched. Making and dropping one are collective.
pub struct Exposure<'w> {
    pub world: &'w World,
    pub handle: Win,
    pub start: *mut c_void,
    memory: Memory,
    _heap: Option<Heap>,
    _allocation: Option<Allocation>,
    pub on_gpu: Option<GpuMemory>,
}

impl<'w> Exposure<'w> {
    pub fn new(world: &'w World, memory: Memory, len: usize) -> Self {
        let heap = matches!(memory, Memory::Malloc | Memory::Dynamic).then(|| Heap::new(len));
        let allocation = matches!(memory, Memory::AllocMem | Memory::DynamicAllocMem)
            .then(|| Allocation::new(len));
        let on_gpu = memory.on_gpu(world, len);
        let mut start = match (&heap, &allocation, &on_gpu) {
            (Some(heap), ..) => heap.start,
            (_, Some(allocation), _) => allocation.start.cast(),
            (.., Some(on_gpu)) => on_gpu.start,
            _ => ptr::null_mut(),
        };
        let len = len as Aint;
        // SAFETY: `start` holds `len` bytes by the time that it is exposed, and until the window is freed.
        let handle = unsafe {
            let (info, mut handle) = (mpi().handles.info_null, Win::UNSET);
            match memory {
                Memory::Allocate => (mpi().calls.win_allocate)(
                    len,
                    1,
                    info,
                    world.comm,
                    (&raw mut start).cast(),
                    &mut handle,
                ),
                Memory::AllocMem | Memory::Malloc | Memory::Cuda => {
                    (mpi().calls.win_create)(start, len, 1, info, world.comm, &mut handle)
                }
                Memory::Dynamic | Memory::DynamicAllocMem => {
                    (mpi().calls.win_create_dynamic)(info, world.comm, &mut handle);
                    (mpi().calls.win_attach)(handle, start, len)
                }
            };
            handle
        };
        Self { world, handle, start, memory, _heap: heap, _allocation: allocation, on_gpu }
    }

    /// The displacement of this rank's first byte.
    pub fn own_displacement(&self) -> Aint {
        if self.memory.is_dynamic() { self.start as Aint } else { 0 }
    }

    /// That of `rank`. Collective.
    pub fn displacement_at(&self, rank: c_int) -> Aint {
        if self.memory.is_dynamic() { self.world.share(rank, self.own_displacement()) } else { 0 }
    }

    /// What serves the window: `rsrdma/` and the path to the target, or else the MPI's own code.
    pub fn served_by(&self) -> String {
        // SAFETY: the window is open.
        let path = |engine: Engine| unsafe { engine.path(self.handle, self.world.target) };
        if let Some(path) = Engine::loaded().and_then(path) {
            return format!("rsrdma/{path}");
        }
        // Open MPI's components, but for `sm`, sign their windows: "rdma window 3".
        // SAFETY: the window is open and the buffer long enough.
        let name =
            text(|buffer, len| unsafe { (mpi().calls.win_get_name)(self.handle, buffer, len) });
        name.split_once(" window")
            .map_or("stock".into(), |(component, _)| format!("stock/{component}"))
    }
}

impl Drop for Exposure<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        // SAFETY: the window is ours. Freeing it detaches its memory, which the fields free afterwards.
        unsafe { (mpi().calls.win_free)(&mut self.handle) };
    }
}
