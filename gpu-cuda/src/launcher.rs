//! The thread that calls the driver once kernels may be waiting for this process.
//!
//! Any call of the driver may last until such a kernel ends. So from then on, the engine's threads make none:
//! they post their batches to the mailbox, where a waiting kernel finds them. In case none is waiting, this
//! thread launches a kernel for each. It holds no lock, so nothing depends on its getting through.

use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard},
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

use osc_rdma::memory::DeviceError;

use crate::{copy_engine::CopyEngine, driver::Result, gpu::Gpu, lock};

/// The pinned memory that is registered beforehand. Credit bounds what arrives to 48 MiB, and a proxy
/// bounds what it has under way.
const RESERVE: usize = 64 << 20;
/// How long the thread polls for the next batch, since waking it would take longer than a launch.
const LINGER: Duration = Duration::from_millis(2);
/// A launch that has not run after this long is taken to have no room on the GPU. One may slip in whenever
/// a block ends, so the GPU counts as full until as long after the copy engine last had to serve.
const STARVED_AFTER: Duration = Duration::from_millis(250);
/// A kernel that is waiting takes a batch within this time.
const HEAD_START: Duration = Duration::from_micros(50);
/// Between the polls of a batch that nothing can serve yet.
const NAP: Duration = Duration::from_micros(100);

/// How batches reach the GPU.
#[derive(Default)]
pub(crate) enum Route {
    /// Whoever has one launches it.
    #[default]
    Launched,
    /// Through the mailbox, with the launcher's thread to wake.
    Posted(Thread),
}

#[derive(Default)]
pub(crate) struct Launcher {
    /// The number of leases, and the thread while there are any.
    leases: Mutex<(usize, Option<JoinHandle<()>>)>,
    route: RwLock<Route>,
    /// Why the GPU will serve no more batches.
    failure: OnceLock<DeviceError>,
}

impl Launcher {
    /// The route, which cannot change while it is held.
    pub(crate) fn route(&self) -> RwLockReadGuard<'_, Route> {
        self.route.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the thread has found that the GPU has.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// Keeps the launcher running. Kernels may wait for this process only while there is one.
pub(crate) struct Lease(Arc<Gpu>);

impl Lease {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (count, thread) = &mut *lock(&gpu.launcher.leases);
        if *count == 0 {
            let engine = gpu.is_shared_by_mps.then(|| CopyEngine::new(gpu)).transpose()?;
            gpu.pinned.reserve(&gpu.driver, &gpu.enter()?, RESERVE)?;
            let mut route = gpu.launcher.route.write().unwrap_or_else(PoisonError::into_inner);
            // No waiting kernel could stand in for an earlier launch.
            gpu.drain()?;
            let own = gpu.clone();
            let started = gpu.spawn("launcher", move || {
                _ = run(&own, engine).map_err(|error| own.launcher.failure.set(error));
            })?;
            *route = Route::Posted(thread.insert(started).thread().clone());
        }
        *count += 1;
        Ok(Self(gpu.clone()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Launcher { leases, route, .. } = &self.0.launcher;
        let (count, thread) = &mut *lock(leases);
        *count -= 1;
        if let Some(thread) = thread.take_if(|_| *count == 0) {
            *route.write().unwrap_or_else(PoisonError::into_inner) = Route::Launched;
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

/// It has one launch under way at a time, since those that cannot run would fill the driver's queue.
fn run(gpu: &Gpu, mut engine: Option<CopyEngine>) -> Result<()> {
    let (mut launched_at, mut served_at) = (Instant::now(), None::<Instant>);
    let (mut last_number, mut posted_at) = (0, Instant::now());
    loop {
        let is_needed = matches!(*gpu.launcher.route(), Route::Posted(_));
        let Some(post) = gpu.mailbox.pending() else {
            match is_needed {
                false => return Ok(()),
                true if posted_at.elapsed() > LINGER => thread::park(),
                true => thread::yield_now(),
            }
            continue;
        };
        if last_number != post.number {
            (last_number, posted_at) = (post.number, Instant::now());
        }
        if gpu.is_idle()? && !gpu.mailbox.is_over(post.number) {
            gpu.launch_for_mailbox(post)?;
            launched_at = Instant::now();
        }
        let is_full = launched_at.elapsed() > STARVED_AFTER
            || served_at.is_some_and(|at| at.elapsed() < STARVED_AFTER);
        if let Some(engine) =
            engine.as_mut().filter(|_| is_full && posted_at.elapsed() > HEAD_START)
            && engine.serve(post)?
        {
            if served_at.replace(Instant::now()).is_none() {
                tracing::info!("the GPU is full, so its copy engines and the CPU apply operations");
            }
        } else if is_full && posted_at.elapsed() > LINGER {
            thread::sleep(NAP);
        } else {
            thread::yield_now();
        }
    }
}
