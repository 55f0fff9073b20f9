//! The ring of one window, and the thread that polls it.

use std::{
    ptr::NonNull,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use osc_rdma::{Result, Window, memory::Allocation};

use super::{
    Ring,
    consumer::{Consumer, PAYLOADS_LEN},
    stream_call::StreamCalls,
};
use crate::{
    gpu::{Gpu, Lease},
    gpus::Gpus,
    sync::lock,
};

/// No kernel can wake the thread, so it polls. After this long without work, it naps between polls.
const NAP_AFTER: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(100);

pub(super) struct Service {
    window: NonNull<Window>,
    /// The ring, and its payloads.
    memory: Allocation,
    pub(super) is_running: AtomicBool,
    consumer: Mutex<Consumer>,
    /// How many application threads want the consumer, which the proxy's thread would otherwise keep.
    callers: AtomicUsize,
    pub(super) stream_calls: StreamCalls,
    /// It outlasts the epochs, since other ranks' kernels may wait for this window in theirs.
    _lease: Lease,
}

// SAFETY: the window outlives the service, and `new` has had it take calls from any thread.
unsafe impl Send for Service {}
// SAFETY: as for `Send`.
unsafe impl Sync for Service {}

impl Service {
    /// # Safety
    /// `window` must neither move nor end before the result.
    pub(super) unsafe fn new(gpus: &Arc<Gpus>, gpu: &Arc<Gpu>, window: &Window) -> Result<Self> {
        let memory = gpu.pinned.allocate(size_of::<Ring>() + PAYLOADS_LEN)?;
        // SAFETY: the memory is new, and has room for a ring.
        unsafe { memory.span().start().write_bytes(0, size_of::<Ring>()) };
        window.admit_threads();
        Ok(Self {
            window: window.into(),
            memory,
            is_running: false.into(),
            consumer: Consumer::new(gpus.clone(), gpu.clone()).into(),
            callers: 0.into(),
            stream_calls: StreamCalls::default(),
            _lease: Lease::new(gpu)?,
        })
    }

    pub(super) fn window(&self) -> &Window {
        // SAFETY: the promise of `new`'s caller.
        unsafe { self.window.as_ref() }
    }

    pub(super) fn ring(&self) -> &Ring {
        // SAFETY: the memory began as zeros, is aligned to a page, and all of a ring is atomic.
        unsafe { &*self.memory.span().start().cast() }
    }

    pub(super) fn payloads(&self) -> *const u8 {
        self.memory.span().start().wrapping_add(size_of::<Ring>())
    }

    /// For an application thread.
    pub(super) fn consumer(&self) -> MutexGuard<'_, Consumer> {
        self.callers.fetch_add(1, Relaxed);
        let consumer = lock(&self.consumer);
        self.callers.fetch_sub(1, Relaxed);
        consumer
    }

    pub(super) fn run(&self) {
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
        let mut consumer = lock(&self.consumer);
        let has_consumed = consumer.consume(self);
        consumer.note(self.window().counters().poll());
        has_consumed | consumer.copy_counters(self.ring(), self.window())
    }
}
