//! The layouts of derived types that are used again and again.
//!
//! An attribute on a type tells us when it is destroyed, before its address can name another type. The
//! attributes share one key, since Open MPI slows down with the number of keys. That key is freed at
//! once, because from 5.0 on one that is still held keeps `MPI_Finalize` from finishing. Open MPI goes on
//! accepting it for as long as an attribute has it.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use osc_rdma::layout::Layout;
use rustc_hash::FxHashMap;

use super::{DatatypeError, LAYOUTS, check, handle_cache};
use crate::{
    ompi::{
        library,
        mpi::{self, Datatype},
    },
    process::lock,
};

/// The work after which a handle is remembered, counted in arguments of constructors.
const WORTHWHILE: usize = 250;

#[derive(Default)]
struct Remembered {
    layouts: FxHashMap<Datatype, Arc<Layout>>,
    /// The key of their attributes, unless there are none.
    key: c_int,
}

/// Open MPI drops its own lock before it calls `forget`, so this one may be held while an attribute is set.
fn remembered() -> MutexGuard<'static, Remembered> {
    static REMEMBERED: LazyLock<Mutex<Remembered>> = LazyLock::new(Mutex::default);
    lock(&REMEMBERED)
}

/// Counts one compilation of a type with so many arguments, and says whether it is time to remember it.
/// Handles share counts, which at worst has one remembered early.
pub(super) fn is_worthwhile(handle: Datatype, arguments: usize) -> bool {
    static WORK: [AtomicU8; handle_cache::HOMES] = [const { AtomicU8::new(0) }; _];
    let work = &WORK[handle_cache::home(handle.0)];
    let total = usize::from(work.load(Relaxed)) + arguments.max(1);
    work.store(if total < WORTHWHILE { total as u8 } else { 0 }, Relaxed);
    total >= WORTHWHILE
}

/// # Safety
/// Here and in [`insert`], `handle` must be a datatype that is not freed during `'a`.
pub(super) unsafe fn find<'a>(handle: Datatype) -> Option<&'a Layout> {
    let remembered = remembered();
    let layout = remembered.layouts.get(&handle)?;
    LAYOUTS.offer(handle.0, layout);
    // SAFETY: it is dropped only with its type.
    Some(unsafe { &*Arc::as_ptr(layout) })
}

pub(super) unsafe fn insert<'a>(
    handle: Datatype,
    layout: Layout,
) -> Result<&'a Layout, DatatypeError> {
    let mut remembered = remembered();
    // Another thread may have been quicker.
    if !remembered.layouts.contains_key(&handle) {
        // SAFETY: the caller vouches for the handle. A remembered type's attribute keeps the key alive,
        // since its `forget` cannot return before we unlock.
        unsafe {
            if remembered.layouts.is_empty() {
                remembered.key = watch_with_new_key(handle)?;
            } else {
                check((library().calls.type_set_attr)(handle, remembered.key, ptr::null_mut()))?;
            }
        }
    }
    let layout = remembered.layouts.entry(handle).or_insert_with(|| Arc::new(layout));
    LAYOUTS.offer(handle.0, layout);
    // SAFETY: as in `find`.
    Ok(unsafe { &*Arc::as_ptr(layout) })
}

/// Forgets every type, since their key ends with this instance of MPI. No other thread may be in MPI.
pub fn forget_all() {
    remembered().layouts.drain().for_each(|(handle, _)| LAYOUTS.remove(handle.0));
}

unsafe fn watch_with_new_key(handle: Datatype) -> Result<c_int, DatatypeError> {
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
        remembered().layouts.remove(&handle);
        mpi::SUCCESS
    }

    let (calls, mut key) = (&library().calls, 0);
    // SAFETY: the caller vouches for the handle.
    unsafe {
        check((calls.type_create_keyval)(do_not_copy, forget, &mut key, ptr::null_mut()))?;
        let set = (calls.type_set_attr)(handle, key, ptr::null_mut());
        check((calls.type_free_keyval)(&mut { key })).and(check(set)).map(|()| key)
    }
}

#[cfg(test)]
pub(super) fn count() -> usize {
    remembered().layouts.len()
}
