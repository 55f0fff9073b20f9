//! Where the regions of a dynamic window's neighbours are mapped in this process.
//!
//! A region is mapped at its first use, and until another takes its entry in the owner's directory. Looking
//! one up takes no lock and writes nothing that threads share.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use rustc_hash::FxHashMap;

use super::shared::{Share, SharedMemory};
use crate::{
    control::{Directories, ENTRIES, Listing},
    span::Allocation,
};

pub(crate) struct MappedRegions {
    memory: Arc<dyn SharedMemory>,
    /// By a neighbour's local rank, and then by its directory's entry.
    views: Box<[OnceLock<Box<[View; ENTRIES]>>]>,
    /// This process's own local rank.
    own: u32,
    mappings: Mutex<FxHashMap<(u32, usize), Allocation>>,
}

#[derive(Default)]
struct View {
    /// That of the region which `start` belongs to. It is stored last.
    serial: AtomicU64,
    /// Zero if the region cannot be mapped.
    start: AtomicUsize,
}

impl MappedRegions {
    pub(crate) fn new(memory: Arc<dyn SharedMemory>, neighbours: usize, own: u32) -> Self {
        let views = (0..neighbours).map(|_| OnceLock::new()).collect();
        Self { memory, views, own, mappings: Mutex::default() }
    }

    /// Where a neighbour's address zero would be in this process, if its `addresses` lie in one mapped region.
    /// The search starts at the entry of the caller's `last_region`.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        neighbour: u32,
        directories: &Directories,
        addresses: &Range<u64>,
        last_region: &AtomicUsize,
    ) -> Option<*mut u8> {
        let Some(listing) = directories.shares.find(addresses, last_region.load(Relaxed)) else {
            // A process reaches its own private regions where they are.
            let own = (neighbour == self.own).then(|| directories.keys.find(addresses, 0))?;
            return own.map(|_| std::ptr::null_mut());
        };
        last_region.store(listing.index, Relaxed);

        let new_views = || Box::new(std::array::from_fn(|_| View::default()));
        let view = &self.views[neighbour as usize].get_or_init(new_views)[listing.index];
        if view.serial.load(Acquire) != listing.serial {
            self.map(directories, neighbour, listing.clone(), view)?;
        }
        let start = Some(view.start.load(Relaxed)).filter(|&start| start != 0)?;
        Some(std::ptr::with_exposed_provenance_mut(
            start.wrapping_sub(listing.addresses.start as usize),
        ))
    }

    #[cold]
    fn map(
        &self,
        directories: &Directories,
        neighbour: u32,
        listing: Listing,
        view: &View,
    ) -> Option<()> {
        let mut mappings = self.mappings.lock().unwrap_or_else(PoisonError::into_inner);
        let share = Share(bytemuck::cast(directories.shares.value(&listing)?));
        if view.serial.load(Relaxed) != listing.serial {
            let len = (listing.addresses.end - listing.addresses.start) as usize;
            let mapping = self.memory.attach(&share, len);
            let mapping =
                mapping.inspect_err(|cause| tracing::info!(%cause, "cannot map a region")).ok();
            let start =
                mapping.as_ref().map_or(0, |mapping| mapping.span().start().expose_provenance());
            view.start.store(start, Relaxed);
            view.serial.store(listing.serial, Release);
            mappings.remove(&(neighbour, listing.index));
            mappings.extend(mapping.map(|mapping| ((neighbour, listing.index), mapping)));
        }
        Some(())
    }
}
