//! What a profiler asks a window.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::Window;
use crate::{layout::Footprint, statistics::MAPPED};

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

impl Window {
    /// Whether a flush of a rank, or of all, has nothing to wait for.
    #[inline]
    pub fn is_idle(&self, rank: Option<usize>) -> bool {
        match rank {
            Some(rank) => self.origin.peer(rank).is_ok_and(|peer| !peer.is_busy.load(Relaxed)),
            None => !self.origin.table.is_busy.load(Relaxed),
        }
    }

    /// Whether all of a rank's memory is reached by loads and stores.
    #[inline]
    pub fn is_mapped(&self, rank: usize) -> bool {
        self.origin.peer(rank).is_ok_and(|peer| peer.memory.is_some())
    }

    /// How many operations this thread has done by loads and stores, on any window.
    #[inline]
    pub fn mapped_operations(&self) -> u64 {
        self.origin.mapped_operations()
    }

    /// The route of an operation that has just been started, given [`Self::mapped_operations`] from before it.
    ///
    /// Unless it was mapped, this is what the table says for host buffers and a target that polls.
    #[inline]
    pub fn route(
        &self,
        rank: usize,
        is_atomic: bool,
        target: Footprint,
        mapped_before: u64,
    ) -> Option<Route> {
        let peer = self.origin.peer(rank).ok()?;
        let is_mapped = self.mapped_operations() != mapped_before;
        let protocol =
            if is_mapped { MAPPED } else { self.origin.protocols(peer).name(is_atomic, target) };
        Some(Route { protocol, is_mapped, is_private: !is_mapped && peer.control.is_some() })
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
