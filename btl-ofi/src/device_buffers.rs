//! Keeps the registrations of origin buffers in device memory, briefly.
//!
//! Nothing tells of `cudaFree`. So one is found only by the identity of its allocations, which new memory at
//! the same address does not have. And it is closed soon, since a dma-buf keeps freed memory from its next use.
//! Without a cache it is closed with its last transfer, and so before the program may free the memory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use osc_rdma::btl::{BtlError, DeviceKey, DevicePages};
use rustc_hash::FxHashMap;

/// One that has been unused for so long goes, within as long again. Registering anew takes far less.
const KEPT_FOR: Duration = Duration::from_millis(25);

struct Entry {
    /// A failure is kept too, or each operation would try again.
    outcome: Result<DeviceKey, BtlError>,
    is_used: bool,
}

pub struct DeviceBuffers {
    is_cache: bool,
    entries: FxHashMap<(usize, usize, u64), Entry>,
    /// When to look for unused ones, unless there are none at all.
    sweep_at: Option<Instant>,
}

fn name(DevicePages { span, identity, .. }: DevicePages) -> (usize, usize, u64) {
    (span.start().addr(), span.len(), identity)
}

impl DeviceBuffers {
    pub fn new(is_cache: bool) -> Self {
        Self { is_cache, entries: FxHashMap::default(), sweep_at: None }
    }

    pub fn is_empty(&self) -> bool {
        self.sweep_at.is_none()
    }

    pub fn find(&mut self, pages: DevicePages) -> Option<Result<DeviceKey, BtlError>> {
        let entry = self.entries.get_mut(&name(pages))?;
        entry.is_used = true;
        Some(entry.outcome.clone())
    }

    /// Keeps the outcome of registering pages that have no region yet.
    pub fn insert(
        &mut self,
        pages: DevicePages,
        region: Result<usize, BtlError>,
    ) -> Result<DeviceKey, BtlError> {
        let outcome = region.map(|id| DeviceKey { id: id as u64, hold: Some(Arc::default()) });
        self.entries.insert(name(pages), Entry { outcome: outcome.clone(), is_used: true });
        self.sweep_at.get_or_insert_with(|| Instant::now() + KEPT_FOR);
        outcome
    }

    /// Gives up the regions that have lately been unused, and returns them.
    pub fn expire(&mut self, now: Instant) -> Vec<usize> {
        let mut expired = Vec::new();
        if self.sweep_at.is_some_and(|at| at <= now || !self.is_cache) {
            self.entries.retain(|_, Entry { outcome, is_used }| {
                let key = outcome.as_ref().ok();
                let is_held = key
                    .and_then(|key| key.hold.as_ref())
                    .is_some_and(|hold| Arc::strong_count(hold) > 1);
                let stays = std::mem::take(is_used) && self.is_cache || is_held;
                expired.extend(key.filter(|_| !stays).map(|key| key.id as usize));
                stays
            });
            self.sweep_at = (!self.entries.is_empty()).then(|| now + KEPT_FOR);
        }
        expired
    }
}

#[cfg(test)]
mod tests {
    use osc_rdma::memory::Span;

    use super::*;

    #[test]
    fn a_region_serves_only_its_own_allocation_and_goes_once_nobody_uses_it() {
        let (mut buffers, start) = (DeviceBuffers::new(true), Instant::now());
        let pages =
            DevicePages { span: Span::new(std::ptr::null_mut(), 4096), device: 0, identity: 1 };
        let key = buffers.insert(pages, Ok(7)).unwrap();
        assert!(buffers.find(DevicePages { identity: 2, ..pages }).is_none());
        let after = |hours: u64| start + Duration::from_secs(3600 * hours);
        assert_eq!([buffers.expire(after(1)), buffers.expire(after(2))], [[], []]);
        drop(key);
        assert_eq!(buffers.find(pages).unwrap().unwrap().id, 7);
        assert_eq!([buffers.expire(after(3)), buffers.expire(after(4))], [vec![], vec![7]]);
        assert!(buffers.is_empty() && buffers.find(pages).is_none());
    }
}
