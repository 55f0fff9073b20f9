//! Asks MPI how a datatype was made.

use std::ffi::c_int;

use smallvec::{SmallVec, smallvec};

use super::{DatatypeError, check, predefined};
use crate::ompi::{
    library,
    mpi::{self, Datatype},
};

type Few<T> = SmallVec<[T; 16]>;

/// A constructor and its arguments.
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
    pub unsafe fn of(handle: Datatype) -> Result<Self, DatatypeError> {
        // SAFETY: the caller's promise.
        let lens = unsafe { envelope(handle) }?;
        let combiner = lens.combiner;
        if combiner == mpi::COMBINER_NAMED {
            return Ok(Self { combiner, numbers: Few::new(), types: Few::new() });
        }
        let mut ints: Few<c_int> = smallvec![0; lens.ints];
        let mut addresses: Few<mpi::Aint> = smallvec![0; lens.addresses];
        let mut counts: Few<mpi::Count> = smallvec![0; lens.counts];
        let mut types: Few<Datatype> = smallvec![Datatype::UNSET; lens.types];
        // SAFETY: the caller's promise; each array is as long as the envelope says.
        check(unsafe {
            if let Some(calls) = &library().large_count_calls {
                let [ni, na, nc, nt] = [lens.ints, lens.addresses, lens.counts, lens.types]
                    .map(|len| len as mpi::Count);
                let (i, a, t) = (ints.as_mut_ptr(), addresses.as_mut_ptr(), types.as_mut_ptr());
                (calls.type_get_contents)(handle, ni, na, nc, nt, i, a, counts.as_mut_ptr(), t)
            } else {
                library().type_arguments(handle, &mut ints, &mut addresses, &mut types)
            }
        })?;
        // A large-count constructor has no addresses, and only the array ones have any integers.
        let ints_before_counts = match combiner {
            mpi::COMBINER_SUBARRAY => 1,
            mpi::COMBINER_DARRAY => 3,
            _ => 0,
        };
        let (before, after) = ints.split_at(ints_before_counts.min(ints.len()));
        let mut numbers: Few<isize> = smallvec![0; ints.len() + counts.len() + addresses.len()];
        let wide = |int: &c_int| *int as isize;
        let all = before.iter().map(wide).chain(counts.iter().map(|&count| count as isize));
        let mut slots = numbers.iter_mut();
        all.chain(after.iter().map(wide)).chain(addresses).for_each(|number| {
            slots.next().into_iter().for_each(|slot| *slot = number);
        });
        Ok(Self { combiner, numbers, types })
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
