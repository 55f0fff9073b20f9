//! What the core asks of Open MPI.

use std::{ffi::c_int, sync::atomic::Ordering::Relaxed};

use rsrdma_abi::{Abi, Aint, Datatype, Group, Request, STANDARD};
use rsrdma_shim::{Face, ReleaseHook, process};

use crate::{library::OpenMpi, page_watch};

extern "C" fn progress_hook() -> c_int {
    process::progress().min(1 << 16) as c_int
}

impl Face for OpenMpi {
    fn progress(&self) {
        // SAFETY: it has no preconditions while MPI runs.
        unsafe { (self.internals.progress)() }
    }

    fn start_polling(&self) -> bool {
        self.watch_finalize();
        // SAFETY: the hook is never unloaded.
        unsafe { (self.internals.functions.progress_register)(progress_hook) == 0 }
    }

    fn stop_polling(&self) {
        // SAFETY: it only compares the pointer.
        unsafe { (self.internals.functions.progress_unregister)(progress_hook) };
    }

    fn polls_in_every_wait(&self) -> bool {
        true
    }

    fn watch_traffic(&self) {
        self.watch_collectives();
    }

    fn is_threaded(&self) -> bool {
        self.internals.uses_threads.load(Relaxed)
    }

    fn is_finalizing(&self) -> bool {
        match self.internals.sessions {
            Some(sessions) => sessions.load(Relaxed) == 0,
            None => self.has_finalized(),
        }
    }

    fn watch_pages(&self) -> bool {
        page_watch::start()
    }

    fn unwatch_pages(&self) {
        page_watch::stop();
    }

    fn add_release_hook(&self, hook: ReleaseHook) -> bool {
        OpenMpi::add_release_hook(self, hook)
    }

    fn remove_release_hook(&self, hook: ReleaseHook) {
        OpenMpi::remove_release_hook(self, hook);
    }

    fn translated_abi(&self) -> Option<&'static Abi> {
        self.is_behind_standard_abi.then_some(&STANDARD)
    }

    fn finished_request(&self) -> Option<Request> {
        Some(self.internals.finished_request)
    }

    unsafe fn retain_group(&self, group: Group) -> bool {
        // SAFETY: the caller's promise.
        unsafe { OpenMpi::retain_group(self, group) }
    }

    unsafe fn lend_contents(
        &self,
        derived: Datatype,
        ints: &mut [c_int],
        addresses: &mut [Aint],
        types: &mut [Datatype],
    ) -> Option<c_int> {
        // SAFETY: the caller's promise.
        Some(unsafe { self.type_arguments(derived, ints, addresses, types) })
    }
}
