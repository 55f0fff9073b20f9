//! Asks MPI how a datatype was made.

use std::ffi::c_int;

use smallvec::SmallVec;

use super::{DatatypeError, check, predefined};
use crate::ompi::{
    library,
    mpi::{self, Datatype},
};

type Few<T> = SmallVec<[T; 16]>;

/// A constructor and its arguments.
#[derive(Default)]
pub(super) struct Contents {
    pub combiner: c_int,
    /// All numbers, in the order of the constructor's parameters, whichever width they were given in.
    pub numbers: Few<isize>,
    /// Handles that live as long as this value does.
    pub types: Few<Datatype>,
}

/// How many arguments a constructor had of each C type.
#[derive(Default)]
struct Envelope {
    combiner: c_int,
    ints: usize,
    addresses: usize,
    counts: usize,
    types: usize,
}

/// # Safety
/// Here and below, `handle` must be a live datatype.
pub(super) unsafe fn size(handle: Datatype) -> Result<usize, DatatypeError> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    check(unsafe { (library().calls.type_size_x)(handle, &mut size) })?;
    usize::try_from(size).map_err(|_| osc_rdma::layout::LayoutError::Overflow.into())
}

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
    Ok(Envelope { combiner, ints, addresses, counts, types })
}

impl Contents {
    /// Fills an empty value. Returning one would copy its arrays, which takes as long as the rest.
    pub unsafe fn ask(&mut self, handle: Datatype) -> Result<(), DatatypeError> {
        // SAFETY: the caller's promise.
        let lens = unsafe { envelope(handle) }?;
        self.combiner = lens.combiner;
        if self.combiner == mpi::COMBINER_NAMED {
            return Ok(());
        }
        let Self { combiner, numbers, types } = self;
        let (mut ints, mut addresses, mut counts) =
            (Few::<c_int>::new(), Few::<mpi::Aint>::new(), Few::<mpi::Count>::new());
        ints.resize(lens.ints, 0);
        addresses.resize(lens.addresses, 0);
        counts.resize(lens.counts, 0);
        types.resize(lens.types, Datatype::UNSET);
        // SAFETY: the caller's promise; each array is as long as the envelope says.
        check(unsafe {
            if let Some(calls) = &library().large_count_calls {
                let [ni, na, nc, nt] = [lens.ints, lens.addresses, lens.counts, lens.types]
                    .map(|len| len as mpi::Count);
                let (i, a, t) = (ints.as_mut_ptr(), addresses.as_mut_ptr(), types.as_mut_ptr());
                (calls.type_get_contents)(handle, ni, na, nc, nt, i, a, counts.as_mut_ptr(), t)
            } else {
                library().type_arguments(handle, &mut ints, &mut addresses, types)
            }
        })
        .inspect_err(|_| types.clear())?;
        // A large-count constructor has no addresses, and only the array ones have any integers.
        let ints_before_counts = match *combiner {
            mpi::COMBINER_SUBARRAY => 1,
            mpi::COMBINER_DARRAY => 3,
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
        if library().large_count_calls.is_none() {
            return;
        }
        const PREDEFINED: [c_int; 4] = [
            mpi::COMBINER_NAMED,
            mpi::COMBINER_F90_REAL,
            mpi::COMBINER_F90_COMPLEX,
            mpi::COMBINER_F90_INTEGER,
        ];
        for handle in self.types.iter_mut().filter(|h| !predefined::layouts().contains_key(h)) {
            // SAFETY: the handle is alive, and ours to free if it is derived.
            unsafe {
                if envelope(*handle).is_ok_and(|made| !PREDEFINED.contains(&made.combiner)) {
                    (library().calls.type_free)(handle);
                }
            }
        }
    }
}
