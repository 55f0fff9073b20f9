//! Operations that the GPU starts, and the host thread that carries them out.
//!
//! | File | Job |
//! |---|---|
//! | `ring`, `service`, `consumer` | Descriptors from kernels, the thread, and turning those into operations |
//! | `direct` | What kernels need to reach mapped peers by themselves |
//! | `on_stream`, `indexed`, `stream_call` | Operations and waits in the application's streams |
//! | `layer` | The window's calls that wait for all those |
//!
//! A proxy is stopped or running. It runs from a handle's or stream's first use until its epoch ends, or
//! for good once a graph has captured a call.

mod consumer;
mod direct;
mod indexed;
mod layer;
mod on_stream;
mod ring;
mod service;
mod stream_call;

use std::{
    ffi::c_int,
    ptr::{self, NonNull},
    sync::{
        Arc, Mutex, OnceLock, atomic as sync,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use osc_rdma::{MAX_COUNTERS, Result, Window, memory::DeviceError};

use self::{direct::Direct, service::Service};
pub use self::{layer::Proxied, on_stream::Threshold};
use crate::{blocking_copies, cuda::Cuda, gpu::Gpu, gpus::Gpus, sync::lock};

const SLOTS: usize = 4096;
type Ring = ring::Ring<MAX_COUNTERS, SLOTS>;

/// How often a waiting kernel looks at the kernels' part of a counter for each look at the host's memory,
/// where other ranks' kernels can raise it.
const SPINS: c_int = 32;

/// How kernels reach their targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Each in the best way that there is.
    Auto,
    /// By loads and stores.
    Direct,
    /// Through the proxy.
    Proxy,
}

/// `RSRDMA_Device_handle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceHandle {
    state: *mut u8,
    ring: *const Ring,
    rank: c_int,
    size: c_int,
    counters: c_int,
    spins: c_int,
}

/// The proxy of one window.
pub struct Proxy {
    cuda: Arc<Cuda>,
    gpus: Arc<Gpus>,
    gpu: Arc<Gpu>,
    window: NonNull<Window>,
    /// It is locked after the service's consumer, and never by the proxy's thread.
    direct: Mutex<Direct>,
    /// Made on first use.
    service: OnceLock<Arc<Service>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// How many calls have been given to streams, outside graphs, and how many are known to be over.
    stream_calls: AtomicU64,
    stream_calls_over: AtomicU64,
    has_graphs: AtomicBool,
    /// Whether a stream has waited for [`Threshold::Further`].
    has_awaited: AtomicBool,
}

// SAFETY: the window outlives the proxy, and is called by no thread that the application could not use.
unsafe impl Send for Proxy {}
// SAFETY: as for `Send`.
unsafe impl Sync for Proxy {}

impl Proxy {
    /// A stopped proxy, on the GPU that reaches the window's memory, or else that of this thread's context.
    ///
    /// Other ranks' kernels reach this rank directly only if it is made before they first try.
    ///
    /// # Safety
    /// `window` must have `cuda` as its device, and must neither move nor end before the result.
    pub unsafe fn new(cuda: &Arc<Cuda>, window: &Window, backend: Backend) -> Result<Self> {
        let (own, ranks) = window.rank_and_size();
        let memory = [own].into_iter().chain(0..ranks).find_map(|rank| window.device_memory(rank));
        let (gpus, gpu) = cuda.gpu_for(memory.map(|(span, _)| span))?;
        Ok(Self {
            cuda: cuda.clone(),
            window: window.into(),
            direct: Direct::new(gpu.clone(), window, backend)?.into(),
            gpus,
            gpu,
            service: OnceLock::new(),
            thread: Mutex::default(),
            stream_calls: 0.into(),
            stream_calls_over: 0.into(),
            has_graphs: false.into(),
            has_awaited: false.into(),
        })
    }

    fn window(&self) -> &Window {
        // SAFETY: the promise of `new`'s caller.
        unsafe { self.window.as_ref() }
    }

    /// False once the GPU has been reset. It then refuses all that involves the GPU.
    pub fn is_alive(&self) -> bool {
        self.gpu.is_alive()
    }

    /// A handle for kernels, until the epoch ends.
    pub fn handle(&self) -> Result<DeviceHandle> {
        self.gpu.check_alive()?;
        let others = lock(&self.direct).connect(self.window())?;
        tracing::info!("kernels reach {others} other ranks directly, and the rest by the proxy");
        self.start(false)
    }

