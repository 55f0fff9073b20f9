//! What the windows of a process share: its drivers, its workers and its kinds of memory.

use std::{
    any::Any,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use crate::{
    completion::{RequestId, Stage, Unflushed},
    drivers::Drivers,
    error::Result,
    memory::{Device, SharedMemory, process_locks::KeptProcessLocks},
    platform::{Config, Platform},
    protocol::{Dispatcher, Except},
    statistics::Statistics,
    threads::Threads,
    warnings::Warnings,
    wire::WindowId,
    worker::{network::WorkerAddress, pool::Pool},
};

/// What all windows of a process share. End it with [`Engine::shutdown`].
pub struct Engine {
    pub(crate) pool: Arc<Pool<Dispatcher>>,
    pub(crate) threads: Arc<Threads>,
    pub(crate) unflushed: Arc<Unflushed>,
    pub(crate) range_locks: KeptProcessLocks,
    /// What set-up keeps of earlier windows. Only it knows the type.
    pub(crate) precedents: OnceLock<Box<dyn Any + Send + Sync>>,
    pub(crate) warnings: Arc<Warnings>,
    pub(crate) drivers: Drivers,
    pub(crate) host: u64,
    pub(crate) shared_memory: Option<Arc<dyn SharedMemory>>,
    pub(crate) device: Option<Arc<dyn Device>>,
    /// What all ranks must have in common, each as "name = value".
    pub(crate) agreed: Vec<String>,
    next_window: AtomicU32,
}

impl Engine {
    /// Makes an engine. It opens no BTL and starts no thread before a window needs them.
    pub fn new(platform: Platform, config: Config) -> Arc<Self> {
        let Platform { drivers, shared_memory, device, runtime, host, id, secret } = platform;
        let transports: Vec<_> = drivers.iter().map(|driver| driver.name()).collect();
        let agreed = config.agreed.iter().map(|(name, value)| format!("{name} = {value}"));
        let agreed = agreed.chain([format!("transports = {}", transports.join(","))]).collect();
        Arc::new(Self {
            agreed,
            warnings: Arc::new(Warnings::new(runtime.clone())),
            unflushed: Arc::new(Unflushed::new(runtime.clone())),
            pool: Arc::new(Pool::new(runtime, config, WorkerAddress { id, secret }, drivers.len())),
            threads: Arc::new(Threads::new()),
            range_locks: KeptProcessLocks::default(),
            precedents: OnceLock::new(),
            drivers: Drivers::new(drivers),
            host,
            shared_memory,
            device,
            next_window: AtomicU32::new(0),
        })
    }

    /// Serves peers and moves this process's own traffic on. Returns the number of events.
    ///
    /// With nothing to do it takes a few loads, however many windows there are.
    #[inline]
    pub fn progress(&self) -> usize {
        self.pool.progress()
    }

    /// Whether [`Self::complete_unflushed`] may have something to do.
    #[inline]
    pub fn may_have_unflushed(&self) -> bool {
        self.unflushed.may_have(Stage::Issued)
    }

    /// Completes the operations that another rank may count on once it hears from this one, flushed or not.
    /// The library calls it before each message and collective, and is not entered again.
    pub fn complete_unflushed(&self) {
        self.unflushed.complete(&self.pool, Stage::Issued, Except::Nothing);
    }

    /// A watched request that has completed since the last call, with its outcome.
    #[inline]
    pub fn finished_request(&self) -> Option<(RequestId, Result<()>)> {
        self.pool.may_have_finished_requests().then(|| self.take_finished_request())?
    }

    #[inline(never)]
    fn take_finished_request(&self) -> Option<(RequestId, Result<()>)> {
        let mut workers = self.pool.workers().filter(|worker| worker.has_finished_requests());
        workers.find_map(|worker| worker.inspect(|locked| locked.handler.finished_request()))
    }

    /// What this process has done so far. The BTLs' figures go with [`Self::shutdown`].
    pub fn statistics(&self) -> Statistics {
        let mut statistics = Statistics { waited: self.pool.waited(), ..Statistics::default() };
        self.threads.add_to(&mut statistics);
        for worker in self.pool.workers() {
            worker.inspect(|locked| {
                locked.network.add_to(&mut statistics);
                statistics.private_operations += locked.handler.private_operations();
            });
        }
        statistics
    }

    /// Stops the progress threads and closes the BTLs. Windows that are still open can only be dropped.
    pub fn shutdown(&self) {
        self.pool.shutdown();
        self.range_locks.release();
    }

    pub(crate) fn next_window_id(&self) -> WindowId {
        WindowId(self.next_window.fetch_add(1, Relaxed))
    }
}
