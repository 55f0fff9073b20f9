//! Sleeping until traffic comes.
//!
//! The transport arms its rails under the engine's lock; the sleeper then blocks, without that lock,
//! on their descriptors and on one that `wake` sets. A sleeper is the only one who listens to those
//! descriptors, so a thread that polls pays nothing for them.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::eventfd::{EfdFlags, EventFd},
};
use osc_rdma::btl::{BtlError, Wakeup, Watch};
use smallvec::SmallVec;

/// The longest sleep while there is work that no descriptor will announce.
const NAP: Duration = Duration::from_micros(200);

/// The transport's [`Watch`]. It has its own copies of the descriptors, so it may outlive the rails.
pub struct Sentry {
    /// One for each rail, or none at all.
    traffic: Vec<OwnedFd>,
    alarm: EventFd,
    napping: AtomicBool,
}

impl Sentry {
    /// Watches the wait descriptors of all rails, or no rail if there are none.
    pub fn new(traffic: Vec<OwnedFd>) -> Result<Self, BtlError> {
        let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|error| BtlError(format!("eventfd: {}", error.desc())))?;
        Ok(Self { traffic, alarm, napping: AtomicBool::new(false) })
    }

    /// Says whether the next sleep has to be short.
    pub fn set_napping(&self, napping: bool) {
        self.napping.store(napping, Relaxed);
    }
}

impl Watch for Sentry {
    fn wakeup(&self) -> Wakeup {
        if self.traffic.is_empty() { Wakeup::Never } else { Wakeup::Traffic }
    }

    fn may_have_events(&self) -> bool {
        true
    }

    fn sleep(&self, timeout: Duration) {
        let longest =
            if self.napping.load(Relaxed) { NAP } else { Duration::from_secs(u32::MAX.into()) };
        let mut descriptors: SmallVec<[_; 4]> = ([self.alarm.as_fd()].into_iter())
            .chain(self.traffic.iter().map(AsFd::as_fd))
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
            .collect();
        // An interrupted sleep is only a short one.
        _ = ppoll(&mut descriptors, Some(timeout.min(longest).into()), None);
        if descriptors[0].any() == Some(true) {
            _ = self.alarm.read();
        }
    }

    fn wake(&self) {
        // This fails only if the counter is full, which wakes the sleeper just as well.
        _ = self.alarm.write(1);
    }
}
