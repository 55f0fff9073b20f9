//! This rank's memory: the program's own accesses to it, and how it is freed.

use std::{collections::VecDeque, ops::Range};

use rsrdma_check::{Access, Bytes, Epoch, Kind, What};
use rsrdma_check_layer::WindowId;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Rank;
use crate::{pages, thread::Thread};

/// So many freed blocks are kept from `malloc`, so that their use can be told from that of new ones.
const QUARANTINED: usize = 64;
const LONGEST_QUARANTINED: usize = 128 << 10;

pub const IN_WINDOW: &str = "the memory is freed while it is still in a window";

/// Some of a window's memory that this rank can load and store.
#[derive(Clone)]
pub struct Region {
    pub window: WindowId,
    pub addresses: Range<u64>,
    /// Whose part it is, and its first address there. In a shared window, that may be another rank.
    pub owner: (u32, u64),
    /// Whether its window's constructor has allocated it.
    pub is_allocated: bool,
    pub is_on_device: bool,
}

#[derive(Default)]
pub struct Blocks {
    /// The lengths of those from `MPI_Alloc_mem`, by address.
    from_mpi: FxHashMap<usize, usize>,
    freed: VecDeque<Range<usize>>,
    /// The site and the address of the last load in a window.
    last_load: (u32, usize),
}

fn wide(range: &Range<usize>) -> Range<u64> {
    range.start as u64..range.end as u64
}

impl Rank {
    pub fn add_region(&mut self, region: Region) {
        if region.is_on_device {
            self.note_gap("loads, stores and kernels' operations in windows that have GPU memory");
        }
        if !region.addresses.is_empty() {
            self.regions.entry(region.addresses.clone(), region.window, || region);
            self.sampling.note_change();
        }
    }

    fn remove(&mut self, window: WindowId, addresses: Range<u64>) {
        self.regions.remove(addresses.clone(), window);
        pages::forget(addresses.start as usize..addresses.end as usize);
        self.sampling.note_change();
    }

    /// The one that was attached at `start`.
    pub fn remove_region(&mut self, window: WindowId, start: usize) {
        if let Some(region) = self.own_memory(window, start..start + 1) {
            self.remove(window, wide(&region));
        }
    }

    pub(super) fn remove_regions(&mut self, window: WindowId) {
        let regions = self.regions.values().filter(|region| region.window == window);
        for addresses in regions.map(|region| region.addresses.clone()).collect::<Vec<_>>() {
            self.remove(window, addresses);
        }
    }

    /// This rank's own memory in a window, within some addresses.
    pub fn own_memory(&self, window: WindowId, within: Range<usize>) -> Option<Range<usize>> {
        let region = self.regions.meeting(wide(&within)).find(|region| region.window == window)?;
        Some(region.addresses.start as usize..region.addresses.end as usize)
    }

    /// Whether some of these bytes are in a window, or in a buffer that is in use.
    pub fn cares_for(&self, bytes: &Range<usize>) -> bool {
        self.regions.meeting(wide(bytes)).next().is_some()
            || self.buffers_in(wide(bytes), true).next().is_some()
    }

    /// The program has loaded or stored these bytes.
    pub fn touch(&mut self, thread: &Thread, site: u32, bytes: Range<usize>, is_store: bool) {
        let region = self.regions.meeting(wide(&bytes)).find(|region| region.owner.0 == self.own);
        if let Some(id) = region.map(|region| region.window) {
            if is_store {
                self.windows.entry(id).or_default().last_store = Some(site);
            } else if std::mem::replace(&mut self.blocks.last_load, (site, bytes.start))
                == (site, bytes.start)
            {
                self.note_polling(id);
            }
        }
        let Some(bytes) = Bytes::run(wide(&bytes)) else { return };
        let (kind, start) = (if is_store { Kind::Store } else { Kind::Load }, self.now(thread));
        let what = What { rank: self.own, site, kind, epoch: Epoch::None, window: None, bytes };
        let access = Access { what, end: start.own.into(), start };
        self.summary.counts.loads_and_stores += 1;
        self.compare_with_buffers(&access, None);
        self.deliver_from_here(access);
    }

    /// Hands an access by this rank's addresses to the owners of the window memory that it touches.
    pub(super) fn deliver_from_here(&mut self, access: Access) {
        let (bounds, mut owners) =
            (access.what.bytes.bounds(), SmallVec::<[(u32, WindowId, u64); 2]>::new());
        for Region { window, addresses, owner: (owner, there), .. } in
            self.regions.meeting(bounds.clone())
        {
            if owners.iter().all(|(known, ..)| known != owner) {
                owners.push((
                    *owner,
                    *window,
                    bounds.start.wrapping_sub(addresses.start).wrapping_add(*there),
                ));
            }
        }
        for (owner, window, start) in owners {
            if let Some(bytes) = access.what.bytes.moved_to(start) {
                let what = What { window: Some(window), bytes, ..access.what.clone() };
                self.deliver(owner, Access { what, start: access.start.clone(), end: access.end });
            }
        }
    }

    pub fn note_block(&mut self, start: usize, len: usize) {
        self.blocks.from_mpi.insert(start, len);
    }

    /// Why the block at `start` must not be freed now, and the window at fault. `usable_len` measures one of `malloc`'s.
    pub fn fault_of_free(
        &mut self,
        start: usize,
        is_by_mpi: bool,
        usable_len: impl FnOnce() -> usize,
    ) -> Result<usize, (&'static str, Option<WindowId>)> {
        if let Some(region) =
            self.regions.meeting(wide(&(start..start + 1))).find(|region| region.is_allocated)
        {
            return Err((
                "the memory belongs to a window, and only MPI_Win_free may free it",
                Some(region.window),
            ));
        }
        let len = match (is_by_mpi, self.blocks.from_mpi.remove(&start)) {
            (true, Some(len)) => len,
            (true, None) => {
                return Err(("the memory is not from MPI_Alloc_mem, or has been freed", None));
            }
            (false, Some(_)) => {
                return Err(("the memory is from MPI_Alloc_mem, and so needs MPI_Free_mem", None));
            }
            (false, None) => usable_len(),
        };
        let bytes = wide(&(start..start + len));
        if let Some(region) = self.regions.meeting(bytes.clone()).next().filter(|_| len > 0) {
            return Err((IN_WINDOW, Some(region.window)));
        }
        match self.buffers_in(bytes, true).next().filter(|_| len > 0) {
            Some(_) => Err((
                "the memory is freed while it is the buffer of an operation that is not complete",
                None,
            )),
            None => Ok(len),
        }
    }

    /// Keeps a block that the program has freed, and gives the one to free in its stead.
    pub fn quarantine(&mut self, block: Range<usize>) -> Option<usize> {
        if block.len() > LONGEST_QUARANTINED {
            return Some(block.start);
        }
        self.blocks.freed.push_back(block);
        let is_full = self.blocks.freed.len() > QUARANTINED;
        is_full.then(|| self.blocks.freed.pop_front())?.map(|oldest| oldest.start)
    }

    pub fn is_freed(&self, address: usize) -> bool {
        self.blocks.freed.iter().any(|block| block.contains(&address))
    }
}
