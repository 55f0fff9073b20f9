//! Takes a thread in when it is first met, and lets it go when it ends.

use std::ffi::c_void;

use crate::{
    rank::{self, Key},
    thread::Thread,
    watch,
};

/// Gives the calling thread a record.
pub fn register(is_library: bool) -> &'static Thread {
    let thread = Thread::claim(is_library, watch::has_ended, forget);
    watch::adopt(thread);
    thread.leave();
    thread
}

/// [`Thread::inside`], for the calling thread.
pub fn inside<T>(body: impl FnOnce(&'static Thread) -> T) -> T {
    let thread = Thread::current().unwrap_or_else(|| register(false));
    thread.inside(|| body(thread))
}

unsafe extern "C" fn forget(record: *mut c_void) {
    // SAFETY: the key's values are leaked records, and asking for the thread has no preconditions.
    let (thread, id) = unsafe { (&*record.cast::<Thread>(), libc::pthread_self()) };
    thread.set_inside(true);
    if thread.slot().is_some() {
        rank::with(|rank| rank.end_thread(thread, Key::Exit(id as usize)));
    }
    watch::abandon(thread);
    thread.release();
}
