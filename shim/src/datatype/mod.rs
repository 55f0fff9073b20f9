//! Turns MPI's datatype and operation handles into the engine's values.
//!
//! Many programs make a derived type for one call, and remembering a type costs more than compiling a
//! small one. So a type is compiled for each call until its handle has cost as much as remembering it.

mod array;
mod compile;
mod contents;
mod handle_cache;
mod predefined;
mod remembered;

use std::{cell::OnceCell, ffi::c_int};

pub use self::{predefined::by_name, remembered::forget_all};
use handle_cache::HandleCache;
use osc_rdma::{
    layout::{Layout, LayoutError},
    reduce::Op,
};

use crate::ompi::mpi::{self, Datatype};

/// Why a datatype cannot be used. Its MPI error class is `MPI_ERR_TYPE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum DatatypeError {
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error("the datatype is null")]
    Null,
    #[error("the datatype nests more than {} constructors", compile::MAX_NESTING)]
    Nesting,
    #[error("Open MPI failed to describe the datatype (error code {0})")]
    Mpi(c_int),
    #[error("the datatype's constructor (combiner {0}) is unknown, or its arguments are invalid")]
    Constructor(c_int),
    #[error("the datatype has {stated} bytes by MPI_Type_size, but {found} by its constructors")]
    Size { stated: usize, found: usize },
}

fn check(code: c_int) -> Result<(), DatatypeError> {
    if code == mpi::SUCCESS { Ok(()) } else { Err(DatatypeError::Mpi(code)) }
}

static LAYOUTS: HandleCache<Layout> = HandleCache::new();
static OPS: HandleCache<Op> = HandleCache::new();

/// Keeps the layouts of one call that are not remembered. A call names at most three types.
#[derive(Default)]
pub struct Uncached([OnceCell<Layout>; 3]);

/// The layout of a datatype. Clone it to keep it beyond the MPI call that named the type.
///
/// # Safety
/// `handle` must be a datatype that is not freed while `uncached` is borrowed.
#[inline]
pub unsafe fn layout(handle: Datatype, uncached: &Uncached) -> Result<&Layout, DatatypeError> {
    // SAFETY: a layout lives, and stays in the cache, for as long as its type does.
    unsafe {
        match LAYOUTS.get(handle.0) {
            Some(layout) => Ok(layout.as_ref()),
            None => find_or_compile(handle, uncached),
        }
    }
}

/// As [`layout`], if one look finds it.
///
/// # Safety
/// As for [`layout`].
#[inline(always)]
pub unsafe fn known_layout<'a>(handle: Datatype) -> Option<&'a Layout> {
    // SAFETY: as in `layout`.
    LAYOUTS.get_at_home(handle.0).map(|layout| unsafe { layout.as_ref() })
}

/// Whether [`layout`] needs to compile nothing for it.
#[inline]
pub fn is_known(handle: Datatype) -> bool {
    // SAFETY: the layout is not used.
    LAYOUTS.get(handle.0).is_some()
        || predefined::layouts().get(&handle).is_some()
        || unsafe { remembered::find(handle) }.is_some()
}

#[inline(never)]
unsafe fn find_or_compile(handle: Datatype, uncached: &Uncached) -> Result<&Layout, DatatypeError> {
    if let Some(layout) = predefined::layouts().get(&handle) {
        return Ok(layout);
    }
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(layout) = remembered::find(handle) {
            return Ok(layout);
        }
        let (compiled, arguments) = compile::compile(handle)?;
        if remembered::is_worthwhile(handle, arguments) {
            return remembered::insert(handle, compiled);
        }
        let free = uncached.0.iter().find(|cell| cell.get().is_none());
        Ok(free.expect("there is room for each type of a call").get_or_init(|| compiled))
    }
}

/// The predefined operation that `handle` names, or `None` for a user's own.
#[inline]
pub fn op(handle: mpi::Op) -> Option<Op> {
    // SAFETY: this cache holds only static values.
    OPS.get(handle.0).map(|op| unsafe { op.read() }).or_else(|| find_op(handle))
}

/// As [`op`], if one look finds it.
#[inline(always)]
pub fn known_op(handle: mpi::Op) -> Option<Op> {
    // SAFETY: as in `op`.
    OPS.get_at_home(handle.0).map(|op| unsafe { op.read() })
}

#[cold]
fn find_op(handle: mpi::Op) -> Option<Op> {
    let op = predefined::ops().get(&handle)?;
    OPS.offer(handle.0, op);
    Some(*op)
}

#[cfg(test)]
mod tests;
