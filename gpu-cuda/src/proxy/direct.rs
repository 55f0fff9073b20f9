//! What kernels keep in the GPU's memory: their tickets, the table of mapped peers, and counters.
//!
//! A kernel cannot afford a trip to the host to notify a mapped peer. So each counter has a second part
//! here, which only kernels raise, and its value is the sum of the two.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    MAX_COUNTERS, PUBLISHED_WORDS, Result, Window,
    memory::{Allocation, DeviceError, Span},
};

use super::Backend;
use crate::{gpu::Gpu, ipc};

const COUNTERS_LEN: usize = MAX_COUNTERS * size_of::<u64>();
/// The size of `state` in `include/rsrdma_device.cuh`.
const STATE_LEN: usize = COUNTERS_LEN + 128;

/// How often a host that waits reads the kernels' counters. Each time takes the GPU's attention.
const READ_INTERVAL: Duration = Duration::from_micros(100);

/// `target` of `include/rsrdma_device.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Target {
    base: usize,
    counters: usize,
    bytes: usize,
    unit: u32,
    counter_count: u32,
}

pub(super) struct Direct {
    gpu: Arc<Gpu>,
    /// The counters of other ranks.
    peers: HashMap<usize, Allocation>,
    pub(super) state: Allocation,
    /// Whether any kernel has been given this rank's counters.
    is_shared: bool,
    /// Those as last read, and when.
    counters: [u64; MAX_COUNTERS],
    read_at: Instant,
}

impl Direct {
    pub(super) fn new(gpu: Arc<Gpu>, ranks: usize) -> Result<Self> {
        let state = gpu.allocate(STATE_LEN + ranks * size_of::<Target>(), 128)?;
        let (peers, read_at) = (HashMap::new(), Instant::now());
        Ok(Self { gpu, peers, state, is_shared: false, counters: [0; _], read_at })
    }

    fn own_counters(&self) -> Span {
        Span::new(self.state.span().start(), COUNTERS_LEN)
    }

    /// What other ranks need to map this one's counters. Zeros if they are not to.
    pub(super) fn share(&mut self, window: &Window, backend: Backend) -> [u64; PUBLISHED_WORDS] {
        let mut words = [0; _];
        if backend != Backend::Proxy && window.device_memory(window.rank_and_size().0).is_some() {
            self.is_shared = true;
            if let Ok(share) = ipc::export(&self.gpu, self.own_counters()) {
                let bytes = share.description;
                words[0] = bytes.len() as u64;
                bytemuck::cast_slice_mut(&mut words[1..])[..bytes.len()].copy_from_slice(&bytes);
            }
        }
        words
    }

    /// Writes the table of peers, and returns how many others kernels can reach by loads and stores.
    pub(super) fn connect(
        &mut self,
        window: &Window,
        backend: Backend,
        shares: &[(usize, [u64; PUBLISHED_WORDS])],
    ) -> Result<usize> {
        let (own, ranks) = window.rank_and_size();
        let mut targets = vec![Target::zeroed(); ranks];
        for (rank, share) in shares.iter().filter(|_| backend != Backend::Proxy) {
            let Some((memory, unit)) = window.device_memory(*rank) else { continue };
            let counters =
                if *rank == own { Some(self.own_counters()) } else { self.map(*rank, share) };
            if let Some(counters) = counters.filter(|_| window.is_locked(*rank)) {
                targets[*rank] = Target {
                    base: memory.start().addr(),
                    counters: counters.start().addr(),
                    bytes: memory.len(),
                    unit,
                    counter_count: window.counters().number(*rank)? as u32,
                };
            }
        }
        let is_direct = |rank: &usize| targets[*rank].base != 0;
        let needs_proxy = (0..ranks).find(|rank| window.is_locked(*rank) && !is_direct(rank));
        if let (Backend::Direct, Some(rank)) = (backend, needs_proxy) {
            return Err(DeviceError(format!(
                "osc_rsrdma_gpu_backend is direct, but rank {rank} has no GPU memory that this rank maps"
            ))
            .into());
        }
        let table = self.state.span().start().wrapping_add(STATE_LEN);
        // SAFETY: the state has room for a target for each rank.
        unsafe { self.gpu.copy(table, targets.as_ptr().cast(), size_of_val(&targets[..])) }?;
        Ok((0..ranks).filter(|rank| *rank != own && is_direct(rank)).count())
    }

    fn map(&mut self, rank: usize, share: &[u64; PUBLISHED_WORDS]) -> Option<Span> {
        let bytes = bytemuck::cast_slice(&share[1..]).get(..share[0] as usize)?;
        let mapping = match self.peers.entry(rank) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(ipc::attach(&self.gpu, bytes, COUNTERS_LEN).ok()?),
        };
        Some(mapping.span())
    }

    /// Peers' memory has to be unmapped before they free it.
    pub(super) fn disconnect(&mut self) {
        self.peers.clear();
    }

    /// No kernel of any rank may have a handle.
    pub(super) fn zero_counters(&mut self) -> Result<()> {
        self.counters.fill(0);
        let to = self.own_counters().start();
        // SAFETY: both have room for all counters.
        Ok(unsafe { self.gpu.copy(to, self.counters.as_ptr().cast(), COUNTERS_LEN) }?)
    }

    /// What kernels have added to a counter.
    pub(super) fn count(&mut self, index: usize) -> Result<u64> {
        if self.is_shared {
            let from = self.own_counters().start();
            // SAFETY: both have room for all counters.
            unsafe { self.gpu.copy(self.counters.as_mut_ptr().cast(), from, COUNTERS_LEN) }?;
            self.read_at = Instant::now();
        }
        Ok(self.counters[index])
    }

    /// Whether a counter has reached `at_least` with the hosts' part. It may say so a little late.
    pub(super) fn has_reached(&mut self, index: usize, by_hosts: u64, at_least: u64) -> bool {
        let reaches = |by_kernels: u64| by_hosts.wrapping_add(by_kernels) >= at_least;
        // After a failure of the GPU, nothing is to wait for ever.
        reaches(self.counters[index])
            || self.is_shared
                && self.read_at.elapsed() > READ_INTERVAL
                && self.count(index).map_or(true, reaches)
    }
}
