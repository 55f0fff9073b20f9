//! The GPUs that a process has used, and which of them has an address.
//!
//! A stream must not ask the driver, so it goes by what the application's threads have looked up. With one
//! GPU, nothing is noted.

use std::{
    ffi::c_int,
    sync::{
        Arc, RwLock,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use osc_rdma::memory::Span;
use rangemap::RangeMap;

use crate::{
    gpu::Gpu,
    sync::{read, write},
};

/// A GPU's memory lies in aligned frames of this size, which it shares with no other.
pub(crate) const FRAME: usize = 2 << 20;

pub(crate) struct Gpus {
    pub(crate) first: Arc<Gpu>,
    are_several: AtomicBool,
    others: RwLock<Vec<Arc<Gpu>>>,
    /// The device of each address. Those that are missing are the first's.
    owners: RwLock<RangeMap<usize, c_int>>,
}

impl Gpus {
    pub(crate) fn new(first: Arc<Gpu>) -> Self {
        let (are_several, others, owners) = Default::default();
        Self { first, are_several, others, owners }
    }

    pub(crate) fn add(&self, gpu: Arc<Gpu>) {
        write(&self.others).push(gpu);
        self.are_several.store(true, Release);
    }

    #[inline]
    pub(crate) fn are_several(&self) -> bool {
        self.are_several.load(Acquire)
    }

    #[inline]
    pub(crate) fn are_alive(&self) -> bool {
        let is_alive = |gpu: &Arc<Gpu>| gpu.context.is_alive();
        is_alive(&self.first) && (!self.are_several() || read(&self.others).iter().all(is_alive))
    }

    #[inline]
    pub(crate) fn find(&self, device: c_int) -> Option<Arc<Gpu>> {
        match self.first.device() == device {
            true => Some(self.first.clone()),
            false => read(&self.others).iter().find(|gpu| gpu.device() == device).cloned(),
        }
    }

    /// Notes that `gpu` has, or has mapped, this memory. That holds until another is noted there.
    #[inline]
    pub(crate) fn note(&self, memory: impl FnOnce() -> Span, gpu: &Gpu) {
        if self.are_several() {
            let memory = memory();
            let (start, len) = (memory.start().addr(), memory.len().max(1));
            let end = start.saturating_add(len).saturating_add(FRAME - 1) / FRAME * FRAME;
            let frames = start / FRAME * FRAME..end;
            if !frames.is_empty() {
                write(&self.owners).insert(frames, gpu.device());
            }
        }
    }

    /// The GPU that can reach some device memory.
    pub(crate) fn owner(&self, address: *const u8) -> Arc<Gpu> {
        let noted = self.are_several().then(|| read(&self.owners).get(&address.addr()).copied());
        noted.flatten().and_then(|device| self.find(device)).unwrap_or_else(|| self.first.clone())
    }
}
