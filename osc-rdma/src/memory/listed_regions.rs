//! The regions of a dynamic window that this rank lists in its control block, for the ranks of its host.
//!
//! A neighbour maps a shareable region. Of any other it reads the key anew for each operation, so it needs no
//! round trip and no key has to be revoked.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::shared::{RemapWatch, SharedMemory};
use crate::{
    btl::{Btl, Registration},
    control::Control,
    span::Span,
};

/// Its methods take this host's BTL.
pub(crate) struct ListedRegions {
    control: Control,
    memory: Arc<dyn SharedMemory>,
    has_neighbours: bool,
    /// Both by the start of their regions.
    watches: FxHashMap<u64, RemapWatch>,
    registrations: FxHashMap<u64, Registration>,
}

impl ListedRegions {
    pub(crate) fn new(
        control: Control,
        memory: Arc<dyn SharedMemory>,
        has_neighbours: bool,
    ) -> Self {
        let (watches, registrations) = Default::default();
        Self { control, memory, has_neighbours, watches, registrations }
    }

    /// Lists a region as one to map, or else with its key, if either can be done.
    ///
    /// # Safety
    /// `region` must stay attached until it is removed or the list is closed.
    pub(crate) unsafe fn add(&mut self, btl: &mut dyn Btl, region: Span) {
        let (control, addresses) = (self.control, region.addresses());
        let Some(directories) = control.directories() else { return };
        if let Some(share) = self.memory.export(region)
            && directories.shares.add(addresses.clone(), bytemuck::cast(share.0))
        {
            let watch = || self.memory.watch_remaps(region, Box::new(move || control.note_remap()));
            if let Some(watch) = self.has_neighbours.then(watch).flatten() {
                self.watches.insert(addresses.start, watch);
            }
            return;
        }
        // SAFETY: the caller's promise.
        let Ok(registration) = (unsafe { btl.register(region) }) else { return };
        if directories.keys.add(addresses.clone(), bytemuck::cast(registration.publish())) {
            self.registrations.insert(addresses.start, registration);
        } else {
            btl.deregister(registration);
        }
    }

    /// Withdraws the region at `start`, if it is listed.
    pub(crate) fn remove(&mut self, btl: &mut dyn Btl, start: u64) {
        let Some(directories) = self.control.directories() else { return };
        if let Some(registration) = self.registrations.remove(&start) {
            directories.keys.remove(start);
            btl.deregister(registration);
        } else {
            directories.shares.remove(start);
            self.watches.remove(&start);
        }
    }

    /// Deregisters everything, at the window's end.
    pub(crate) fn close(self, btl: &mut dyn Btl) {
        self.registrations.into_values().for_each(|registration| btl.deregister(registration));
    }
}
