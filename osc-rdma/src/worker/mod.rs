//! A worker: some interfaces, the state of the windows that use them, and one lock around both.
//!
//! It moves packets in order and under credit, and gives their records to a [`Handler`], which alone
//! knows what they mean. The lock is held for one bounded step at a time, never across a wait or the
//! runtime's progress, so progress may re-enter from anywhere. What a thread needs to know without the
//! lock is published each time it is released.
//!
//! All workers of a process have one [`Status`]: running, and then for good either shut down or panicked.

mod batches;
pub(crate) mod credit;
mod datatypes;
pub(crate) mod early;
pub(crate) mod endpoint;
pub(crate) mod interface;
mod monitor;
pub(crate) mod network;
pub(crate) mod policy;
pub(crate) mod pool;
pub(crate) mod progress_thread;
mod transfers;
pub(crate) mod wait;

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crossbeam_utils::atomic::AtomicCell;
use spin::{Yield, mutex::SpinMutex};

use self::{
    credit::Budget,
    endpoint::{Activity, EndpointId},
    interface::{InterfaceId, InterfaceSet},
    monitor::{Heartbeat, Monitor},
    network::{Network, WorkerAddress},
    policy::Policy,
};
use crate::{
    btl::{Btl, BtlError, Event, Token},
    error::{Error, Result},
    platform::Runtime,
    wire::{self, Header, Reader},
};

/// The layer above a worker. It is called under the worker's lock, and must not wait.
pub(crate) trait Handler: Default + Send + 'static {
    /// Takes in the records of the next packet on an endpoint. `None` if one is malformed.
    fn handle_packet(
        &mut self,
        network: &mut Network,
        from: EndpointId,
        records: Reader<'_>,
    ) -> Option<()>;

    fn handle_transfer(&mut self, network: &mut Network, token: Token, outcome: Result<()>);

    /// Nothing more will pass an endpoint.
    fn handle_failure(&mut self, network: &mut Network, endpoint: EndpointId, error: &Error);

    /// The worker has stopped, and its network is gone.
    fn handle_stop(&mut self, error: &Error);

    /// Whether there is work that no event will announce.
    fn has_pending(&self) -> bool;

    /// Goes on with that work, and returns how much of it has moved.
    fn resume(&mut self, network: &mut Network, runtime: &dyn Runtime) -> usize;

    /// Whether some of that work is to answer a peer as soon as a device has finished.
    fn awaits_device(&self) -> bool;

    fn has_transfers(&self) -> bool;

    fn has_finished_requests(&self) -> bool;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Running,
    ShutDown,
    /// A step was cut short, so no worker's state can be trusted.
    Panicked,
}

/// What all workers of a process have in common.
pub(crate) struct Environment {
    pub(crate) runtime: Arc<dyn Runtime>,
    policy: Policy,
    budget: Arc<Budget>,
    status: AtomicCell<Status>,
}

/// Marks the process as panicked, unless the step that it guards ends and forgets it.
struct PanicGuard<'a>(&'a Environment);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        self.0.status.store(Status::Panicked);
    }
}

/// What a worker's lock guards.
pub(crate) struct Locked<H> {
    pub(crate) network: Network,
    pub(crate) handler: H,
}

/// It has its cache lines to itself, so that threads on different workers write none in common.
#[repr(align(128))]
pub(crate) struct Worker<H> {
    locked: SpinMutex<Locked<H>, Yield>,
    /// Whether this worker depends on progress, whatever its peers send.
    needs_attention: AtomicBool,
    has_finished_requests: AtomicBool,
    /// Beats whenever the application makes progress, which tells progress threads to stand back.
    polls: Heartbeat,
    /// The calls of progress since its last event.
    idle_polls: Heartbeat,
    /// One for each interface, filled in order.
    monitors: Box<[OnceLock<Monitor>]>,
    pub(crate) address: WorkerAddress,
    pub(crate) environment: Arc<Environment>,
}

impl<H: Handler> Worker<H> {
    fn new(address: WorkerAddress, most_interfaces: usize, environment: Arc<Environment>) -> Self {
        Self {
            locked: SpinMutex::new(Locked {
                network: Network::new(address),
                handler: H::default(),
            }),
            needs_attention: AtomicBool::new(false),
            has_finished_requests: AtomicBool::new(false),
            polls: Heartbeat::default(),
            idle_polls: Heartbeat::default(),
            monitors: (0..most_interfaces).map(|_| OnceLock::new()).collect(),
            address,
            environment,
        }
    }

