//! The keys of a dynamic window's private regions, which their owner lists for the ranks of its host.
//!
//! A neighbour reads a key anew for each operation, so it needs no round trip and no key has to be revoked.

use rustc_hash::FxHashMap;

use crate::{
    btl::{Btl, Registration},
    control::Directories,
    span::Span,
};

/// The registrations that this rank has listed, by the start of their regions.
#[derive(Default)]
pub(crate) struct ListedKeys(FxHashMap<u64, Registration>);

impl ListedKeys {
    /// Registers a region with this host's BTL and lists its key, if both can be done.
    ///
    /// # Safety
    /// `region` must stay attached until it is withdrawn or the keys are closed.
    pub(crate) unsafe fn offer(
        &mut self,
        btl: &mut dyn Btl,
        directories: &Directories,
        region: Span,
    ) {
        // SAFETY: the caller's promise.
        let Ok(registration) = (unsafe { btl.register(region) }) else { return };
        if directories.keys.add(region.addresses(), bytemuck::cast(registration.publish())) {
            self.0.insert(region.addresses().start, registration);
        } else {
            btl.deregister(registration);
        }
    }

    /// Withdraws the region at `start`, if it is listed.
    pub(crate) fn withdraw(&mut self, btl: &mut dyn Btl, directories: &Directories, start: u64) {
        if let Some(registration) = self.0.remove(&start) {
            directories.keys.remove(start);
            btl.deregister(registration);
        }
    }

    /// Deregisters everything, at the window's end.
    pub(crate) fn close(self, btl: &mut dyn Btl) {
        self.0.into_values().for_each(|registration| btl.deregister(registration));
    }
}
