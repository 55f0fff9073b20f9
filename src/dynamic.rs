//! Regions of dynamic windows.
//!
//! MPI trusts the addresses that an origin names, so each rank lists its regions in a second window, the
//! directory. An origin opens a region by finding its entry and counting itself in, under the
//! directory's exclusive lock. The owner detaches only a region whose count is zero, under the same
//! lock. Closing and detaching borrow the window mutably, so no operation of that rank is in flight.

use std::{
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytemuck::{Pod, Zeroable};
use mpi_sys::MPI_Aint;
use slab::Slab;

use crate::{
    ErrorKind, Lock, Rank, RegionId, Rejected, Result, Window, WindowBuilder,
    epoch::Locate,
    flavor::{Dynamic, sealed},
    sys::call,
    window::{Extent, Handle},
};

/// An open region, which operations on a dynamic window take as their [`Target`](crate::Target).
///
/// Its owner cannot detach it until it is [closed](Window::close_region). If it is dropped instead, the memory
/// stays attached until the window is freed.
///
/// ```
/// # use rsrdma::{*, mpi::traits::*};
/// # fn demo(mpi: &Universe) -> Result<()> {
/// let world = mpi.world();
/// let mut window = WindowBuilder::new(mpi, &world).dynamic::<u32>()?;
///
/// let mut id = [0; 2];
/// if world.rank() == 0 {
///     id = window.attach(vec![0; 100])?.into();
/// }
/// world.process_at_rank(0).broadcast_into(&mut id);
///
/// let region = window.open_region(id.into())?;
/// window.lock_all(|epoch| epoch.accumulate(&1, &region, 99, op::Sum))?;
/// window.close_region(region)?;
///
/// world.barrier();
/// if world.rank() == 0 {
///     assert_eq!(window.detach(id.into())?[99], world.size() as u32);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the owner cannot detach a region until it is closed"]
pub struct Region {
    id: RegionId,
    extent: Extent,
    window: u64,
}

impl Region {
    /// The region's name.
    pub fn id(&self) -> RegionId {
        self.id
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the region lies, if it was opened through this window.
    #[inline]
    fn extent(&self, handle: &Handle<'_>) -> Result<Extent> {
        if self.window == handle.id {
            Ok(self.extent)
        } else {
            Err(ErrorKind::NoSuchRegion(self.id).into())
        }
    }
}

impl Locate<Dynamic> for &Region {
    #[inline(always)]
    fn locate(self, handle: &Handle<'_>) -> Result<(Rank, Extent)> {
        Ok((self.id().rank(), self.extent(handle)?))
    }
}

impl sealed::Flavor for Dynamic {
    const NAME: &str = "a dynamic";
    type State<T: Pod> = Mutex<Regions<T>>;
}

/// A line of the directory. It is zeroed while its slot is free.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    serial: u64,
    opens: u64,
    address: u64,
    len: u64,
}

/// The regions that this rank has attached.
pub struct Regions<T> {
    /// Lives no longer than the dynamic window that owns it.
    directory: Window<'static, Entry>,
    attached: Slab<(RegionId, Vec<T>)>,
    limit: u32,
}

impl<T: Pod> Regions<T> {
    fn new(handle: &Handle<'_>, limit: u32) -> Result<Self> {
        // SAFETY: the directory is dropped with `handle`'s window.
        let builder = unsafe { WindowBuilder::assume_initialized(&handle.communicator) };
        Ok(Self { directory: builder.allocate(limit as usize)?, attached: Slab::new(), limit })
    }

    fn memory(&mut self, id: RegionId) -> Result<*mut [T]> {
        match self.attached.get_mut(id.slot as usize) {
            Some((known, memory)) if *known == id => {
                Ok(ptr::slice_from_raw_parts_mut(memory.as_mut_ptr(), memory.len()))
            }
            _ => Err(ErrorKind::NoSuchRegion(id).into()),
        }
    }

    /// Changes the count of opens in a region's entry, and returns the entry.
    fn count(&mut self, id: RegionId, change: i64) -> Result<Entry> {
        let (rank, slot) = (id.rank, id.slot as usize);
        if id.serial == 0 || id.slot >= self.limit || self.directory.len_of(rank).is_err() {
            return Err(ErrorKind::NoSuchRegion(id).into());
        }
        let found = self.directory.lock(Lock::Exclusive, &[rank], |epoch| {
            let mut entry = Entry::zeroed();
            epoch.with_flush(|batch| batch.get(&mut entry, rank, slot))?;
            if entry.serial != id.serial {
                return Ok(None);
            }
            entry.opens = entry.opens.wrapping_add_signed(change);
            epoch.with_flush_local(|batch| batch.put(&entry, rank, slot))?;
            Ok(Some(entry))
        })?;
        found.ok_or_else(|| ErrorKind::NoSuchRegion(id).into())
    }
}

/// Never 0, and never repeated in this process, so that an id from another window is refused.
fn next_serial() -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl<'mpi> WindowBuilder<'mpi, '_> {
    /// Makes a window with no memory, to which each rank can [`attach`](Window::attach) some.
    ///
    /// See [`Region`](crate::Region) for an example.
    pub fn dynamic<T: Pod>(self) -> Result<Window<'mpi, T, Dynamic>> {
        let handle = self.agree::<T, Dynamic>(0)?.open(|info, comm, raw| {
            // SAFETY: the handles are live, and the pointer is to be written.
            unsafe { call!(MPI_Win_create_dynamic(info, comm, raw)) }.map(|()| 0)
        })?;
        let regions = Regions::new(&handle, self.hints.max_regions)?;
        self.finish(handle, &mut [], Mutex::new(regions))
    }
}

