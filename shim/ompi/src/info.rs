//! A window's info keys. Open MPI offers us each value, and reports back the one that we answer.

use std::{
    ffi::{CStr, CString, c_char},
    ptr,
};

use rsrdma_abi::{Info, SUCCESS, Win};
use rsrdma_shim::{fault::contain, lock, window::Flavor};

use crate::{
    abi,
    library::{Series, open_mpi},
    module::{Head, Module, slot},
    subscriptions::{self, Untouched},
};

/// Has Open MPI offer us the keys of this flavor of window, now and in each `MPI_Win_set_info`.
///
/// # Safety
/// `win` must be a window that is being made with `hints`, and have our head as its module.
pub unsafe fn subscribe(win: Win, hints: abi::Hints, flavor: Flavor) {
    // SAFETY: the caller's promise.
    unsafe {
        let keys = &(*slot(win).read()).keys;
        let defaults = (subscriptions::count_keys(win) == Some(0))
            .then(|| (flavor, lock(keys).info.offer("mpi_memory_alloc_kinds", "")));
        let empty = defaults.as_ref().and_then(|defaults| subscriptions::take_spare(win, defaults));
        if empty.is_none() {
            flavor.keys().for_each(|key| open_mpi().subscribe(win, hints, key, subscriber));
            if open_mpi().series == Series::V4_1 {
                correct(win);
            }
        }
        let untouched =
            |defaults| Untouched { defaults, keys: subscriptions::count_keys(win), empty };
        lock(keys).untouched = defaults.map(untouched);
    }
}

/// 4.1 reports the latest value that was set, whatever we answered. So we set the one in effect.
unsafe fn correct(win: Win) {
    let (calls, mut corrections) = (&open_mpi().calls, Info::UNSET);
    // SAFETY: `win` has our head as its module, and the new info object is freed again.
    unsafe {
        let overruled = std::mem::take(&mut lock(&(*slot(win).read()).keys).overruled);
        if !overruled.is_empty() && (calls.info_create)(&mut corrections) == SUCCESS {
            for (key, value) in overruled {
                (calls.info_set)(corrections, key.as_ptr(), value.as_ptr());
            }
            (calls.win_set_info)(win, corrections);
            (calls.info_free)(&mut corrections);
        }
    }
}

unsafe extern "C" fn subscriber(
    win: Win,
    key: *const c_char,
    text: *const c_char,
) -> *const c_char {
    // A subscription cannot be withdrawn, so it outlives the hand-over of a window to another component.
    // SAFETY: Open MPI passes a live window.
    let Some(head) = (unsafe { Head::of(win) }) else { return text };
    let answer = || {
        // SAFETY: Open MPI passes two strings.
        let (key, text) = unsafe { (CStr::from_ptr(key), CStr::from_ptr(text)) };
        let keys = &mut *lock(&head.keys);
        keys.untouched = None;
        keys.answer =
            CString::new(keys.info.offer(key.to_str().ok()?, text.to_string_lossy().trim())?)
                .ok()?;
        if !keys.info.is_fixed() && !text.is_empty() && text != keys.answer.as_c_str() {
            keys.overruled.push((key.into(), keys.answer.clone()));
        }
        if keys.info.is_fixed() && key.to_bytes().starts_with(b"accumulate_order") {
            // SAFETY: a window whose hints are fixed, and that is still ours, has its whole module.
            keys.info.update(unsafe { &(*slot(win).read().cast::<Module>()).window }).ok()?;
        }
        Some(keys.answer.as_ptr())
    };
    contain(|| Ok(answer())).ok().flatten().unwrap_or(ptr::null())
}
