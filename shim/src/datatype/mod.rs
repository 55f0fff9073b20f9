//! Turns MPI's datatype and operation handles into the engine's values.
//!
//! A derived type is compiled on first use and remembered by its handle. An attribute on it tells us when
//! it is destroyed, before its address can name another type. Each attribute has a key of its own, which
//! is freed at once: from Open MPI 5.0 on, a key that is still held keeps `MPI_Finalize` from finishing.

mod array;
mod compile;
mod contents;
mod handle_cache;
mod predefined;

use std::{
    ffi::{c_int, c_void},
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use handle_cache::HandleCache;
use osc_rdma::{
    layout::{Layout, LayoutError},
    reduce::Op,
};
use rustc_hash::FxHashMap;

use crate::ompi::{
    library,
    mpi::{self, Datatype},
};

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

type Derived = FxHashMap<Datatype, Arc<Layout>>;

/// Owns the layouts of derived types. It is never held across a call into MPI.
fn derived() -> MutexGuard<'static, Derived> {
    static DERIVED: LazyLock<Mutex<Derived>> = LazyLock::new(Mutex::default);
    DERIVED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The layout of a datatype. Clone it to keep it beyond the MPI call that named the type.
///
/// # Safety
/// `handle` must be a datatype that is not freed during `'a`.
#[inline]
pub unsafe fn layout<'a>(handle: Datatype) -> Result<&'a Layout, DatatypeError> {
    // SAFETY: a layout lives, and stays in the cache, for as long as its type does.
    unsafe {
        match LAYOUTS.get(handle.0) {
            Some(layout) => Ok(layout.as_ref()),
            None => find_or_compile(handle).map(|layout| &*layout),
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

#[cold]
unsafe fn find_or_compile(handle: Datatype) -> Result<*const Layout, DatatypeError> {
    if let Some(layout) = predefined::layouts().get(&handle) {
        LAYOUTS.offer(handle.0, layout);
        return Ok(layout);
    }
    if let Some(layout) = derived().get(&handle) {
        LAYOUTS.offer(handle.0, layout);
        return Ok(Arc::as_ptr(layout));
    }
    // SAFETY: the caller's promise.
    let compiled = unsafe {
        let compiled = compile::compile(handle, 0)?;
        forget_when_destroyed(handle)?;
        compiled
    };
    let mut derived = derived();
    let layout = derived.entry(handle).or_insert_with(|| Arc::new(compiled));
    LAYOUTS.offer(handle.0, layout);
    Ok(Arc::as_ptr(layout))
}

unsafe fn forget_when_destroyed(handle: Datatype) -> Result<(), DatatypeError> {
    unsafe extern "C" fn do_not_copy(
        _: Datatype,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the flag.
        unsafe { copied.write(0) };
        mpi::SUCCESS
    }

    extern "C" fn forget(handle: Datatype, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        LAYOUTS.remove(handle.0);
        derived().remove(&handle);
        mpi::SUCCESS
    }

    // Open MPI makes a type's attribute table under its own lock, so threads may race here. The type
    // then has two attributes, and is forgotten twice.
    let (calls, mut key) = (&library().calls, 0);
    // SAFETY: the caller vouches for the handle. The attribute keeps its key alive.
    unsafe {
        check((calls.type_create_keyval)(do_not_copy, forget, &mut key, std::ptr::null_mut()))?;
        let set = (calls.type_set_attr)(handle, key, std::ptr::null_mut());
        check((calls.type_free_keyval)(&mut key)).and(check(set))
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
