//! The engine of one process: its BTLs, the lock around them, and progress.
//!
//! The lock is held for one step of the [`Exchange`] at a time, never across a wait or a call into the
//! [`Runtime`]. So progress may re-enter from anywhere. What a thread needs to know without the lock is
//! published each time it is released.

mod drivers;
mod helper;
mod wait;

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use spin::{Yield, mutex::SpinMutex};

pub(crate) use drivers::{Candidate, Drivers};
pub(crate) use wait::{Cause, Wait};

use self::helper::Lookout;
use crate::{
    Config, Platform, Result, Runtime, Statistics,
    exchange::{Exchange, LaneId, Lanes},
    memory::SharedMemory,
    wire::WindowId,
};

/// How long [`Engine::shutdown`] tries to get the last messages out.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// After so many calls of progress without an event, only one call in [`DROWSY_PERIOD`] looks for one. That
/// keeps the engine out of the way of a program's other messages.
const ALERT_POLLS: u32 = 1 << 12;
const DROWSY_PERIOD: u32 = 16;

/// The caller's name for a request. See [`Window::watch`](crate::Window::watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

/// Who this process is to its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) host: u64,
    pub(crate) id: u64,
    pub(crate) secret: u64,
}

/// What all windows of a process share. End it with [`Engine::shutdown`].
pub struct Engine {
    exchange: SpinMutex<Exchange, Yield>,
    /// The last published [`Exchange::needs_attention`].
    needs_attention: AtomicBool,
    has_finished_requests: AtomicBool,
    /// Changes whenever the application makes progress, which tells helper threads to stand back.
    polls: AtomicU32,
    /// The calls of progress since its last event.
    idle_polls: AtomicU32,
    /// [`ALERT_POLLS`], unless no helper stands in for a program that seldom calls MPI.
    alert_polls: u32,
    /// One for each lane, filled in order.
    lookouts: Box<[OnceLock<Lookout>]>,
    helpers: Mutex<Vec<JoinHandle<()>>>,
    is_stopping: AtomicBool,
    waited_nanos: AtomicU64,
    next_window: AtomicU32,
    /// False only if [`Exchange::has_lazy_locks`] is. It changes under the lock.
    pub(crate) has_lazy_locks: AtomicBool,
    pub(crate) drivers: Drivers,
    pub(crate) identity: Identity,
    pub(crate) config: Config,
    pub(crate) shared_memory: Option<Arc<dyn SharedMemory>>,
    pub(crate) runtime: Arc<dyn Runtime>,
}

impl Engine {
    /// Makes an engine. It opens no BTL and starts no thread before a window needs them.
    pub fn new(platform: Platform, config: Config) -> Arc<Self> {
        let Platform { drivers, shared_memory, runtime, host, id, secret } = platform;
        Arc::new(Self {
            exchange: SpinMutex::new(Exchange::new(id, secret)),
            needs_attention: AtomicBool::new(false),
            has_finished_requests: AtomicBool::new(false),
            polls: AtomicU32::new(0),
            idle_polls: AtomicU32::new(0),
            alert_polls: if config.helper_thread { ALERT_POLLS } else { u32::MAX },
            lookouts: drivers.iter().map(|_| OnceLock::new()).collect(),
            helpers: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            waited_nanos: AtomicU64::new(0),
            next_window: AtomicU32::new(0),
            has_lazy_locks: AtomicBool::new(false),
            drivers: Drivers::new(drivers),
            identity: Identity { host, id, secret },
            config,
            shared_memory,
            runtime,
        })
    }

    /// Serves peers and moves this process's own traffic on. Returns the number of events.
    ///
    /// With nothing to do it takes a few loads, however many windows there are.
    #[inline]
    pub fn progress(&self) -> usize {
        bump(&self.polls);
        let (idle, needs_attention) = (bump(&self.idle_polls), self.needs_attention.load(Relaxed));
        if idle > self.alert_polls && !idle.is_multiple_of(DROWSY_PERIOD) && !needs_attention {
            return 0;
        }
        self.look(idle, needs_attention)
    }

    #[inline(never)]
    fn look(&self, idle: u32, needs_attention: bool) -> usize {
        let due = self.lookouts().filter(|(_, lookout)| lookout.is_due(needs_attention, idle));
        let lanes = due.fold(Lanes::default(), |lanes, (lane, _)| lanes.with(lane));
        if needs_attention || !lanes.is_empty() { self.progress_on(lanes) } else { 0 }
    }

    #[inline(never)]
    fn progress_on(&self, lanes: Lanes) -> usize {
        let Some(mut exchange) = self.exchange.try_lock() else {
            // The holder makes progress for us, unless it shares our core and we are in its way.
            thread::yield_now();
            return 0;
        };
        let events = if exchange.network.is_open() { exchange.progress(lanes) } else { 0 };
        self.publish(&mut exchange, true);
        if events > 0 {
            self.idle_polls.store(0, Relaxed);
        }
        events
    }

    /// A watched request that has completed since the last call, with its outcome.
    #[inline]
    pub fn finished_request(&self) -> Option<(RequestId, Result<()>)> {
        self.has_finished_requests
            .load(Relaxed)
            .then(|| self.with(|exchange| exchange.finished().pop_front()))?
    }

    /// What this process has done so far. The BTLs' figures go with [`Self::shutdown`].
    pub fn statistics(&self) -> Statistics {
        let waited = Duration::from_nanos(self.waited_nanos.load(Relaxed));
        Statistics { waited, ..self.with(|exchange| exchange.statistics()) }
    }

    /// Stops the helper threads and closes the BTLs. Windows that are still open can only be dropped.
    pub fn shutdown(&self) {
        self.stop_helpers();
        let start = Instant::now();
        while !self.with(|exchange| exchange.network.is_drained()) && start.elapsed() < DRAIN_LIMIT
        {
            self.with(|exchange| exchange.progress(exchange.network.all_lanes()));
            thread::yield_now();
        }
        self.with(|exchange| exchange.network.close());
    }

    pub(crate) fn next_window_id(&self) -> WindowId {
        WindowId(self.next_window.fetch_add(1, Relaxed))
    }

    /// Takes one step, on an application thread. `step` must not wait or call out.
    #[inline(always)]
    pub(crate) fn with<T>(&self, step: impl FnOnce(&mut Exchange) -> T) -> T {
        let mut exchange = self.exchange.lock();
        let outcome = step(&mut exchange);
        self.publish(&mut exchange, true);
        outcome
    }

    #[inline(always)]
    fn publish(&self, exchange: &mut Exchange, by_application: bool) {
        self.needs_attention.store(exchange.needs_attention(), Relaxed);
        self.has_finished_requests.store(!exchange.finished().is_empty(), Relaxed);
        let used = std::mem::take(&mut exchange.network.traffic.used);
        if by_application {
            used.filter_map(|lane| self.lookouts[usize::from(lane.0)].get())
                .for_each(Lookout::note_traffic);
        }
    }

    #[inline(always)]
    fn lookouts(&self) -> impl Iterator<Item = (LaneId, &Lookout)> {
        (0..).map(LaneId).zip(self.lookouts.iter().map_while(OnceLock::get))
    }
}

/// Adds one, cheaply: increments may get lost between threads.
#[inline(always)]
fn bump(counter: &AtomicU32) -> u32 {
    let count = counter.load(Relaxed).wrapping_add(1);
    counter.store(count, Relaxed);
    count
}
