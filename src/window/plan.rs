//! The collective steps of making a window.
//!
//! Ranks first agree on what they ask for, then call MPI, then tell each other how that went and where
//! their parts start. So all of them get a window, or none does.

use std::{
    any::type_name,
    ffi::c_void,
    marker::PhantomData,
    mem::MaybeUninit,
    ptr::{self, NonNull},
};

use bytemuck::Pod;
use mpi::{
    environment::Universe,
    topology::SimpleCommunicator,
    traits::{AsRaw, Communicator, CommunicatorCollectives, Root},
};
use mpi_sys::{MPI_Aint, MPI_Comm, MPI_Info, MPI_Win};

use super::{Extent, Handle, flavor::Flavor, hints::Hints};
use crate::{
    ErrorKind, Rank, Result,
    sys::{self, call},
};

/// Allocated parts are whole cache lines, so that no two ranks share one.
const CACHE_LINE: usize = 64;

/// What every MPI aligns its memory to, since it must be able to hold a `double`.
const MPI_ALIGNMENT: usize = 8;

/// A window that all ranks have agreed to make.
pub struct Plan<'mpi, T> {
    communicator: SimpleCommunicator,
    hints: Hints,
    alignment: usize,
    len: usize,
    lens: Vec<usize>,
    _window: PhantomData<(&'mpi Universe, T)>,
}

impl<'mpi, T: Pod> Plan<'mpi, T> {
    /// Checks that all ranks ask for the same kind of window, and that it can exist.
    ///
    /// # Safety
    /// MPI must run for `'mpi`.
    pub unsafe fn agree<F: Flavor>(
        parent: &dyn Communicator,
        hints: Hints,
        len: usize,
    ) -> Result<Self> {
        const { assert!(size_of::<T>() > 0, "a window's elements cannot be zero-sized") };
        sys::check_thread()?;
        if parent.test_inter() {
            return Err(ErrorKind::Intercommunicator.into());
        }
        let communicator = parent.duplicate();
        set_errors_fatal(&communicator, true);

        let (element, size, settings) = (type_name::<T>(), size_of::<T>(), hints.describe());
        let (flavor, align) = (F::NAME, align_of::<T>());
        let mine =
            format!("{flavor} window of {element} (size {size}, alignment {align}){settings}");
        let expected = broadcast(&communicator, 0, &mine);
        let lens = gather_unless_failed(&communicator, (mine == expected).then_some(len)).map_err(
            |rank| ErrorKind::Disagreement {
                rank,
                expected,
                found: broadcast(&communicator, rank, &mine),
            },
        )?;

        let alignment = hints.check::<T>()?;
        let most = (isize::MAX as usize - alignment - CACHE_LINE) / size;
        if let Some((rank, &len)) = (0..).zip(&lens).find(|&(_, &len)| len > most) {
            return Err(ErrorKind::TooLarge { rank, len, size }.into());
        }
        Ok(Self { communicator, hints, alignment, len, lens, _window: PhantomData })
    }

    /// MPI leaves this check to the caller.
    pub fn check_one_host(&self) -> Result<()> {
        let (here, size) = (self.communicator.split_shared(0).size(), self.communicator.size());
        if here == size { Ok(()) } else { Err(ErrorKind::SeveralHosts.into()) }
    }

    /// Makes the window with an allocating call, and returns it with this rank's zeroed part.
    pub fn allocate(
        self,
        call: impl FnOnce(MPI_Aint, MPI_Info, MPI_Comm, *mut c_void, *mut MPI_Win) -> Result<()>,
    ) -> Result<(Handle<'mpi>, *mut [T])> {
        let (len, alignment, on_gpu) = (self.len, self.alignment, self.hints.on_gpu);
        let mut start = NonNull::<T>::dangling().as_ptr();
        let handle = self.open(|info, comm, raw| {
            let mut base = ptr::null_mut::<u8>();
            if len == 0 {
                return call(0, info, comm, (&raw mut base).cast(), raw).map(|()| 0);
            }
            // With room to skip some bytes, if more alignment is needed than MPI gives.
            let room = if alignment > MPI_ALIGNMENT { alignment - 1 } else { 0 };
            let bytes = (len * size_of::<T>() + room).next_multiple_of(CACHE_LINE);
            call(bytes as MPI_Aint, info, comm, (&raw mut base).cast(), raw)?;
            let skipped = base.addr().next_multiple_of(alignment) - base.addr();
            if skipped > room {
                sys::abort(format_args!(
                    "MPI allocated a window at the misaligned address {base:p}"
                ));
            }
            start = base.wrapping_add(skipped).cast();
            // The engine zeroes a GPU's memory.
            if !on_gpu {
                // SAFETY: the elements lie in the new memory, and no peer has a window to reach it by yet.
                unsafe { start.write_bytes(0, len) };
            }
            Ok(skipped)
        })?;
        Ok((handle, ptr::slice_from_raw_parts_mut(start, len)))
    }

    /// Makes the window with `call`, which returns the displacement of this rank's part.
    pub fn open(
        self,
        call: impl FnOnce(MPI_Info, MPI_Comm, *mut MPI_Win) -> Result<usize>,
    ) -> Result<Handle<'mpi>> {
        let Self { communicator, hints, lens, .. } = self;
        let mut raw = MaybeUninit::uninit();
        set_errors_fatal(&communicator, false);
        let made = call(hints.info().0, communicator.as_raw(), raw.as_mut_ptr());
        set_errors_fatal(&communicator, true);

        // A window that only some ranks have cannot be freed. It is leaked, and nobody can reach it.
        let starts = gather_unless_failed(&communicator, made.as_ref().ok().copied())
            .map_err(|rank| made.err().unwrap_or_else(|| ErrorKind::PeerFailed(rank).into()))?;
        let extents = starts.into_iter().zip(lens);
        let extents =
            extents.map(|(start, len)| Extent { start: start as MPI_Aint, len }).collect();
        // SAFETY: every rank made the window as agreed, and `agree` checked the thread.
        Ok(unsafe { Handle::new(raw.assume_init(), communicator, extents, hints.no_locks) })
    }
}

/// rsmpi does not look at error codes, so its calls need the fatal handler.
fn set_errors_fatal(communicator: &SimpleCommunicator, fatal: bool) {
    // SAFETY: the communicator is live, and the handlers are C constants.
    sys::or_abort(unsafe {
        let handler =
            if fatal { mpi_sys::RSMPI_ERRORS_ARE_FATAL } else { mpi_sys::RSMPI_ERRORS_RETURN };
        call!(MPI_Comm_set_errhandler(communicator.as_raw(), handler))
    });
}

/// Every rank's value, or the first rank that has none.
fn gather_unless_failed(
    communicator: &SimpleCommunicator,
    mine: Option<usize>,
) -> Result<Vec<usize>, Rank> {
    let mut all = vec![[0; 2]; communicator.size() as usize];
    communicator
        .all_gather_into(&[mine.is_some().into(), mine.unwrap_or(0)], all.as_flattened_mut());
    (0..)
        .zip(all)
        .map(|(rank, [has, value])| if has == 1 { Ok(value) } else { Err(rank) })
        .collect()
}

/// The text of `root`.
fn broadcast(communicator: &SimpleCommunicator, root: Rank, mine: &str) -> String {
    let (root, mut text, mut len) =
        (communicator.process_at_rank(root), Vec::from(mine), mine.len());
    root.broadcast_into(&mut len);
    text.resize(len, 0);
    root.broadcast_into(&mut text[..]);
    String::from_utf8_lossy(&text).into_owned()
}
