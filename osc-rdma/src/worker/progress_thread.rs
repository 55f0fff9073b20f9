//! The progress thread of an interface, which serves peers while the application computes.
//!
//! It takes the worker's lock only if that is free, and never drives the runtime. [`Policy`] decides how
//! it sleeps.

use std::{cell::Cell, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Handler, Locked, Status, Worker,
    interface::{InterfaceId, InterfaceSet},
    monitor::Monitor,
    policy::{Next, Observation, Policy},
};
use crate::btl::Wakeup;

thread_local! {
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is one. It must never wait for the application, as a device's driver may have it.
pub fn is_progress_thread() -> bool {
    IS_PROGRESS_THREAD.get()
}

pub(super) struct ProgressThread<'a, H> {
    worker: &'a Worker<H>,
    interface: InterfaceId,
    monitor: &'a Monitor,
    /// The application's heartbeats as last seen.
    polls: u32,
    traffic: u32,
    last_event: Duration,
    was_asleep: bool,
}

impl<'a, H: Handler> ProgressThread<'a, H> {
    pub(super) fn new(worker: &'a Worker<H>, interface: InterfaceId) -> Self {
        let (monitor, last_event) = (worker.monitor(interface), worker.environment.runtime.now());
        Self { worker, interface, monitor, polls: 0, traffic: 0, last_event, was_asleep: false }
    }

    /// Runs until the workers stop.
    pub(super) fn run(mut self) {
        let Self { worker, monitor, .. } = self;
        IS_PROGRESS_THREAD.set(true);
        while worker.environment.status.load() == Status::Running {
            let polled = worker.locked.try_lock().and_then(|mut locked| {
                worker.step(&mut locked, false, |locked| Ok(self.poll(locked))).ok()
            });
            let mut next = polled.unwrap_or_else(Policy::back_off);
            if monitor.has_send_timer() {
                next = Policy::with_send_timer(next);
            }
            self.was_asleep = matches!(next, Next::Sleep(_));
            match next {
                Next::Poll => std::hint::spin_loop(),
                Next::BackOff(timeout) => monitor.wait_object.back_off(timeout),
                Next::Sleep(timeout) => {
                    monitor.wait_object.sleep(timeout);
                    monitor.is_watched.store(false, Relaxed);
                }
            }
        }
    }

    fn poll(&mut self, locked: &mut Locked<H>) -> Next {
        let Self { worker, interface, monitor, .. } = *self;
        let runtime = &*worker.environment.runtime;
        let has_events = locked.progress(InterfaceSet::NONE.with(interface), runtime) > 0;
        let now = runtime.now();
        if has_events {
            self.last_event = now;
            // More is likely to come while this thread backs off, so the application has to look.
            worker.idle_polls.reset();
        }
        let seen = Observation {
            wakeup: monitor.wait_object.wakeup(),
            was_asleep: self.was_asleep,
            has_events,
            awaits_device: locked.handler.awaits_device(),
            since_last_event: now.saturating_sub(self.last_event),
            application_polls: worker.polls.has_changed(&mut self.polls),
            application_communicates: monitor.traffic.has_changed(&mut self.traffic),
        };
        let next = Policy::after_poll(seen).unwrap_or_else(|| {
            let has_work = locked.handler.has_pending() || locked.network.has_unsent();
            let btl = &mut locked.network.interface(interface).btl;
            Policy::after_arming(seen, btl.arm(), has_work || !btl.is_drained())
        });
        let is_watching = matches!(next, Next::Sleep(_)) && seen.wakeup == Wakeup::Traffic;
        monitor.is_watched.store(is_watching, Relaxed);
        if next != Next::Poll {
            monitor.age_send_timer();
        }
        next
    }
}
