//! Replays a datatype's constructors on layouts.
//!
//! Extents come from MPI at each level, so alignment padding and explicit bounds are as it has them.

use std::collections::hash_map::Entry;

use osc_rdma::layout::{Join, Layout, LayoutError};
use rsrdma_abi::Datatype;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    array,
    contents::{self, Combiner, Contents},
    error::{DatatypeError, MAX_NESTING},
    predefined::{self, LAYOUTS},
};

/// The layout of a derived type, and how many arguments its constructors had.
///
/// # Safety
/// `handle` must be a live datatype, or null.
pub(super) unsafe fn compile(handle: Datatype) -> Result<(Layout, usize), DatatypeError> {
    let mut arguments = 0;
    // SAFETY: the caller's promise.
    unsafe { compile_nested(handle, 0, &mut arguments) }.map(|layout| (layout, arguments))
}

unsafe fn compile_nested(
    handle: Datatype,
    nesting: usize,
    arguments: &mut usize,
) -> Result<Layout, DatatypeError> {
    if predefined::is_null(handle) {
        return Err(DatatypeError::Null);
    }
    if nesting == MAX_NESTING {
        return Err(DatatypeError::Nesting);
    }
    let mut contents = Contents::default();
    // SAFETY: the caller's promise.
    let (size, extent) = unsafe {
        contents.ask(handle)?;
        (predefined::size(handle)?, contents::extent(handle)?)
    };
    if contents.combiner == Combiner::Named && size > 0 {
        // SAFETY: the caller's promise.
        return unsafe { predefined::by_its_name(handle, size) }.ok_or(DatatypeError::Constructor);
    }
    *arguments += contents.numbers.len() + contents.types.len();

    // SAFETY: `contents` keeps its types alive, and so their remembered layouts.
    let known = |member: &Datatype| unsafe {
        let cached = LAYOUTS.get(member.0).map(|layout| layout.as_ref());
        cached.or_else(|| predefined::layout(*member))
    };
    let construct = |members: &[&Layout]| {
        construct(contents.combiner, &contents.numbers, members, (size, extent))
            .ok_or(DatatypeError::Constructor)
    };
    let layout = if let [only] = contents.types[..]
        && let Some(only) = known(&only)
    {
        construct(&[only])??
    } else {
        // A member that is repeated is compiled once.
        let mut compiled = FxHashMap::default();
        for member in contents.types.iter().filter(|member| known(member).is_none()) {
            if let Entry::Vacant(entry) = compiled.entry(member) {
                // SAFETY: as above.
                entry.insert(unsafe { compile_nested(*member, nesting + 1, arguments) }?);
            }
        }
        let members =
            contents.types.iter().filter_map(|member| compiled.get(member).or(known(member)));
        construct(&members.collect::<SmallVec<[_; 2]>>())??
    };
    if layout.size() != size {
        return Err(DatatypeError::Size { stated: size, found: layout.size() });
    }
    Ok(if layout.extent() == extent { layout } else { layout.resized(extent) })
}

/// The layout, perhaps with another extent; `None` if the arguments do not fit the constructor.
fn construct(
    combiner: Combiner,
    numbers: &[isize],
    types: &[&Layout],
    (size, extent): (usize, isize),
) -> Option<Result<Layout, LayoutError>> {
    let vector = |old: &Layout, count: isize, len: isize, stride: Option<isize>| {
        let loops =
            [(len as usize, old.extent()), (count as usize, stride.ok_or(LayoutError::Overflow)?)];
        old.strided(0, &loops, extent)
    };
    Some(match (combiner, numbers, types) {
        (Combiner::Dup, _, &[old]) => Ok(old.clone()),
        (Combiner::Contiguous, &[count], &[old]) => old.array(count as usize),
        (Combiner::Vector, &[count, len, stride], &[old]) => {
            vector(old, count, len, stride.checked_mul(old.extent()))
        }
        (Combiner::Hvector, &[count, len, stride], &[old]) => {
            let tagged = predefined::tagged(old, stride).filter(|_| (count, len) == (1, 1));
            tagged.map_or_else(|| vector(old, count, len, Some(stride)), Ok)
        }
        (Combiner::Indexed { in_bytes }, [count, rest @ ..], &[old]) => {
            let (lens, offsets) = rest.split_at_checked(*count as usize)?;
            let unit = if in_bytes { 1 } else { old.extent() };
            match lens {
                &[len, ref rest @ ..] if rest.iter().all(|&other| other == len) => {
                    old.array(len as usize).and_then(|block| block.indexed(offsets, unit))
                }
                _ => join(offsets, unit, lens.iter().map(|&len| (len, old))),
            }
        }
        (Combiner::IndexedBlock { in_bytes }, [_, len, offsets @ ..], &[old]) => {
            let unit = if in_bytes { 1 } else { old.extent() };
            old.array(*len as usize).and_then(|block| block.indexed(offsets, unit))
        }
        (Combiner::Struct, [count, rest @ ..], _) => {
            let (lens, offsets) = rest.split_at_checked(*count as usize)?;
            join(offsets, 1, lens.iter().copied().zip(types.iter().copied()))
        }
        (Combiner::Subarray, _, &[old]) => array::subarray(numbers, old)?,
        (Combiner::Darray, _, &[old]) => array::darray(numbers, old)?,
        // The libraries make these from C's types.
        (Combiner::F90Integer, ..) => Ok(predefined::member(predefined::SIGNED, size)?),
        (Combiner::F90Real, ..) => Ok(predefined::member(predefined::C_REAL, size)?),
        (Combiner::F90Complex, ..) => Ok(predefined::member(predefined::C_COMPLEX, size)?),
        // MPI_LB and MPI_UB.
        (Combiner::Named, ..) => Join::default().finish(0),
        _ => return None,
    })
}

/// Arrays, each a length and a layout, at `offsets` that count in `unit` bytes.
fn join<'a>(
    offsets: &[isize],
    unit: isize,
    arrays: impl Iterator<Item = (isize, &'a Layout)>,
) -> Result<Layout, LayoutError> {
    let mut join = Join::default();
    for (offset, (len, layout)) in offsets.iter().zip(arrays) {
        join.push(offset.checked_mul(unit).ok_or(LayoutError::Overflow)?, len as usize, layout)?;
    }
    join.finish(0)
}
