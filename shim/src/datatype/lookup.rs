//! Finds the layout of a datatype, and the operation of a handle.
//!
//! Many programs make a derived type for one call, and remembering a type costs more than compiling a
//! small one. So a type is compiled for each call until its handle has cost as much as remembering it.

use std::cell::OnceCell;

use osc_rdma::{layout::Layout, reduce::Op};
use rsrdma_abi::{self as mpi, Datatype};

use super::{
    compile,
    error::DatatypeError,
    predefined::{self, LAYOUTS},
    remembered,
};
use crate::handle_cache::HandleCache;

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
        || predefined::is_predefined(handle)
        || unsafe { remembered::find(handle) }.is_some()
}

#[inline(never)]
unsafe fn find_or_compile(handle: Datatype, uncached: &Uncached) -> Result<&Layout, DatatypeError> {
    if let Some(layout) = predefined::layout(handle) {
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
