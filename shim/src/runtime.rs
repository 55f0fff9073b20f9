//! The library and the process, as the engine sees them.

use std::{cell::Cell, io, thread::JoinHandle};

use osc_rdma::Runtime;
use rsrdma_abi::Win;

use crate::{
    face::{face, library},
    log, progress_thread, window,
};

thread_local! {
    static IS_OUTSIDE_MPI: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread that may wait in the engine, but must not enter MPI, whatever the thread level.
pub fn spawn_outside_mpi(work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    progress_thread::spawn(Box::new(|| {
        IS_OUTSIDE_MPI.set(true);
        work();
    }))
}

/// Whether this is such a thread.
pub fn is_outside_mpi() -> bool {
    IS_OUTSIDE_MPI.get()
}

/// The name from `MPI_Win_set_name`, or an empty one.
///
/// # Safety
/// `win` must be a window, or unset.
pub unsafe fn name_of(win: Win) -> String {
    let (mut name, mut len) = ([0_u8; 256], 0);
    if win != Win::UNSET && !face().is_finalizing() {
        // SAFETY: the caller's promise, and no ABI has longer names.
        unsafe { (library().calls.win_get_name)(win, name.as_mut_ptr().cast(), &mut len) };
    }
    String::from_utf8_lossy(&name[..len as usize]).into_owned()
}

pub struct Mpi;

impl Runtime for Mpi {
    fn progress(&self) {
        if !IS_OUTSIDE_MPI.get() {
            face().progress();
        }
    }

    fn watch_traffic(&self) {
        face().watch_traffic();
    }

    fn is_threaded(&self) -> bool {
        face().is_threaded()
    }

    fn spawn_progress_thread(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
        progress_thread::spawn(work)
    }

    fn describe_call(&self, label: usize) -> Option<String> {
        if IS_OUTSIDE_MPI.get() {
            return None;
        }
        let call = rsrdma_source::find_exported_caller(|name| {
            let name = name.trim_start_matches('P');
            name.starts_with("MPI_").then(|| name.to_owned())
        });
        // SAFETY: the label is the window that this thread waits in.
        let place = unsafe { window::describe_call_on(Win(label)) };
        Some(format!("{} {place}", call.as_deref().unwrap_or("a call")))
    }

    fn describe_caller(&self) -> String {
        window::describe_caller()
    }

    fn warn(&self, message: &str) {
        log::say(message);
    }
}
