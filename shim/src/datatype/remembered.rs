//! The layouts of derived types that are used again and again.
//!
//! An attribute on a type tells us when it is destroyed, before its handle can name another type. The
//! attributes share one key, since a library may slow down with the number of keys.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use osc_rdma::layout::Layout;
use rsrdma_abi::{Datatype, SUCCESS, do_not_copy};
use rustc_hash::FxHashMap;

use super::{
    error::{DatatypeError, check},
    predefined::LAYOUTS,
};
use crate::{face::library, handle_cache, mutex::lock};

/// The work after which a handle is remembered, counted in arguments of constructors.
const WORTHWHILE: usize = 250;

#[derive(Default)]
struct Remembered {
    layouts: FxHashMap<Datatype, Arc<Layout>>,
    /// The key of their attributes. Where keys delay the end of MPI it is freed at once, and lasts as long as they do.
    key: Option<c_int>,
}

/// The library drops its own lock before it calls `forget`, so this one may be held while an attribute is set.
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
            let has_lapsed = remembered.layouts.is_empty() && library().abi.keys_delay_finalize;
            match remembered.key.filter(|_| !has_lapsed) {
                Some(key) => check(set_attribute(handle, key))?,
                None => remembered.key = Some(watch_with_new_key(handle)?),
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
    let Remembered { layouts, .. } = std::mem::take(&mut *remembered());
    layouts.keys().for_each(|handle| LAYOUTS.remove(handle.0));
}

/// The attribute's value is the handle, which `forget` may be given in another form.
unsafe fn set_attribute(handle: Datatype, key: c_int) -> c_int {
    // SAFETY: the caller vouches for the handle and the key.
    unsafe { (library().calls.type_set_attr)(handle, key, ptr::without_provenance_mut(handle.0)) }
}

unsafe fn watch_with_new_key(handle: Datatype) -> Result<c_int, DatatypeError> {
    extern "C" fn forget(_: usize, _: c_int, value: *mut c_void, _: *mut c_void) -> c_int {
        let handle = Datatype(value.addr());
        LAYOUTS.remove(handle.0);
        remembered().layouts.remove(&handle);
        SUCCESS
    }

    let (calls, mut key) = (&library().calls, 0);
    // SAFETY: the caller vouches for the handle.
    unsafe {
        check((calls.type_create_keyval)(do_not_copy, forget, &mut key, ptr::null_mut()))?;
        let set = set_attribute(handle, key);
        if library().abi.keys_delay_finalize {
            check((calls.type_free_keyval)(&mut { key }))?;
        }
        check(set).map(|()| key)
    }
}

#[cfg(test)]
pub(super) fn count() -> usize {
    remembered().layouts.len()
}