    /// Starts the thread unless it runs, and gives a handle, whose table of peers may be stale.
    fn start(&self, is_capturing: bool) -> Result<DeviceHandle> {
        let (mut thread, window) = (lock(&self.thread), self.window());
        let service = match self.service.get() {
            Some(service) => service,
            None => {
                if !is_capturing {
                    blocking_copies::enforce_in_context(&self.gpu)?;
                }
                // SAFETY: the promise of `new`'s caller. The thread ends before the proxy does.
                let service = unsafe { Service::new(&self.gpus, &self.gpu, window) }?;
                self.service.get_or_init(|| service.into())
            }
        };
        if thread.is_none() {
            service.consumer().copy_counters(service.ring(), window);
            service.is_running.store(true, Relaxed);
            let own = service.clone();
            let started = self.gpu.options.process.spawn(Box::new(move || own.run()));
            let failure = |cause| DeviceError(format!("cannot start the proxy thread: {cause}"));
            *thread = Some(started.map_err(failure)?);
        }
        let (rank, size) = window.rank_and_size();
        Ok(DeviceHandle {
            state: lock(&self.direct).state(),
            ring: ptr::from_ref(service.ring()),
            rank: rank as c_int,
            size: size as c_int,
            counters: window.counters().number(rank)? as c_int,
            spins: if Direct::is_published(window) { SPINS } else { 0 },
        })
    }

    /// The service, while its thread runs.
    #[inline]
    fn running(&self) -> Option<&Arc<Service>> {
        self.service.get().filter(|service| service.is_running.load(Relaxed))
    }

    /// Issues what kernels have handed over, and reports an error of theirs or of a stream's.
    pub fn drain(&self) -> Result<()> {
        let Some(service) = self.running() else { return Ok(()) };
        let mut consumer = service.consumer();
        consumer.drain(service);
        consumer.error.take().map_or(Ok(()), Err)
    }

    /// Waits for the calls in streams and drains the ring. It stops, unless a graph may need it in a later epoch.
    pub fn end_epoch(&self) -> Result<()> {
        if self.running().is_none() {
            return Ok(());
        }
        let outcome = self.await_streams().and(self.drain());
        if !self.has_graphs.load(Relaxed) {
            self.stop();
        }
        outcome
    }

    fn await_streams(&self) -> Result<()> {
        let (enqueued, mut failure) = (self.stream_calls.load(Relaxed), Ok(()));
        if self.stream_calls_over.swap(enqueued, Relaxed) == enqueued {
            return Ok(());
        }
        let waited = self.window().await_streams(|| {
            thread::yield_now();
            let over = lock(&self.direct).stream_calls();
            over.map_err(|error| failure = Err(error)).ok().is_none_or(|over| over >= enqueued)
        });
        failure.and(waited)
    }

    fn stop(&self) {
        if let (Some(thread), Some(service)) = (lock(&self.thread).take(), self.service.get()) {
            service.is_running.store(false, Relaxed);
            _ = thread.join();
        }
    }

    /// Stops for good, and unmaps what belongs to peers.
    pub fn close(&self) -> Result<()> {
        self.end_epoch()?;
        self.stop();
        lock(&self.direct).disconnect();
        Ok(())
    }

    /// What kernels have added to one of this rank's counters, beside what the window has counted.
    pub fn count(&self, index: usize) -> Result<u64> {
        lock(&self.direct).count(self.window(), index)
    }

    /// Whether a counter, of which the window has counted `by_hosts`, has reached `at_least`.
    pub fn has_reached(&self, index: usize, by_hosts: u64, at_least: u64) -> bool {
        lock(&self.direct).has_reached(self.window(), index, by_hosts, at_least)
    }

    /// Gives this rank `number` counters, and zeroes them. It is collective, outside access epochs.
    pub fn set_counters(this: Option<&Self>, window: &Window, number: usize) -> Result<()> {
        window.counters().set_number(number)?;
        let zeroed = this.map_or(Ok(()), |this| {
            this.copy_counters();
            lock(&this.direct).zero_counters()
        });
        // A neighbour's stream may raise the kernels' part as soon as it has returned.
        zeroed.and(if window.has_device_memory() { window.await_ranks() } else { Ok(()) })
    }

    /// Zeroes a counter, and returns the value that it had.
    pub fn reset(&self, index: usize) -> Result<u64> {
        let counters = self.window().counters();
        counters.peek(index)?;
        if self.has_awaited.load(Relaxed) {
            lock(&self.direct).zero_awaited(index)?;
        }
        let by_kernels = self.count(index)?;
        // Only kernels may write their part, so the hosts' part cancels it.
        let by_hosts = counters.replace(index, by_kernels.wrapping_neg())?;
        self.copy_counters();
        Ok(by_hosts.wrapping_add(by_kernels))
    }

    /// Shows kernels the hosts' part of the counters as it is now.
    fn copy_counters(&self) {
        if let Some(service) = self.service.get() {
            service.consumer().copy_counters(service.ring(), self.window());
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop();
        if self.service.get().is_none() {
            lock(&self.direct).keep_if_unused(self.window());
        }
    }
}
