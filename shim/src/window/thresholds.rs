//! The requests that complete when a notification counter has reached a value.

use std::{
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use osc_rdma::{Error, RequestId};
use rsrdma_abi::Request;

use super::state::Window;
use crate::{fault::Fault, mutex::lock, request};

struct Threshold {
    window: *const Window,
    index: usize,
    at_least: u64,
    request: RequestId,
}

// SAFETY: any thread that is in MPI may look at a window's counters.
unsafe impl Send for Threshold {}

static THRESHOLDS: Mutex<Vec<Threshold>> = Mutex::new(Vec::new());
static HAS_THRESHOLDS: AtomicBool = AtomicBool::new(false);

impl Window {
    /// Starts such a request.
    pub(crate) fn watch_counter(&self, index: usize, at_least: u64) -> Result<Request, Fault> {
        self.engine.counters().peek(index)?;
        // SAFETY: that is this window's handle.
        let (started, request) = unsafe { request::start(self.handle) }?;
        let mut waiting = lock(&THRESHOLDS);
        waiting.push(Threshold { window: self, index, at_least, request });
        HAS_THRESHOLDS.store(true, Relaxed);
        Ok(started)
    }
}

/// Completes the requests whose counters have got there, and counts them.
#[inline]
pub fn complete_thresholds() -> usize {
    let outcome = |&Threshold { window, index, at_least, .. }: &Threshold| {
        // SAFETY: a window takes its thresholds out of the list before it ends.
        let window = unsafe { &*window };
        let count = window.engine.counters().peek(index);
        count.map(|count| window.has_reached(index, count, at_least).then_some(())).transpose()
    };
    if HAS_THRESHOLDS.load(Relaxed) { complete_if(outcome) } else { 0 }
}

/// Fails the requests of a window that is ending.
pub(super) fn abandon_thresholds(window: &Window) {
    if HAS_THRESHOLDS.load(Relaxed) {
        complete_if(|threshold| {
            ptr::eq(threshold.window, window).then_some(Err(Error::WindowFreed))
        });
    }
}

#[inline(never)]
fn complete_if(outcome: impl Fn(&Threshold) -> Option<Result<(), Error>>) -> usize {
    let (mut over, mut waiting) = (Vec::new(), lock(&THRESHOLDS));
    waiting.retain(|threshold| {
        outcome(threshold).map(|outcome| over.push((threshold.request, outcome))).is_none()
    });
    HAS_THRESHOLDS.store(!waiting.is_empty(), Relaxed);
    drop(waiting);
    // SAFETY: each has left the list, and so is completed once.
    over.into_iter()
        .map(|(request, outcome)| unsafe { request::complete(request, outcome) })
        .count()
}