    fn add_interface(&self, name: &'static str, btl: Box<dyn Btl>) -> Result<InterfaceId> {
        self.with(|locked| {
            let monitor = Monitor::new(name, btl.wait_object());
            let interface =
                locked.network.add_interface(name, btl, self.environment.budget.clone());
            self.monitors[usize::from(interface.0)].get_or_init(|| monitor);
            Ok(interface)
        })
    }

    /// The interface of the BTL with this name, if it is open.
    pub(crate) fn interface(&self, name: &str) -> Option<InterfaceId> {
        self.monitors().find(|(_, monitor)| monitor.name == name).map(|(interface, _)| interface)
    }

    #[inline]
    fn monitors(&self) -> impl Iterator<Item = (InterfaceId, &Monitor)> {
        (0..).map(InterfaceId).zip(self.monitors.iter().map_while(OnceLock::get))
    }

    #[inline]
    fn monitor(&self, interface: InterfaceId) -> &Monitor {
        self.monitors[usize::from(interface.0)].get().expect("an interface has its monitor")
    }

    /// Takes one step on an application thread, unless the worker has stopped. `step` must not wait.
    #[inline(always)]
    pub(crate) fn with<T>(&self, step: impl FnOnce(&mut Locked<H>) -> Result<T>) -> Result<T> {
        self.step(&mut self.locked.lock(), true, step)
    }

    /// Gives access to a worker in any state, for its counts and the outcomes of its requests.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut Locked<H>) -> T) -> T {
        let mut locked = self.locked.lock();
        let seen = look(&mut locked);
        self.has_finished_requests.store(locked.handler.has_finished_requests(), Relaxed);
        seen
    }

    #[inline(always)]
    fn step<T>(
        &self,
        locked: &mut Locked<H>,
        is_application: bool,
        step: impl FnOnce(&mut Locked<H>) -> Result<T>,
    ) -> Result<T> {
        if self.environment.status.load() != Status::Running {
            return Err(self.stop(locked));
        }
        let guard = PanicGuard(&self.environment);
        // Taken apart, so that success does not copy the room for an error.
        let outcome = match step(locked) {
            Ok(value) => {
                self.publish(locked, is_application);
                Ok(value)
            }
            Err(error) => {
                self.publish(locked, is_application);
                Err(error)
            }
        };
        std::mem::forget(guard);
        outcome
    }

    /// Closes the BTLs and fails all that is under way, since the process has shut down or panicked.
    #[cold]
    fn stop(&self, locked: &mut Locked<H>) -> Error {
        let has_panicked = self.environment.status.load() == Status::Panicked;
        let error = if has_panicked { Error::Panicked } else { Error::ShutDown };
        locked.network.close();
        locked.handler.handle_stop(&error);
        self.publish(locked, false);
        error
    }

    #[inline]
    fn publish(&self, locked: &mut Locked<H>, is_application: bool) {
        locked.report_failures();
        let Locked { network, handler } = locked;
        let needs_attention =
            network.is_waiting() | handler.has_pending() | handler.has_transfers();
        self.needs_attention.store(needs_attention, Relaxed);
        self.has_finished_requests.store(handler.has_finished_requests(), Relaxed);
        if !(network.activity.used.is_empty() & network.activity.timed.is_empty()) {
            self.tell_monitors(&mut network.activity, is_application);
        }
    }

    #[inline(never)]
    fn tell_monitors(&self, activity: &mut Activity, is_application: bool) {
        let (used, timed) =
            (std::mem::take(&mut activity.used), std::mem::take(&mut activity.timed));
        if is_application {
            used.for_each(|interface| self.monitor(interface).note_traffic());
            timed.for_each(|interface| self.monitor(interface).renew_send_timer());
        }
    }

    #[inline]
    pub(crate) fn has_finished_requests(&self) -> bool {
        self.has_finished_requests.load(Relaxed)
    }

    /// Serves peers and moves this worker's own traffic on. Returns the number of events.
    ///
    /// With nothing to do it takes a few loads, however many windows there are.
    #[inline]
    pub(crate) fn progress(&self) -> usize {
        self.polls.beat();
        let (idle_polls, needs_attention) =
            (self.idle_polls.beat(), self.needs_attention.load(Relaxed));
        if needs_attention || self.environment.policy.polls_when_idle(idle_polls) {
            self.progress_if_due(idle_polls, needs_attention)
        } else {
            0
        }
    }

    /// As [`Self::progress`], however long it has been idle.
    #[inline]
    pub(crate) fn progress_eagerly(&self) {
        self.progress_if_due(1, false);
    }

    #[inline(never)]
    fn progress_if_due(&self, idle_polls: u32, needs_attention: bool) -> usize {
        let due =
            self.monitors().filter(|(_, monitor)| monitor.is_due(needs_attention, idle_polls));
        let due: InterfaceSet = due.map(|(interface, _)| interface).collect();
        if needs_attention || !due.is_empty() { self.progress_on(due) } else { 0 }
    }

    #[inline(never)]
    fn progress_on(&self, interfaces: InterfaceSet) -> usize {
        let runtime = &*self.environment.runtime;
        let Some(mut locked) = self.locked.try_lock() else {
            // The holder makes progress for us, unless it shares our core and we are in its way.
            runtime.yield_now();
            return 0;
        };
        let events =
            self.step(&mut locked, true, |locked| Ok(locked.progress(interfaces, runtime)));
        let events = events.unwrap_or(0);
        if events > 0 {
            self.idle_polls.reset();
        }
        events
    }
}

