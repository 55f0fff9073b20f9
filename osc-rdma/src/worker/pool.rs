//! The workers of a process, with their progress threads.
//!
//! A window keeps to one worker, since MPI orders nothing between windows. A program without threads
//! has one. A threaded one gets another for each further window that is alive, up to a limit, since each
//! takes a context of the NIC.

use std::{
    ops::Deref,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use super::{
    Environment, Handler, Status, Worker, credit::Budget, interface::InterfaceId,
    network::WorkerAddress, policy::Policy, progress_thread::ProgressThread,
};
use crate::{
    btl::Btl,
    error::{Awaited, Error, Result},
    platform::{Config, Runtime},
};

pub(crate) struct Pool<H> {
    first: Arc<Worker<H>>,
    /// Filled in order. The flag spares a program with one worker the look at them.
    further: Box<[OnceLock<Arc<Worker<H>>>]>,
    has_further: AtomicBool,
    /// The number of each worker's windows.
    loads: Box<[AtomicUsize]>,
    /// How many of them windows may be assigned to.
    limit: AtomicUsize,
    progress_threads: Mutex<Vec<JoinHandle<()>>>,
    /// Whether every interface has one.
    has_progress_threads: AtomicBool,
    pub(super) waited_nanos: AtomicU64,
    pub(crate) config: Config,
}

impl<H: Handler> Pool<H> {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        config: Config,
        first_address: WorkerAddress,
        most_interfaces: usize,
    ) -> Self {
        let (policy, limit) = (Policy::new(config.helper_thread), config.workers.max(1));
        let (budget, status) = (Arc::new(Budget::new(config.credit)), Status::Running.into());
        let environment = Arc::new(Environment { runtime, policy, budget, status });
        Self {
            first: Arc::new(Worker::new(first_address, most_interfaces, environment)),
            further: (1..limit).map(|_| OnceLock::new()).collect(),
            has_further: false.into(),
            loads: (0..limit).map(|_| 0.into()).collect(),
            limit: limit.into(),
            progress_threads: Mutex::default(),
            has_progress_threads: config.helper_thread.into(),
            waited_nanos: 0.into(),
            config,
        }
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &dyn Runtime {
        &*self.first.environment.runtime
    }

    #[inline]
    pub(crate) fn workers(&self) -> impl Iterator<Item = &Arc<Worker<H>>> {
        std::iter::once(&self.first).chain(self.further.iter().map_while(OnceLock::get))
    }

    /// The worker for a new window: the first, or among threads the one with the fewest windows.
    pub(crate) fn assign(self: &Arc<Self>, is_threaded: bool) -> Assignment<H> {
        let candidates = if is_threaded { self.limit.load(Relaxed) } else { 1 };
        loop {
            let loads = self.loads[..candidates].iter().map(|load| load.load(Relaxed));
            let (load, index) = loads.zip(0..).min().expect("there is a worker");
            // Another thread may be making a window too.
            if self.loads[index].compare_exchange(load, load + 1, Relaxed, Relaxed).is_ok() {
                return Assignment { worker: self.open(index).clone(), pool: self.clone(), index };
            }
        }
    }

    fn open(&self, index: usize) -> &Arc<Worker<H>> {
        let Some(before) = index.checked_sub(1) else { return &self.first };
        let Worker { address, monitors, environment, .. } = &**self.open(before);
        self.has_further.store(true, Relaxed);
        self.further[before].get_or_init(|| {
            let address = WorkerAddress { id: address.id.wrapping_add(1), ..*address };
            Arc::new(Worker::new(address, monitors.len(), environment.clone()))
        })
    }

    /// Puts an open BTL to work, with its progress thread.
    fn add_interface(
        &self,
        index: usize,
        name: &'static str,
        btl: Box<dyn Btl>,
    ) -> Result<InterfaceId> {
        let worker = self.open(index);
        let interface = worker.add_interface(name, btl)?;
        if self.config.helper_thread {
            let shared = worker.clone();
            let run = Box::new(move || ProgressThread::new(&shared, interface).run());
            match self.runtime().spawn_progress_thread(run) {
                Ok(thread) => {
                    worker.monitor(interface).thread.get_or_init(|| thread.thread().clone());
                    self.progress_threads
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .push(thread);
                }
                Err(error) => {
                    self.has_progress_threads.store(false, Relaxed);
                    self.runtime().warn(&format!(
                        "no progress thread for {name} ({error}): peers are served only while this rank is inside MPI"
                    ));
                }
            }
        }
        Ok(interface)
    }

    /// Whether peers are served while the application computes.
    #[inline]
    pub(crate) fn has_progress_threads(&self) -> bool {
        self.has_progress_threads.load(Relaxed)
    }

    /// Tells the user of a wait that has lasted too long, or returns the error with which it has to end.
    pub(crate) fn report_stall(
        &self,
        what: Awaited,
        waited: Duration,
        details: String,
    ) -> Option<Error> {
        if self.config.stall_is_error {
            return Some(Error::Stalled { what, waited, details: details.into() });
        }
        let seconds = waited.as_secs();
        self.runtime().warn(&format!("still waiting, after {seconds} s, for {what}{details}"));
        None
    }

    /// Makes progress on every worker, and returns the number of events.
    #[inline]
    pub(crate) fn progress(&self) -> usize {
        if self.has_further.load(Relaxed) { self.progress_all() } else { self.first.progress() }
    }

    #[inline(never)]
    fn progress_all(&self) -> usize {
        self.workers().map(|worker| worker.progress()).sum()
    }

    /// False if no worker has a finished request.
    #[inline]
    pub(crate) fn may_have_finished_requests(&self) -> bool {
        self.first.has_finished_requests() | self.has_further.load(Relaxed)
    }

    /// Gives everything else in the process a turn.
    #[cold]
    pub(crate) fn take_break(&self) {
        self.progress();
        self.runtime().progress();
    }

    /// The time spent in waits that outlasted a short spin.
    pub(crate) fn waited(&self) -> Duration {
        Duration::from_nanos(self.waited_nanos.load(Relaxed))
    }

    /// Gets the last messages out, ends the progress threads and closes the BTLs.
    pub(crate) fn shutdown(&self) {
        let (runtime, start) = (self.runtime(), self.runtime().now());
        for worker in self.workers() {
            let drain = |locked: &mut super::Locked<H>| {
                Ok(locked.network.is_drained() || {
                    locked.progress(locked.network.all_interfaces(), runtime);
                    false
                })
            };
            while !worker.with(drain).unwrap_or(true) && runtime.now() < start + Policy::DRAIN_LIMIT
            {
                runtime.yield_now();
            }
        }
        _ = self.first.environment.status.compare_exchange(Status::Running, Status::ShutDown);
        self.workers().flat_map(|worker| worker.monitors()).for_each(|(_, monitor)| monitor.wake());
        for thread in self.progress_threads.lock().unwrap_or_else(PoisonError::into_inner).drain(..)
        {
            if thread.join().is_err() {
                runtime.warn("a progress thread has panicked");
            }
        }
        self.workers().for_each(|worker| drop(worker.stop(&mut worker.locked.lock())));
    }
}

/// A window's use of its worker.
pub(crate) struct Assignment<H> {
    worker: Arc<Worker<H>>,
    pub(crate) pool: Arc<Pool<H>>,
    pub(crate) index: usize,
}

impl<H: Handler> Assignment<H> {
    pub(crate) fn add_interface(
        &self,
        name: &'static str,
        btl: Box<dyn Btl>,
    ) -> Result<InterfaceId> {
        self.pool.add_interface(self.index, name, btl)
    }

    /// Moves to the first worker because this one could not open a BTL, and keeps later windows off it.
    pub(crate) fn fall_back(&mut self) {
        self.pool.limit.fetch_min(self.index.max(1), Relaxed);
        *self = self.pool.assign(false);
    }
}

impl<H> Deref for Assignment<H> {
    type Target = Arc<Worker<H>>;

    #[inline]
    fn deref(&self) -> &Arc<Worker<H>> {
        &self.worker
    }
}

impl<H> Drop for Assignment<H> {
    fn drop(&mut self) {
        self.pool.loads[self.index].fetch_sub(1, Relaxed);
    }
}
