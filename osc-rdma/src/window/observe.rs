//! What a profiler or a checker asks a window.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::Window;
use crate::{error::Error, protocol::Protocol, statistics::MAPPED};

/// How an operation went to its target.
#[derive(Clone, Copy)]
pub struct Route {
    /// The name of its protocol.
    pub protocol: &'static str,
    /// Whether it was done by loads and stores.
    pub is_mapped: bool,
    /// Whether it would have been, had the target's memory been shareable.
    pub is_private: bool,
}

impl Route {
    /// That of loads and stores.
    pub const MAPPED: Self = Self { protocol: MAPPED, is_mapped: true, is_private: false };
}

impl Window {
    /// Whether a flush of a rank, or of all, has nothing to wait for.
    #[inline]
    pub fn is_idle(&self, rank: Option<usize>) -> bool {
        match rank {
            Some(rank) => self.origin.peer(rank).is_ok_and(|peer| !peer.is_busy.load(Relaxed)),
            None => !self.origin.table.is_busy.load(Relaxed),
        }
    }

    /// Whether every operation on a rank is done by loads and stores.
    #[inline]
    pub fn is_mapped(&self, rank: usize) -> bool {
        self.origin.peer(rank).is_ok_and(|peer| peer.memory.is_some())
            && self.origin.table.nic_atomics.elements == 0
            && !self.origin.has_device()
    }

    /// Whether it takes indexed calls.
    #[inline]
    pub fn has_rows(&self) -> bool {
        !self.origin.is_dynamic()
    }

    /// Whether several threads may be in its calls at once.
    pub fn is_threaded(&self) -> bool {
        self.origin.is_threaded()
    }

    /// Runs `start`, which starts one operation on a rank, and returns the route that it has taken.
    #[inline]
    pub fn with_route<T>(&self, rank: usize, start: impl FnOnce() -> T) -> (T, Route) {
        let (answer, protocol) = self.origin.with_protocol(start);
        (answer, self.route(rank, protocol))
    }

    #[inline]
    pub(super) fn route(&self, rank: usize, protocol: Protocol) -> Route {
        if protocol == Protocol::Mapped {
            return Route::MAPPED;
        }
        // No mapping would replace a GPU or a NIC.
        let needs_device = protocol.uses_device() || protocol == Protocol::NicAtomic;
        let may_be_on_device = match self.origin.is_dynamic() {
            true => self.origin.has_device(),
            false => !self.origin.table.device_memory.is_empty(),
        };
        let is_unshared = self
            .origin
            .peer(rank)
            .is_ok_and(|peer| peer.control.is_some() && peer.memory.is_none());
        let is_private = is_unshared && !needs_device && !may_be_on_device;
        Route { protocol: protocol.name(), is_mapped: false, is_private }
    }

    /// What was wrong with the last erroneous call that a lenient window has carried out. It is given once.
    pub fn take_tolerated(&self) -> Option<Box<Error>> {
        self.epochs.tolerated.lock().take()
    }

    /// How many of this rank's requests for a lock on its own host have found it taken.
    pub fn contended_locks(&self) -> u64 {
        self.origin.table.lock_waits.own_requests.load(Relaxed)
    }

    /// Tells how many requests from other hosts have waited for this rank's lock, and for how long in all.
    pub fn remote_lock_waits(&self) -> impl Fn() -> (u64, Duration) + Send + use<> {
        let waits = self.origin.table.lock_waits.clone();
        move || {
            (
                waits.remote_requests.load(Relaxed),
                Duration::from_nanos(waits.remote_nanos.load(Relaxed)),
            )
        }
    }
}
