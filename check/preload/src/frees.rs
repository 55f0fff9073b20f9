//! Stands before `free` and `realloc`, to find memory that goes while MPI still uses it.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{next::next, rank, sites, thread::Thread};

static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// The program has a window, or memory from MPI.
pub fn start_watching() {
    IS_WATCHING.store(true, Relaxed);
}

/// The length of a block that may be freed by this function. Otherwise it reports why not.
pub fn allows(call: &'static str, start: usize, is_by_mpi: bool) -> Option<usize> {
    // SAFETY: the block is not MPI's, so the program claims that it is `malloc`'s.
    let usable_len =
        || unsafe { libc::malloc_usable_size(ptr::with_exposed_provenance_mut(start)) };
    let checked =
        rank::with(|rank| rank.fault_of_free(start, is_by_mpi, usable_len)).unwrap_or(Ok(0));
    let report = |&(cause, window): &(&str, _)| {
        let site = sites::of_call(call).site;
        rank::with(|rank| rank.misuse_of_free(cause, site, window));
    };
    checked.inspect_err(report).ok()
}

fn checked_thread(block: *mut c_void) -> Option<&'static Thread> {
    (IS_WATCHING.load(Relaxed) && !block.is_null() && rank::is_active()).then(Thread::of_program)?
}

/// Memory that must not be freed stays, so that the program can run on.
#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    // Looking the next `free` up may itself free the text of an earlier error, which then leaks.
    static IS_LOOKING: AtomicBool = AtomicBool::new(false);
    let next = next!("free");
    if !next.is_found() && IS_LOOKING.swap(true, Relaxed) {
        return;
    }
    let due = checked_thread(block).map_or(Some(block.expose_provenance()), |thread| {
        thread.inside(|| {
            let start = block.expose_provenance();
            let len = allows("free", start, false)?;
            rank::with(|rank| rank.quarantine(start..start + len)).unwrap_or(Some(start))
        })
    });
    // SAFETY: the program has given that block up, now or earlier.
    due.inspect(|&start| unsafe { next.get::<unsafe extern "C" fn(usize)>()(start) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, len: usize) -> *mut c_void {
    checked_thread(block)
        .map(|thread| thread.inside(|| allows("realloc", block.expose_provenance(), false)));
    // SAFETY: the program's promise.
    unsafe {
        next!("realloc").get::<unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void>()(
            block, len,
        )
    }
}
