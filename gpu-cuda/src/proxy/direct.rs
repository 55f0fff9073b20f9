//! What kernels keep in the GPU's memory: their tickets, the table of mapped peers, and counters.
//!
//! A kernel cannot afford a trip to the host to notify a mapped peer. So each counter has a second part
//! here, which only kernels raise, and its value is the sum of the two.
//!
//! A rank publishes that part in its control block when the window is made, since a call on a stream is not
//! collective. A peer maps it on first use, and leaves word that it has, so that until then the owner's host
//! need not read it.

use std::{
    collections::HashMap,
    mem::offset_of,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    MAX_COUNTERS, PUBLISHED_WORDS, Result, Window,
    memory::{Allocation, DeviceError, Span},
};

use super::Backend;
use crate::{gpu::Gpu, ipc, memory, spans::Entry, sync::lock};

/// The published words are the length of a share, its bytes, and last whether any kernel has been given it.
const SHARE_LEN: usize = 0;
const IS_IN_USE: usize = PUBLISHED_WORDS - 1;

/// How often a host that waits reads the kernels' counters. Each time takes the GPU's attention.
const READ_INTERVAL: Duration = Duration::from_micros(100);

/// So many states are kept for later windows.
const MOST_UNUSED: usize = 4;

/// `state` of `include/rsrdma_device.cuh`.
#[repr(C, align(128))]
struct State {
    counters: [u64; MAX_COUNTERS],
    awaited: [u64; MAX_COUNTERS],
    tickets_and_counts: [u64; 7],
    stream_calls: u64,
    board: usize,
}

const COUNTERS_LEN: usize = offset_of!(State, awaited);

/// `target` of the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Target {
    pub(super) base: usize,
    pub(super) counters: usize,
    bytes: usize,
    unit: u32,
    counter_count: u16,
    takes_atomics: u8,
    is_mapped: u8,
}

impl Target {
    pub(super) fn is_direct(&self) -> bool {
        self.base != 0
    }

    pub(super) fn takes_atomics(&self) -> bool {
        self.takes_atomics != 0
    }
}

pub(super) struct Direct {
    gpu: Arc<Gpu>,
    backend: Backend,
    /// The counters of other ranks, if they could be mapped.
    peers: HashMap<usize, Option<Allocation>>,
    state: Arc<Allocation>,
    /// Present unless all accumulates on this rank's memory pass through its mailbox.
    contended: Option<Entry>,
    /// This rank's counters as last read, and when.
    counters: [u64; MAX_COUNTERS],
    read_at: Instant,
}

impl Direct {
    pub(super) fn new(gpu: Arc<Gpu>, window: &Window, backend: Backend) -> Result<Self> {
        let (own, ranks) = window.rank_and_size();
        let state = new_state(&gpu, size_of::<State>() + ranks * size_of::<Target>())?;
        let (peers, read_at) = (HashMap::new(), Instant::now());
        let mut this =
            Self { gpu, backend, peers, state, contended: None, counters: [0; _], read_at };

        let Some((memory, _)) = window.device_memory(own) else { return Ok(this) };
        let is_shared = window.neighbours() > 1 && ipc::is_shareable(&this.gpu, memory.start());
        if is_shared {
            this.contended = Some(this.gpu.contend(memory));
            this.publish(window)?;
        }
        Ok(this)
    }

    fn publish(&self, window: &Window) -> Result<()> {
        let Some(words) = window.published(window.rank_and_size().0) else { return Ok(()) };
        let share = ipc::export(&self.gpu, Span::new(self.state(), COUNTERS_LEN))?.description;
        for (word, bytes) in words[SHARE_LEN + 1..IS_IN_USE].iter().zip(share.chunks(8)) {
            word.store(bytemuck::pod_read_unaligned(bytes), Relaxed);
        }
        words[SHARE_LEN].store(share.len() as u64, Release);
        Ok(())
    }

    /// The address of the state.
    pub(super) fn state(&self) -> *mut u8 {
        self.state.span().start()
    }

    /// The address of the count of stream calls that are over.
    pub(super) fn tally(&self) -> usize {
        self.state().addr() + offset_of!(State, stream_calls)
    }

    /// Whether other ranks' kernels may raise this rank's counters.
    pub(super) fn is_published(window: &Window) -> bool {
        let words = window.published(window.rank_and_size().0);
        words.is_some_and(|words| words[SHARE_LEN].load(Relaxed) != 0)
    }

    /// How kernels reach a rank in this epoch.
    pub(super) fn target(&mut self, window: &Window, rank: usize) -> Result<Target> {
        let Some((memory, unit)) = window.device_memory(rank) else { return Ok(Target::zeroed()) };
        let by_proxy = Target { is_mapped: 1, ..Target::zeroed() };
        if self.backend == Backend::Proxy || !window.is_locked(rank) {
            return Ok(by_proxy);
        }
        let for_copies =
            Target { base: memory.start().addr(), bytes: memory.len(), unit, ..by_proxy };
        // Raising a counter takes an atomic too.
        if !self.gpu.has_atomics_on(memory.start()) {
            return Ok(for_copies);
        }
        let Some(counters) = self.counters_of(window, rank) else { return Ok(by_proxy) };
        let (own, ranks) = window.rank_and_size();
        let is_own = rank == own;
        // Under MPS the CPU may well have to apply the other ranks' accumulates, and so this rank's kernels
        // too leave theirs to the mailbox.
        if is_own && (ranks == 1 || !self.gpu.is_shared_by_mps) {
            self.contended.get_or_insert_with(|| self.gpu.contend(memory));
        }
        Ok(Target {
            counters: counters.addr(),
            counter_count: window.counters().number(rank)? as u16,
            takes_atomics: (!is_own || self.contended.is_some()).into(),
            ..for_copies
        })
    }

