//! The helper threads, which serve peers while the application computes.
//!
//! Each lane has one. It sleeps on the BTL's [`WaitObject`], takes the engine's lock only if it is free, and
//! never calls into the runtime.
//!
//! A thread asleep on a socket is woken by every packet, which would slow an application that polls. So
//! while the application carries the traffic, the helper *naps* on a timer instead, and looks once after
//! each nap. While the helper sleeps on the watch, the application's idle progress leaves the lane to it
//! and saves a system call.

use std::{
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{Engine, bump};
use crate::{
    btl::{Btl, WaitObject, Wakeup},
    exchange::{LaneId, Lanes},
};

/// The longest that a request waits for a target that has just stopped polling.
const NAP: Duration = Duration::from_micros(650);

/// Bounds the harm of a provider that misses a wake-up.
const LONG_SLEEP: Duration = Duration::from_millis(250);

/// How long a nudged helper stays for more, since the next nudge would take as long to come.
const LINGER: Duration = Duration::from_micros(30);

/// Idle progress looks at a lane this rarely while its helper watches it.
const RARELY: u32 = 1024;

/// What threads know of a lane without the engine's lock.
pub(super) struct Lookout {
    watch: Arc<dyn WaitObject>,
    wakeup: Wakeup,
    /// Whether traffic would wake the helper.
    is_watched: AtomicBool,
    /// Changes whenever the application sends or receives on the lane.
    traffic: AtomicU32,
}

impl Lookout {
    /// Whether the application's `polls`-th idle call of progress should poll the lane.
    #[inline]
    pub(super) fn is_due(&self, needs_attention: bool, polls: u32) -> bool {
        (needs_attention || !self.is_watched.load(Relaxed) || polls.is_multiple_of(RARELY))
            && self.watch.may_have_events()
    }

    /// Called under the engine's lock, like the store that sets `is_watched`.
    #[inline]
    pub(super) fn note_traffic(&self) {
        bump(&self.traffic);
        if self.is_watched.load(Relaxed) {
            self.is_watched.store(false, Relaxed);
            self.watch.wake();
        }
    }
}

/// Tells whether a counter has moved since the last look.
#[derive(Default)]
struct Glance(u32);

impl Glance {
    fn has_moved(&mut self, counter: &AtomicU32) -> bool {
        let now = counter.load(Relaxed);
        std::mem::replace(&mut self.0, now) != now
    }
}

enum Next {
    LookAgain,
    Nap,
    Sleep(Duration),
}

struct Helper<'a> {
    engine: &'a Engine,
    lane: LaneId,
    lookout: &'a Lookout,
    polls: Glance,
    traffic: Glance,
    last_event: Instant,
}

impl Helper<'_> {
    fn run(&mut self) {
        let mut was_woken = false;
        while !self.engine.is_stopping.load(Relaxed) {
            let next = self.look(was_woken);
            was_woken = matches!(next, Next::Sleep(_));
            match next {
                Next::LookAgain => std::hint::spin_loop(),
                Next::Nap => self.lookout.watch.back_off(NAP),
                Next::Sleep(timeout) => {
                    self.lookout.watch.sleep(timeout);
                    self.lookout.is_watched.store(false, Relaxed);
                }
            }
        }
    }

    fn look(&mut self, was_woken: bool) -> Next {
        let Some(mut exchange) = self.engine.exchange.try_lock() else { return Next::Nap };
        let events = exchange.progress(Lanes::only(self.lane));
        self.engine.publish(&mut exchange, false);
        if events > 0 {
            self.last_event = Instant::now();
        }
        let application_polls = self.polls.has_moved(&self.engine.polls);
        let has_traffic = self.traffic.has_moved(&self.lookout.traffic);
        match self.lookout.wakeup {
            Wakeup::Traffic if has_traffic || application_polls && (was_woken || events > 0) => {
                return Next::Nap;
            }
            Wakeup::Doorbell | Wakeup::Never
                if !application_polls && self.last_event.elapsed() < LINGER =>
            {
                return Next::LookAgain;
            }
            Wakeup::Never => return Next::Nap,
            Wakeup::Traffic | Wakeup::Doorbell => {}
        }
        let has_chores = exchange.has_chores();
        let btl = &mut exchange.network.lane(self.lane).btl;
        let armed = btl.arm();
        if armed == crate::btl::Armed::No {
            return if application_polls { Next::Nap } else { Next::LookAgain };
        }
        self.lookout.is_watched.store(self.lookout.wakeup == Wakeup::Traffic, Relaxed);
        Next::Sleep(if has_chores || armed == crate::btl::Armed::Briefly || !btl.is_drained() {
            NAP
        } else {
            LONG_SLEEP
        })
    }
}

impl Engine {
    /// Puts an open BTL to work, with its helper.
    pub(super) fn add_lane(self: &Arc<Self>, name: &'static str, btl: Box<dyn Btl>) -> LaneId {
        let watch = btl.wait_object();
        let lookout =
            Lookout { wakeup: watch.wakeup(), watch, is_watched: false.into(), traffic: 0.into() };
        let lane = self.with(|exchange| {
            let lane = exchange.network.add_lane(name, btl);
            self.lookouts[usize::from(lane.0)].get_or_init(|| lookout);
            lane
        });
        if self.config.helper_thread {
            let engine = self.clone();
            match self.runtime.spawn_helper(Box::new(move || engine.help(lane))) {
                Ok(helper) => self.helpers.lock().unwrap_or_else(PoisonError::into_inner).push(helper),
                Err(error) => self.runtime.warn(&format!(
                    "no helper thread for {name} ({error}): peers are served only while this rank is inside MPI"
                )),
            }
        }
        lane
    }

    fn help(&self, lane: LaneId) {
        let lookout = self.lookouts[usize::from(lane.0)].wait();
        let (polls, traffic) = Default::default();
        Helper { engine: self, lane, lookout, polls, traffic, last_event: Instant::now() }.run();
    }

    pub(super) fn stop_helpers(&self) {
        self.is_stopping.store(true, Relaxed);
        self.lookouts().for_each(|(_, lookout)| lookout.watch.wake());
        for helper in self.helpers.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            helper.thread().unpark();
            if helper.join().is_err() {
                self.runtime.warn("a helper thread has panicked");
            }
        }
    }
}
