//! What a face tells the core of the process: that MPI starts, waits, sends or ends.

use std::sync::{
    LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use osc_rdma::Engine;
use rsrdma_abi::Library;

pub use crate::engine::statistics;
use crate::{
    Binding, alloc_mem, engine, extension,
    face::{self, Face},
    fault::{Fault, contain},
    heaps, log, page_watch,
    parameters::settings,
    profile, request, window,
};

static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// Names the library and the face, before any other call. The functions of `rsrdma.h` find windows by `B`.
pub fn install<B: Binding>(library: &'static Library, face: &'static dyn Face) {
    face::set(library, face);
    extension::find_windows_by(B::find_window);
}

/// MPI is starting, with rsrdma in it.
pub fn start(serves_alloc_mem: bool) {
    // This cannot be found out once the application has used up its descriptors.
    LazyLock::force(&engine::HOST);
    profile::start();
    alloc_mem::set_serving(serves_alloc_mem && settings().shareable_alloc);
    IS_STARTED.store(true, Relaxed);
}

/// Whether MPI is between [`start`] and [`finish`].
pub fn is_started() -> bool {
    IS_STARTED.load(Relaxed)
}

/// MPI has ended, or allows no more calls. No other thread may be in it.
pub fn finish() -> Result<(), Fault> {
    IS_STARTED.store(false, Relaxed);
    alloc_mem::set_serving(false);
    contain(|| {
        if settings().warn_unused && log::is_first_rank() && !window::has_made_any() {
            log::say(
                "this rank made no window, so rsrdma did nothing for it; some programs use one-sided calls only when told to",
            );
        }
        engine::stop();
        profile::finish();
        heaps::trim();
        page_watch::stop();
        Ok(())
    })
}

/// Serves peers and completes requests, from within an MPI call. Returns the number of events.
#[inline]
pub fn progress() -> usize {
    // SAFETY: this is within an MPI call.
    let Some(engine) = (unsafe { engine::running() }) else { return 0 };
    let events = contain(|| {
        Ok(engine.progress() + request::complete_finished(engine) + window::complete_thresholds())
    });
    events.unwrap_or(0)
}

/// Precedes each message and collective of the program, by which another rank could learn of its operations.
#[inline]
pub fn before_traffic() {
    #[cold]
    #[inline(never)]
    fn complete(engine: &Engine) {
        _ = contain(|| {
            engine.complete_unflushed();
            Ok(())
        });
    }
    // SAFETY: this is within an MPI call.
    if let Some(engine) = unsafe { engine::running() }
        && engine.may_have_unflushed()
    {
        complete(engine);
    }
}