    fn counters_of(&mut self, window: &Window, rank: usize) -> Option<*mut u8> {
        let (words, gpu) = (window.published(rank)?, &self.gpu);
        let attach = || {
            let len = words[SHARE_LEN].load(Acquire) as usize;
            let share = words.each_ref().map(|word| word.load(Relaxed));
            let bytes = bytemuck::cast_slice(&share[SHARE_LEN + 1..]).get(..len)?;
            ipc::attach(gpu, bytes, COUNTERS_LEN).ok()
        };
        let start = match rank == window.rank_and_size().0 {
            true => self.state(),
            false => self.peers.entry(rank).or_insert_with(attach).as_ref()?.span().start(),
        };
        if words[IS_IN_USE].load(Relaxed) == 0 {
            words[IS_IN_USE].store(1, Release);
        }
        Some(start)
    }

    /// Writes the table of peers, and returns how many others kernels can reach by loads and stores.
    pub(super) fn connect(&mut self, window: &Window) -> Result<usize> {
        let (own, ranks) = window.rank_and_size();
        let targets: Vec<_> =
            (0..ranks).map(|rank| self.target(window, rank)).collect::<Result<_>>()?;
        let is_direct = |rank: &usize| targets[*rank].is_direct();
        let needs_proxy = (0..ranks).find(|rank| window.is_locked(*rank) && !is_direct(rank));
        if let (Backend::Direct, Some(rank)) = (self.backend, needs_proxy) {
            return Err(DeviceError(format!(
                "gpu_backend is direct, but rank {rank} has no GPU memory that this rank maps"
            ))
            .into());
        }
        self.write(size_of::<State>(), bytemuck::cast_slice(&targets))?;
        Ok((0..ranks).filter(|rank| *rank != own && is_direct(rank)).count())
    }

    /// Peers' memory has to be unmapped before they free it.
    pub(super) fn disconnect(&mut self) {
        self.peers.clear();
    }

    /// Leaves the state to a later window, unless a peer's kernels have had it. This rank's must not have.
    pub(super) fn keep_if_unused(&self, window: &Window) {
        let mut unused = lock(&self.gpu.unused_states);
        if !Self::is_in_use(window) && unused.len() < MOST_UNUSED {
            unused.push(self.state.clone());
        }
    }

    /// Zeroes the kernels' part of all counters, and what streams have waited for. No kernel may be using them.
    pub(super) fn zero_counters(&mut self) -> Result<()> {
        self.counters.fill(0);
        self.write(0, &[0; 2 * COUNTERS_LEN])
    }

    /// Forgets what streams have waited for on one counter.
    pub(super) fn zero_awaited(&self, index: usize) -> Result<()> {
        self.write(offset_of!(State, awaited) + index * size_of::<u64>(), &[0; size_of::<u64>()])
    }

    /// How many stream calls are over.
    pub(super) fn stream_calls(&self) -> Result<u64> {
        let mut count = [0; size_of::<u64>()];
        self.read(offset_of!(State, stream_calls), &mut count).map(|()| u64::from_ne_bytes(count))
    }

    fn is_in_use(window: &Window) -> bool {
        let words = window.published(window.rank_and_size().0);
        words.is_some_and(|words| words[IS_IN_USE].load(Acquire) != 0)
    }

    /// What kernels have added to a counter.
    pub(super) fn count(&mut self, window: &Window, index: usize) -> Result<u64> {
        if Self::is_in_use(window) {
            let mut counters = [0; MAX_COUNTERS];
            self.read(0, bytemuck::cast_slice_mut(&mut counters))?;
            (self.counters, self.read_at) = (counters, Instant::now());
        }
        Ok(self.counters[index])
    }

    /// Whether a counter has reached `at_least` with the hosts' part. It may say so a little late.
    pub(super) fn has_reached(
        &mut self,
        window: &Window,
        index: usize,
        by_hosts: u64,
        at_least: u64,
    ) -> bool {
        let reaches = |by_kernels: u64| by_hosts.wrapping_add(by_kernels) >= at_least;
        // After a failure of the GPU, nothing is to wait for ever.
        reaches(self.counters[index])
            || Self::is_in_use(window)
                && self.read_at.elapsed() > READ_INTERVAL
                && self.count(window, index).map_or(true, reaches)
    }

    fn part(&self, offset: usize, len: usize) -> *mut u8 {
        self.state.span().slice(offset, len).expect("it lies within the state").start()
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: `part` has checked the range.
        Ok(unsafe { memory::upload(&self.gpu, self.part(offset, bytes.len()), bytes) }?)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.part(offset, bytes.len());
        // SAFETY: `part` has checked the range.
        Ok(unsafe { memory::download(&self.gpu, bytes, from) }?)
    }
}

/// At least `len` bytes of zeros, but for the address of the board.
fn new_state(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Allocation>> {
    let mut unused = lock(&gpu.unused_states);
    if let Some(index) = unused.iter().position(|state| state.span().len() >= len) {
        return Ok(unused.swap_remove(index));
    }
    drop(unused);
    let (state, board) = (memory::allocate(gpu, len, 128)?, gpu.board.start().addr().to_ne_bytes());
    // SAFETY: the field lies within the state.
    unsafe { memory::upload(gpu, state.span().start().add(offset_of!(State, board)), &board) }?;
    Ok(state.into())
}
