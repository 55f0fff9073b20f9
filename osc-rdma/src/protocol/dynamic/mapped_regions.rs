//! Where the regions of a dynamic window's neighbours are mapped, so that the mapped protocol can serve them.
//!
//! A region is mapped at its first use, and until another takes its entry in the owner's directory. Looking
//! one up takes no lock and writes nothing that threads share.

use std::sync::{
    Arc, Mutex, OnceLock, PoisonError,
    atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use rustc_hash::FxHashMap;

use crate::{
    control::{Control, Directories, ENTRIES, Listing},
    memory::{Exposure, Share, SharedMemory},
    operation::Checked,
    protocol::state::Peer,
    span::{Allocation, Span},
};

pub(crate) struct MappedRegions {
    memory: Arc<dyn SharedMemory>,
    /// By a peer's place among this host's ranks, and then by its directory's entry.
    views: Box<[OnceLock<Box<[View]>>]>,
    mappings: Mutex<FxHashMap<(u32, usize), Allocation>>,
    /// This rank's regions that neighbours may map, by their start.
    exposures: Mutex<FxHashMap<usize, Exposure>>,
}

#[derive(Default)]
struct View {
    /// That of the region which `start` belongs to. It is stored last.
    serial: AtomicU64,
    /// Zero if the region cannot be mapped.
    start: AtomicUsize,
}

impl MappedRegions {
    pub(crate) fn new(memory: Arc<dyn SharedMemory>, neighbours: usize) -> Self {
        let views = (0..neighbours).map(|_| OnceLock::new()).collect();
        Self { memory, views, mappings: Mutex::default(), exposures: Mutex::default() }
    }

    /// Lets the neighbours map a region that this rank has attached. Returns whether they can.
    pub(crate) fn offer(&self, control: Control, region: Span) -> bool {
        let Some(directories) = control.directories() else { return false };
        let add =
            |share: Share| directories.shares.add(region.addresses(), bytemuck::cast(share.0));
        let is_offered = self.memory.export(region).is_some_and(add);
        if is_offered
            && self.views.len() > 1
            && let Some(exposure) =
                self.memory.expose(region, Box::new(move || control.note_remap()))
        {
            let mut exposures = self.exposures.lock().unwrap_or_else(PoisonError::into_inner);
            exposures.insert(region.start().addr(), exposure);
        }
        is_offered
    }

    /// Undoes [`offer`](Self::offer), for the region with this start.
    pub(crate) fn withdraw(&self, directories: &Directories, start: usize) {
        directories.shares.remove(start as u64);
        self.exposures.lock().unwrap_or_else(PoisonError::into_inner).remove(&start);
    }

    /// Where the peer's address zero would be in this process, if the operation lies in one mapped region.
    /// The search starts at the entry of the caller's `last_region`.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        peer: &Peer,
        checked: &Checked<'_>,
        last_region: &AtomicUsize,
    ) -> Option<*mut u8> {
        let directories =
            peer.control.as_ref().filter(|control| !control.is_remapped())?.directories()?;
        let (low, high) = match checked.place.shape {
            None => (0, checked.operation.len as isize),
            Some((layout, count)) => {
                layout.footprint(count).map(|whole| (whole.low, whole.high))?
            }
        };
        let address = |from: isize| checked.place.offset.checked_add_signed(from as i64);
        let listing =
            directories.shares.find(&(address(low)?..address(high)?), last_region.load(Relaxed))?;
        last_region.store(listing.index, Relaxed);

        let new_views = || (0..ENTRIES).map(|_| View::default()).collect();
        let view = &self.views[peer.place as usize].get_or_init(new_views)[listing.index];
        if view.serial.load(Acquire) != listing.serial {
            self.map(directories, peer.place, listing.clone(), view)?;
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
