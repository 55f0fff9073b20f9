//! What the application's threads and a progress thread know of each other, without the worker's lock.
//!
//! The send timer bounds how long a batch stays unsent. It changes only under the worker's lock:
//!
//! | State | Meaning | Left by |
//! |---|---|---|
//! | `Off` | The progress thread may sleep for long | The application, to `Renewed`, waking the thread |
//! | `Renewed` | The application has left something since the thread's last sleep | The thread, to `Expiring` |
//! | `Expiring` | The thread is in a short sleep | The application, to `Renewed`; the thread, to `Off` |

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread::Thread,
};

use crossbeam_utils::atomic::AtomicCell;

use super::policy::Policy;
use crate::btl::WaitObject;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SendTimer {
    Off,
    Renewed,
    Expiring,
}

/// A count that only has to change. Threads may lose each other's increments, which keeps it cheap.
#[derive(Default)]
pub(super) struct Heartbeat(AtomicU32);

impl Heartbeat {
    #[inline]
    pub(super) fn beat(&self) -> u32 {
        let count = self.0.load(Relaxed).wrapping_add(1);
        self.0.store(count, Relaxed);
        count
    }

    #[inline]
    pub(super) fn reset(&self) {
        self.0.store(0, Relaxed);
    }

    /// Whether it differs from `seen`, which is brought up to date.
    pub(super) fn has_changed(&self, seen: &mut u32) -> bool {
        let now = self.0.load(Relaxed);
        std::mem::replace(seen, now) != now
    }
}

/// The shared state of one interface.
pub(super) struct Monitor {
    pub(super) name: &'static str,
    pub(super) wait_object: Arc<dyn WaitObject>,
    pub(super) thread: OnceLock<Thread>,
    /// Whether traffic would wake the progress thread. It is set under the worker's lock.
    pub(super) is_watched: AtomicBool,
    /// Beats whenever the application sends or receives.
    pub(super) traffic: Heartbeat,
    send_timer: AtomicCell<SendTimer>,
}

impl Monitor {
    pub(super) fn new(name: &'static str, wait_object: Arc<dyn WaitObject>) -> Self {
        let (thread, is_watched, traffic) = Default::default();
        Self { name, wait_object, thread, is_watched, traffic, send_timer: SendTimer::Off.into() }
    }

    /// Whether a call of progress should poll the interface. Leaving it to a watching progress thread
    /// saves a system call.
    #[inline]
    pub(super) fn is_due(&self, needs_attention: bool, idle_polls: u32) -> bool {
        (needs_attention || !self.is_watched.load(Relaxed) || Policy::polls_watched(idle_polls))
            && self.wait_object.may_have_events()
    }

    /// Notes that the application carries the traffic, so that the progress thread backs off.
    #[inline]
    pub(super) fn note_traffic(&self) {
        self.traffic.beat();
        if self.is_watched.load(Relaxed) {
            self.is_watched.store(false, Relaxed);
            self.wait_object.wake();
        }
    }

    #[inline]
    pub(super) fn renew_send_timer(&self) {
        let before = self.send_timer.load();
        self.send_timer.store(SendTimer::Renewed);
        if before == SendTimer::Off {
            self.wake();
        }
    }

    /// Called by the progress thread when it has sent all and is about to sleep.
    pub(super) fn age_send_timer(&self) {
        let is_renewed = self.send_timer.load() == SendTimer::Renewed;
        self.send_timer.store(if is_renewed { SendTimer::Expiring } else { SendTimer::Off });
    }

    pub(super) fn has_send_timer(&self) -> bool {
        self.send_timer.load() != SendTimer::Off
    }

    /// Ends the progress thread's sleep or back-off, or else its next one.
    #[cold]
    pub(super) fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            self.wait_object.wake();
            thread.unpark();
        }
    }
}
