//! The wait object, on which the progress thread sleeps until traffic comes.
//!
//! The transport arms its rails under the worker's lock. The progress thread then blocks, without that
//! lock, on their file descriptors and on an eventfd that `wake` sets. No other thread waits on those
//! descriptors, so a thread that polls pays nothing for them.
//!
//! A back-off is a timer, which the thread that takes the events keeps restarting. That costs it far
//! less than sharing its core with a thread that wakes after every back-off.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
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

/// The back-off timer is restarted once less than one part in this many remains.
const RESTART_DIVISOR: u64 = 5;

/// The transport's [`WaitObject`]. It has its own copies of the descriptors, so it may outlive the rails.
pub struct FdWait {
    /// One for each rail, or none at all.
    traffic: Vec<OwnedFd>,
    /// Whether a sleep leaves `traffic` out, because a descriptor is readable for no useful reason.
    ignores_traffic: AtomicBool,
    wake_event: EventFd,
    timer: TimerFd,
    /// The length of the current back-off, or zero, and when the timer was last set: nanoseconds since `epoch`.
    back_off_nanos: AtomicU64,
    set_at: AtomicU64,
    epoch: Instant,
}

impl FdWait {
    /// Waits on the descriptors of all rails. With none, traffic wakes nobody.
    pub fn new(traffic: Vec<OwnedFd>) -> Result<Self, BtlError> {
        let failed =
            |call: &str, error: Errno| BtlError::Failed(format!("{call}: {}", error.desc()));
        let wake_event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|error| failed("eventfd", error))?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)
            .map_err(|error| failed("timerfd_create", error))?;
        let (ignores_traffic, back_off_nanos, set_at) = Default::default();
        Ok(Self {
            traffic,
            ignores_traffic,
            wake_event,
            timer,
            back_off_nanos,
            set_at,
            epoch: Instant::now(),
        })
    }

    /// Sets whether later sleeps last their whole timeout in spite of traffic.
    pub fn ignore_traffic(&self, ignore: bool) {
        self.ignores_traffic.store(ignore, Relaxed);
    }

    /// Restarts a back-off that is about to end. A race with the progress thread is harmless: it only
    /// decides which of the two sets the timer last.
    pub fn extend_back_off(&self) {
        let length = self.back_off_nanos.load(Relaxed);
        if length > 0
            && self.now().saturating_sub(self.set_at.load(Relaxed))
                > length - length / RESTART_DIVISOR
        {
            self.set_timer(length);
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

    /// Blocks until the eventfd or one of `others` is readable.
    fn block<'a>(
        &'a self,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        timeout: Option<Duration>,
    ) {
        let mut descriptors: SmallVec<[_; 4]> =
            ([self.wake_event.as_fd()].into_iter().chain(others))
                .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
                .collect();
        // An interrupted sleep is only a short one.
        _ = ppoll(&mut descriptors, timeout.map(Into::into), None);
        if descriptors[0].any() == Some(true) {
            _ = self.wake_event.read();
        }
    }
}

impl WaitObject for FdWait {
    fn wakeup(&self) -> Wakeup {
        if self.traffic.is_empty() { Wakeup::Never } else { Wakeup::Traffic }
    }

    fn may_have_events(&self) -> bool {
        true
    }

    fn sleep(&self, timeout: Duration) {
        let traffic = if self.ignores_traffic.load(Relaxed) { &[][..] } else { &self.traffic };
        self.block(
            traffic.iter().map(AsFd::as_fd),
            Some(timeout.min(Duration::from_secs(u32::MAX.into()))),
        );
    }

    fn back_off(&self, timeout: Duration) {
        // Zero would stop the timer.
        let nanos = (timeout.as_nanos() as u64).max(1);
        self.set_timer(nanos);
        self.back_off_nanos.store(nanos, Relaxed);
        self.block([self.timer.as_fd()].into_iter(), None);
        self.back_off_nanos.store(0, Relaxed);
    }

    fn wake(&self) {
        // This fails only if the counter is full, which wakes the sleeper just as well.
        _ = self.wake_event.write(1);
    }
}
