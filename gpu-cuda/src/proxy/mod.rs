//! Operations that the GPU starts, and the host thread that carries them out.
//!
//! | File | Job |
//! |---|---|
//! | `ring`, `consumer` | Descriptors from kernels, and turning those into operations |
//! | `direct` | What kernels need to reach mapped peers by themselves |
//! | `on_stream` | Operations and waits in the application's streams |
//!
//! A proxy is stopped or running. It runs from a handle's or stream's first use until its epoch ends.
//! Its thread calls nothing in the driver that waits for a running kernel.

mod consumer;
mod direct;
mod on_stream;
mod ring;

use std::{
    ffi::{c_int, c_void},
    io,
    ptr::NonNull,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, atomic as sync,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use osc_rdma::{
    MAX_COUNTERS, PUBLISHED_WORDS, Result, Window,
    memory::{Allocation, DeviceError},
};

pub use self::on_stream::StreamWork;
use self::{consumer::Consumer, direct::Direct, on_stream::StreamQueue};
use crate::{Cuda, driver::Handle, gpu::Gpu};

const SLOTS: usize = 4096;
type Ring = ring::Ring<MAX_COUNTERS, SLOTS>;

/// No kernel can wake the thread, so it polls. After this long without work, it naps between polls.
const NAP_AFTER: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(100);

/// How often a waiting kernel looks at the kernels' part of a counter for each look at the hosts' part,
/// where other ranks' kernels can raise it.
const SPINS: c_int = 16;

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
#[repr(C)]
pub struct DeviceHandle {
    state: *mut u8,
    ring: *mut u8,
    rank: c_int,
    size: c_int,
    counters: c_int,
    spins: c_int,
}

/// Starts a thread in which the engine drives no other library.
pub type Spawn = fn(Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

/// The proxy of one window.
pub struct Proxy {
    shared: Arc<Shared>,
    spawn: Spawn,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    gpu: Arc<Gpu>,
    window: NonNull<Window>,
    ring: Allocation,
    is_running: AtomicBool,
    /// They are locked in this order. The last is never held across a call of the window.
    work: Mutex<(Consumer, StreamQueue)>,
    direct: Mutex<Direct>,
    /// How many application threads want `work`, which the proxy's thread would otherwise keep.
    callers: AtomicUsize,
}

// SAFETY: the window outlives the proxy, and a window with a device takes calls from any thread.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Proxy {
    /// A stopped proxy, on the process's GPU or else that of this thread's context.
    ///
    /// # Safety
    /// `window` must have `cuda` as its device, and must neither move nor end before the result.
    pub unsafe fn new(cuda: &Cuda, window: &Window, spawn: Spawn) -> Result<Self> {
        let gpu = cuda.current_gpu()?.clone();
        let shared = Shared {
            window: window.into(),
            ring: gpu.allocate_pinned_zeros(size_of::<Ring>())?,
            is_running: false.into(),
            work: (Consumer::new(), StreamQueue::default()).into(),
            direct: Direct::new(gpu.clone(), window.rank_and_size().1)?.into(),
            callers: 0.into(),
            gpu,
        };
        Ok(Self { shared: shared.into(), spawn, thread: Mutex::default() })
    }

    /// A handle for kernels, until the epoch ends. It is collective, also for a rank that has no proxy.
    pub fn handle(this: Result<&Self>, window: &Window, backend: Backend) -> Result<DeviceHandle> {
        let share = |this: &Self| lock(&this.shared.direct).share(window, backend);
        let shares = window
            .gather_on_host(this.as_ref().map_or([0; PUBLISHED_WORDS], |this| share(this)))?;
        let (this, (rank, size)) = (this?, window.rank_and_size());
        let mut direct = lock(&this.shared.direct);
        let others = direct.connect(window, backend, &shares)?;
        let state = direct.state.span().start();
        drop(direct);
        this.start()?;
        tracing::info!("kernels reach {others} other ranks directly, and the rest by the proxy");
        Ok(DeviceHandle {
            state,
            ring: this.shared.ring.span().start(),
            rank: rank as c_int,
            size: size as c_int,
            counters: window.counters().number(rank)? as c_int,
            spins: if others > 0 { SPINS } else { 0 },
        })
    }

    /// Gives `work` its turn in a CUDA stream of this thread's context.
    ///
    /// # Safety
    /// Its buffer must be valid until the stream has passed it.
    pub unsafe fn enqueue(&self, stream: *mut c_void, work: StreamWork) -> Result<()> {
        self.start()?;
        let shared = &*self.shared;
        let (number, enqueue) = shared.work().1.add(&shared.gpu, Handle(stream.addr()), work)?;
        Ok(enqueue().inspect_err(|_| shared.work().1.withdraw(number))?)
    }

    fn start(&self) -> Result<()> {
        let (mut thread, shared) = (lock(&self.thread), self.shared.clone());
        if thread.is_none() {
            shared.work().0.copy_counters(shared.ring(), shared.window());
            shared.is_running.store(true, Relaxed);
            let failure = |cause| DeviceError(format!("cannot start the proxy thread: {cause}"));
            *thread = Some((self.spawn)(Box::new(move || shared.run())).map_err(failure)?);
        }
        Ok(())
    }

    /// Issues what kernels have handed over, and reports an error of theirs or of a stream's.
    pub fn drain(&self) -> Result<()> {
        if !self.shared.is_running.load(Relaxed) {
            return Ok(());
        }
        let (consumer, _) = &mut *self.shared.work();
        consumer.drain(self.shared.ring(), self.shared.window());
        consumer.error.take().map_or(Ok(()), Err)
    }

    /// Waits for the work in streams, ends the thread, and drains the ring.
    pub fn stop(&self) -> Result<()> {
        let Some(thread) = lock(&self.thread).take() else { return Ok(()) };
        let (shared, mut failure) = (&*self.shared, Ok(()));
        let waited = shared.window().await_streams(|| {
            thread::yield_now();
            shared.work().1.is_empty() || {
                failure = shared.gpu.check();
                failure.is_err()
            }
        });
        let drained = self.drain();
        shared.is_running.store(false, Relaxed);
        _ = thread.join();
        shared.work().1.clear();
        failure?;
        waited.and(drained)
    }

    /// Unmaps what belongs to peers. The proxy must be stopped.
    pub fn disconnect(&self) {
        lock(&self.shared.direct).disconnect();
    }

    /// What kernels have added to one of this rank's counters, beside what the window has counted.
    pub fn count(&self, index: usize) -> Result<u64> {
        lock(&self.shared.direct).count(index)
    }

    /// Whether a counter, of which the window has counted `by_hosts`, has reached `at_least`.
    pub fn has_reached(&self, index: usize, by_hosts: u64, at_least: u64) -> bool {
        lock(&self.shared.direct).has_reached(index, by_hosts, at_least)
    }

    /// Zeroes the kernels' part of all counters. No rank may have an epoch open.
    pub fn zero_counters(&self) -> Result<()> {
        lock(&self.shared.direct).zero_counters()
    }

    /// Zeroes a counter, and returns the value that it had.
    pub fn reset(&self, index: usize) -> Result<u64> {
        let (shared, window) = (&*self.shared, self.shared.window());
        window.counters().peek(index)?;
        let (consumer, _) = &mut *shared.work();
        let by_kernels = self.count(index)?;
        // Only kernels may write their part, so the hosts' part cancels it.
        let by_hosts = window.counters().replace(index, by_kernels.wrapping_neg())?;
        consumer.copy_counters(shared.ring(), window);
        Ok(by_hosts.wrapping_add(by_kernels))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_running.store(false, Relaxed);
        lock(&self.thread).take().map(JoinHandle::join);
    }
}

impl Shared {
    fn window(&self) -> &Window {
        // SAFETY: the promise of `Proxy::new`'s caller. The thread ends before the proxy does.
        unsafe { self.window.as_ref() }
    }

    fn ring(&self) -> &Ring {
        // SAFETY: the memory began as zeros, is aligned to a page, and all of a ring is atomic.
        unsafe { &*self.ring.span().start().cast() }
    }

    /// For an application thread.
    fn work(&self) -> MutexGuard<'_, (Consumer, StreamQueue)> {
        self.callers.fetch_add(1, Relaxed);
        let work = lock(&self.work);
        self.callers.fetch_sub(1, Relaxed);
        work
    }

    fn run(&self) {
        let mut last_work = Instant::now();
        while self.is_running.load(Relaxed) {
            if self.callers.load(Relaxed) == 0 && self.take_turn() {
                last_work = Instant::now();
            } else if last_work.elapsed() > NAP_AFTER {
                thread::sleep(NAP);
            } else {
                thread::yield_now();
            }
        }
    }

    /// Returns whether there was anything to do.
    fn take_turn(&self) -> bool {
        let ((consumer, streams), ring, window) =
            (&mut *lock(&self.work), self.ring(), self.window());
        let has_consumed = consumer.consume(ring, window);
        consumer.note(window.counters().poll());
        let has_counted = consumer.copy_counters(ring, window);
        let has_passed = streams.advance(|work| match *work {
            StreamWork::Wait { counter, at_least } => {
                lock(&self.direct).has_reached(counter, consumer.counters[counter], at_least)
            }
            StreamWork::Write(ref write) => {
                // SAFETY: the promise of `Proxy::enqueue`'s caller.
                consumer.note(unsafe { write.carry_out(window) });
                true
            }
        });
        has_consumed | has_counted | has_passed
    }
}
