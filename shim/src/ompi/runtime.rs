//! Open MPI's progress engine, its thread level, and how far it is from starting and ending.

use std::{ffi::c_int, sync::atomic::Ordering::Relaxed};

use super::Library;

/// Called by `opal_progress`. It returns how many events it handled.
pub type ProgressHook = extern "C" fn() -> c_int;

impl Library {
    /// Lets all of Open MPI make progress, which includes our own hook.
    #[inline]
    pub fn progress(&self) {
        // SAFETY: it has no preconditions while MPI runs.
        unsafe { (self.internals.progress)() }
    }

    /// Makes every wait in Open MPI call `hook`. False if that fails.
    pub fn add_progress_hook(&self, hook: ProgressHook) -> bool {
        // SAFETY: the hook is never unloaded.
        unsafe { (self.internals.functions.progress_register)(hook) == 0 }
    }

    /// Undoes [`add_progress_hook`](Self::add_progress_hook).
    pub fn remove_progress_hook(&self, hook: ProgressHook) {
        // SAFETY: it only compares the pointer.
        unsafe { (self.internals.functions.progress_unregister)(hook) };
    }

    /// Whether `MPI_Init_thread` or a session asked for several threads.
    pub fn uses_threads(&self) -> bool {
        self.internals.uses_threads.load(Relaxed)
    }

    /// Whether Open MPI is taking itself apart, and so allows no more MPI calls.
    pub fn is_finalizing(&self) -> bool {
        // `MPI_Finalized` knows nothing of sessions.
        match self.internals.sessions {
            Some(sessions) => sessions.load(Relaxed) == 0,
            None => self.has_finalized(),
        }
    }

    /// A program that uses only MPI's sessions has no `MPI_COMM_WORLD`.
    pub fn has_world(&self) -> bool {
        let mut initialized = 0;
        // SAFETY: it may be called at any time.
        unsafe { (self.calls.initialized)(&mut initialized) };
        initialized != 0 && !self.has_finalized()
    }

    fn has_finalized(&self) -> bool {
        let mut finalized = 0;
        // SAFETY: it may be called at any time.
        unsafe { (self.calls.finalized)(&mut finalized) };
        finalized != 0
    }
}
