//! Asks MPI how a datatype was made.

use std::ffi::c_int;

use rsrdma_abi::{self as mpi, Datatype};
use smallvec::SmallVec;

use super::{
    error::{DatatypeError, check},
    predefined,
};
use crate::face::{constants, face, library};

type Few<T> = SmallVec<[T; 16]>;

/// A datatype's constructor.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Combiner {
    #[default]
    Named,
    /// Also `MPI_Type_create_resized`, since extents come from MPI.
    Dup,
    Contiguous,
    Vector,
    Hvector,
    Indexed {
        in_bytes: bool,
    },
    IndexedBlock {
        in_bytes: bool,
    },
    Struct,
    Subarray,
    Darray,
    F90Integer,
    F90Real,
    F90Complex,
}

impl Combiner {
    fn of(code: c_int) -> Result<Self, DatatypeError> {
        let mpi = constants();
        let known = [
            (mpi.combiner_vector, Self::Vector),
            (mpi.combiner_subarray, Self::Subarray),
            (mpi.combiner_contiguous, Self::Contiguous),
            (mpi.combiner_hvector, Self::Hvector),
            (mpi.combiner_indexed, Self::Indexed { in_bytes: false }),
            (mpi.combiner_hindexed, Self::Indexed { in_bytes: true }),
            (mpi.combiner_indexed_block, Self::IndexedBlock { in_bytes: false }),
            (mpi.combiner_hindexed_block, Self::IndexedBlock { in_bytes: true }),
            (mpi.combiner_struct, Self::Struct),
            (mpi.combiner_dup, Self::Dup),
            (mpi.combiner_resized, Self::Dup),
            (mpi.combiner_darray, Self::Darray),
            (mpi.combiner_named, Self::Named),
            (mpi.combiner_f90_integer, Self::F90Integer),
            (mpi.combiner_f90_real, Self::F90Real),
            (mpi.combiner_f90_complex, Self::F90Complex),
        ];
        let found = known.into_iter().find(|&(known, _)| known == code);
        found.map(|(_, combiner)| combiner).ok_or(DatatypeError::Constructor)
    }

    fn is_predefined(self) -> bool {
        matches!(self, Self::Named | Self::F90Integer | Self::F90Real | Self::F90Complex)
    }
}

/// A constructor and its arguments.
#[derive(Default)]
pub(super) struct Contents {
    pub combiner: Combiner,
    /// All numbers, in the order of the constructor's parameters, whichever width they were given in.
    pub numbers: Few<isize>,
    /// Handles that live as long as this value does.
    pub types: Few<Datatype>,
    /// Whether the derived ones among those are ours to free.
    owns_types: bool,
}

/// How many arguments a constructor had of each C type.
struct Envelope {
    combiner: Combiner,
    ints: usize,
    addresses: usize,
    counts: usize,
    types: usize,
}

/// # Safety
/// Here and below, `handle` must be a live datatype.
pub(super) unsafe fn extent(handle: Datatype) -> Result<isize, DatatypeError> {
    let mut extent = 0;
    // SAFETY: the caller's promise.
    check(unsafe { (library().calls.type_get_extent)(handle, &mut 0, &mut extent) })?;
    Ok(extent)
}

unsafe fn envelope(handle: Datatype) -> Result<Envelope, DatatypeError> {
    let mut combiner = 0;
    // SAFETY: the caller's promise.
    let [ints, addresses, counts, types] = unsafe {
        if let Some(calls) = &library().large_count_calls {
            let [mut i, mut a, mut c, mut t] = [0; 4];
            check((calls.type_get_envelope)(
                handle,
                &mut i,
                &mut a,
                &mut c,
                &mut t,
                &mut combiner,
            ))?;
            [i, a, c, t].map(|len| len as usize)
        } else {
            let [mut i, mut a, mut t] = [0; 3];
            check((library().calls.type_get_envelope)(
                handle,
                &mut i,
                &mut a,
                &mut t,
                &mut combiner,
            ))?;
            [i, a, 0, t].map(|len| len as usize)
        }
    };
    Ok(Envelope { combiner: Combiner::of(combiner)?, ints, addresses, counts, types })
}

impl Contents {
    /// Fills an empty value. Returning one would copy its arrays, which takes as long as the rest.
    pub unsafe fn ask(&mut self, handle: Datatype) -> Result<(), DatatypeError> {
        // SAFETY: the caller's promise.
        let lens = unsafe { envelope(handle) }?;
        self.combiner = lens.combiner;
        if self.combiner == Combiner::Named {
            return Ok(());
        }
        let Self { combiner, numbers, types, owns_types } = self;
        let (mut ints, mut addresses, mut counts) =
            (Few::<c_int>::new(), Few::<mpi::Aint>::new(), Few::<mpi::Count>::new());
        ints.resize(lens.ints, 0);
        addresses.resize(lens.addresses, 0);
        counts.resize(lens.counts, 0);
        types.resize(lens.types, Datatype::UNSET);
        // SAFETY: the caller's promise; each array is as long as the envelope says.
        unsafe {
            let (library, is_plain) = (library(), library().large_count_calls.is_none());
            let lent =
                is_plain.then(|| face().lend_contents(handle, &mut ints, &mut addresses, types));
            if let Some(code) = lent.flatten() {
                check(code)?;
            } else {
                let (i, a, t) = (ints.as_mut_ptr(), addresses.as_mut_ptr(), types.as_mut_ptr());
                let [ni, na, nc, nt] = [lens.ints, lens.addresses, lens.counts, lens.types]
                    .map(|len| len as mpi::Count);
                check(match &library.large_count_calls {
                    Some(calls) => (calls.type_get_contents)(
                        handle,
                        ni,
                        na,
                        nc,
                        nt,
                        i,
                        a,
                        counts.as_mut_ptr(),
                        t,
                    ),
                    None => (library.calls.type_get_contents)(
                        handle, ni as _, na as _, nt as _, i, a, t,
                    ),
                })?;
                // Narrow handles fill the first half, so they are widened from the end.
                (0..lens.types).rev().for_each(|index| {
                    t.add(index).write(Datatype(library.abi.read_handle(t, index)))
                });
                *owns_types = true;
            }
        }
        // A large-count constructor has no addresses, and only the array ones have any integers.
        let ints_before_counts = match *combiner {
            Combiner::Subarray => 1,
            Combiner::Darray => 3,
            _ => 0,
        };
        let (before, after) = ints.split_at(ints_before_counts.min(ints.len()));
        numbers.extend(before.iter().map(|&int| int as isize));
        numbers.extend(counts.iter().map(|&count| count as isize));
        numbers.extend(after.iter().map(|&int| int as isize));
        numbers.extend_from_slice(&addresses);
        Ok(())
    }
}

impl Drop for Contents {
    /// MPI's own call hands out new handles for derived types, and the old ones for predefined types.
    fn drop(&mut self) {
        let owned = if self.owns_types { &mut self.types[..] } else { &mut [] };
        for handle in owned.iter_mut().filter(|handle| !predefined::is_predefined(**handle)) {
            // SAFETY: the handle is alive, and ours to free if it is derived.
            unsafe {
                if envelope(*handle).is_ok_and(|made| !made.combiner.is_predefined()) {
                    (library().calls.type_free)(handle);
                }
            }
        }
    }
}
