//! Sleeping until traffic comes.
//!
//! The transport arms its rails under the engine's lock; the sleeper then blocks, without that lock,
//! on their descriptors and on one that `wake` sets. A sleeper is the only one who listens to those
//! descriptors, so a thread that polls pays nothing for them.
//!
//! A nap is a timer, which the thread that takes the events keeps putting off. That costs it far less
//! than sharing its core with a thread that wakes after every nap.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
    sys::{
        eventfd::{EfdFlags, EventFd},
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};
use osc_rdma::btl::{BtlError, WaitObject, Wakeup};
use smallvec::SmallVec;

/// A nap is put off when it has less than this fraction left.
const LAST_PART: u64 = 5;

/// The transport's [`WaitObject`]. It has its own copies of the descriptors, so it may outlive the rails.
pub struct Sentry {
    /// One for each rail, or none at all.
    traffic: Vec<OwnedFd>,
    alarm: EventFd,
    timer: TimerFd,
    /// The length of the current nap, or zero, and when the timer was last set: nanoseconds since `epoch`.
    nap_nanos: AtomicU64,
    set_at: AtomicU64,
    epoch: Instant,
}

impl Sentry {
    /// Watches the wait descriptors of all rails, or no rail if there are none.
    pub fn new(traffic: Vec<OwnedFd>) -> Result<Self, BtlError> {
        let failed =
            |call: &str, error: Errno| BtlError::Failed(format!("{call}: {}", error.desc()));
        let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|error| failed("eventfd", error))?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)
            .map_err(|error| failed("timerfd_create", error))?;
        let (nap_nanos, set_at) = Default::default();
        Ok(Self { traffic, alarm, timer, nap_nanos, set_at, epoch: Instant::now() })
    }

    /// Begins a nap anew if it is about to end. A race with the napper only changes which sets the timer last.
    pub fn prolong_nap(&self) {
        let nap = self.nap_nanos.load(Relaxed);
        if nap > 0 && self.now().saturating_sub(self.set_at.load(Relaxed)) > nap - nap / LAST_PART {
            self.set_timer(nap);
        }
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    fn set_timer(&self, nanos: u64) {
        self.set_at.store(self.now(), Relaxed);
        let expiration = Expiration::OneShot(Duration::from_nanos(nanos).into());
        self.timer
            .set(expiration, TimerSetTimeFlags::empty())
            .expect("the timer and the time are valid");
    }

    /// Blocks until the alarm or one of `others` is readable.
    fn block<'a>(
        &'a self,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        timeout: Option<Duration>,
    ) {
        let mut descriptors: SmallVec<[_; 4]> = ([self.alarm.as_fd()].into_iter().chain(others))
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
            .collect();
        // An interrupted sleep is only a short one.
        _ = ppoll(&mut descriptors, timeout.map(Into::into), None);
        if descriptors[0].any() == Some(true) {
            _ = self.alarm.read();
        }
    }
}

impl WaitObject for Sentry {
    fn wakeup(&self) -> Wakeup {
        if self.traffic.is_empty() { Wakeup::Never } else { Wakeup::Traffic }
    }

    fn may_have_events(&self) -> bool {
        true
    }

    fn sleep(&self, timeout: Duration) {
        self.block(
            self.traffic.iter().map(AsFd::as_fd),
            Some(timeout.min(Duration::from_secs(u32::MAX.into()))),
        );
    }

    fn back_off(&self, timeout: Duration) {
        // Zero would stop the timer.
        let nanos = (timeout.as_nanos() as u64).max(1);
        self.set_timer(nanos);
        self.nap_nanos.store(nanos, Relaxed);
        self.block([self.timer.as_fd()].into_iter(), None);
        self.nap_nanos.store(0, Relaxed);
    }

    fn wake(&self) {
        // This fails only if the counter is full, which wakes the sleeper just as well.
        _ = self.alarm.write(1);
    }
}