impl<H: Handler> Locked<H> {
    /// Does all that is due, and returns the number of events.
    fn progress(&mut self, interfaces: InterfaceSet, runtime: &dyn Runtime) -> usize {
        let mut events = 0;
        for interface in interfaces {
            events += (0..Policy::EVENTS_PER_POLL).take_while(|_| self.poll(interface)).count();
        }
        events += self.resume(runtime);
        self.network.push_all();
        if self.network.is_waiting() {
            self.network.ring_doorbells(runtime.now());
        }
        events
    }

    /// Handles at most one event of each interface, so that a waiter sees its condition at once.
    #[inline]
    pub(crate) fn poll_once(&mut self, interfaces: InterfaceSet, runtime: &dyn Runtime) {
        for interface in interfaces {
            self.poll(interface);
        }
        self.resume(runtime);
    }

    #[inline]
    fn resume(&mut self, runtime: &dyn Runtime) -> usize {
        if self.handler.has_pending() { self.handler.resume(&mut self.network, runtime) } else { 0 }
    }

    #[inline]
    fn poll(&mut self, interface: InterfaceId) -> bool {
        let Some(event) = self.network.interface(interface).btl.poll() else { return false };
        self.handle(interface, event);
        true
    }

    #[inline(never)]
    fn handle(&mut self, interface: InterfaceId, event: Event) {
        self.network.activity.note_use(interface);
        match event {
            Event::Message(span) if span.is_empty() => {}
            Event::Message(span) => {
                // SAFETY: the BTL keeps the bytes until it is polled or armed, and `receive` does neither.
                let packet = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
                self.receive(interface, Reader(packet));
            }
            Event::Transferred(token, outcome) => {
                let outcome =
                    outcome.map_err(|cause| self.network.interface(interface).error(cause));
                self.handler.handle_transfer(&mut self.network, token, outcome);
            }
            Event::Failed(peer, cause) => self.network.fail(interface, peer, &cause),
        }
    }

    /// Gives a packet to the handler in its turn, with any that came early, and sends the replies.
    #[inline]
    fn receive(&mut self, interface: InterfaceId, mut records: Reader<'_>) {
        let Self { network, handler } = self;
        let Some(header) = Header::decode(&mut records) else { return };
        let Some(from) = network.sender(interface, header.job_key) else {
            return tracing::debug!("dropped a packet without the job's secret");
        };
        if !network.endpoint(from).state.is_next(header.sequence, records.0) {
            return;
        }
        let mut early;
        let mut records = Reader(records.0);
        loop {
            wire::trace("receives", from.index(), records);
            let is_sound = handler.handle_packet(network, from, records).is_some();
            let mut endpoint = network.endpoint(from);
            if !is_sound {
                return endpoint.fail(BtlError::Failed("a peer sent a malformed packet".into()));
            }
            match endpoint.state.next_early() {
                Some(next) => early = next,
                None => return endpoint.push(),
            }
            records = Reader(&early);
        }
    }

    /// Tells the handler of the endpoints that have broken.
    #[inline]
    fn report_failures(&mut self) {
        if !self.network.activity.failures.is_empty() {
            self.report_each_failure();
        }
    }

    #[cold]
    fn report_each_failure(&mut self) {
        for (endpoint, error) in std::mem::take(&mut self.network.activity.failures) {
            self.handler.handle_failure(&mut self.network, endpoint, &error);
        }
    }
}