impl<T: Pod> Window<'_, T, Dynamic> {
    /// Adds `memory` to the window, and returns the name by which ranks can open it.
    ///
    /// This is not collective, and may be called [in an epoch](crate::Epoch::window). See [`Region`] for
    /// an example.
    pub fn attach(&self, mut memory: Vec<T>) -> Result<RegionId, Rejected<T>> {
        let mut regions = self.regions();
        let slot = regions.attached.vacant_key();
        if slot >= regions.limit as usize {
            return Err(Rejected {
                error: ErrorKind::TooManyRegions(regions.limit).into(),
                memory,
            });
        }
        let (start, len) = (memory.as_mut_ptr(), memory.len());
        if len > 0 {
            let bytes = (len * size_of::<T>()) as MPI_Aint;
            // SAFETY: the window keeps the vector, untouched, until it is detached or freed.
            let attached = unsafe { call!(MPI_Win_attach(self.handle.raw, start.cast(), bytes)) };
            if let Err(error) = attached {
                return Err(Rejected { error, memory });
            }
        }
        let id = RegionId { rank: self.rank(), slot: slot as u32, serial: next_serial() };
        regions.attached.insert((id, memory));
        let address = start.expose_provenance() as u64;
        let entry = Entry { serial: id.serial, opens: 0, address, len: len as u64 };
        crate::sys::or_abort(regions.directory.local(|entries| entries[slot] = entry));
        Ok(id)
    }

    /// Takes one of this rank's regions out of the window, and gives its memory back.
    ///
    /// It fails with [`ErrorKind::RegionInUse`] while any rank has the region open.
    pub fn detach(&mut self, id: RegionId) -> Result<Vec<T>> {
        let (mut regions, slot) = (self.regions(), id.slot as usize);
        let memory = regions.memory(id)?;
        regions.directory.local(|entries| match entries[slot].opens {
            0 => {
                entries[slot] = Entry::zeroed();
                Ok(())
            }
            opens => Err(ErrorKind::RegionInUse { id, opens }),
        })??;
        if !memory.is_empty() {
            // SAFETY: it was attached, and now no rank has it open or can open it.
            unsafe { call!(MPI_Win_detach(self.handle.raw, memory.cast())) }?;
        }
        Ok(regions.attached.remove(slot).1)
    }

    /// Opens a region of any rank, this one included, as a target for operations.
    ///
    /// This costs a few round trips to the owner, who takes no part. It may be called
    /// [in an epoch](crate::Epoch::window).
    pub fn open_region(&self, id: RegionId) -> Result<Region> {
        let entry = self.regions().count(id, 1)?;
        let extent = Extent { start: entry.address as MPI_Aint, len: entry.len as usize };
        Ok(Region { id, extent, window: self.handle.id })
    }

    /// Undoes an [`open_region`](Self::open_region), so that the owner can detach the region.
    ///
    /// A region of another window is an error, and stays open there.
    pub fn close_region(&mut self, region: Region) -> Result<()> {
        region.extent(&self.handle)?;
        self.regions().count(region.id, -1).map(drop)
    }

    /// Lends one of this rank's regions to `body` as a plain slice, as [`local`](Self::local) does a part.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u8, rsrdma::flavor::Dynamic>) -> rsrdma::Result<()> {
    /// let id = window.attach(vec![3, 1, 2])?;
    /// window.local_region(id, |region| region.sort())
    /// # }
    /// ```
    pub fn local_region<R>(&mut self, id: RegionId, body: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let memory = self.regions().memory(id)?;
        // SAFETY: it is the contents of a vector that is attached here.
        unsafe { self.lend(memory, body) }
    }

    fn regions(&self) -> MutexGuard<'_, Regions<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
