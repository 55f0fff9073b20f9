//! The calls of `include/rsrdma.h` on a rank's own notification counters.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use gpu_cuda::proxy::{Proxy, Threshold as StreamThreshold};
use osc_rdma::{Error, RequestId};
use rsrdma_profile::record::Outcome;

use super::{
    Module,
    extension::{extend_as, place},
    module, peer,
};
use crate::{
    fault::Fault,
    ompi::mpi::{self, Request, Win},
    process::lock,
    request,
};

/// A request that completes when a counter has reached a value.
struct Threshold {
    win: Win,
    index: usize,
    at_least: u64,
    request: RequestId,
}

static THRESHOLDS: Mutex<Vec<Threshold>> = Mutex::new(Vec::new());
static HAS_THRESHOLDS: AtomicBool = AtomicBool::new(false);

#[inline]
pub(super) fn index(counter: c_int) -> Result<usize, Fault> {
    let negative = |_| Fault::new(mpi::ERR_ARG, format_args!("there is no counter {counter}"));
    counter.try_into().map_err(negative)
}

impl Module {
    fn read_counter(&self, index: usize) -> Result<u64, Error> {
        let by_hosts = self.window.counters().read(index)?;
        let by_kernels = self.proxy.get().map_or(Ok(0), |proxy| proxy.count(index))?;
        Ok(by_hosts.wrapping_add(by_kernels))
    }

    #[inline]
    fn has_reached(&self, index: usize, by_hosts: u64, at_least: u64) -> bool {
        let proxy = self.proxy.get();
        proxy.map_or(by_hosts >= at_least, |proxy| proxy.has_reached(index, by_hosts, at_least))
    }
}

/// Completes the requests whose counters have got there, and counts them.
#[inline]
pub fn complete_thresholds() -> usize {
    let outcome = |&Threshold { win, index, at_least, .. }: &Threshold| {
        // SAFETY: a window takes its thresholds out of the list before it ends.
        let module = unsafe { module(win) };
        let count = module.window.counters().peek(index);
        count.map(|count| module.has_reached(index, count, at_least).then_some(())).transpose()
    };
    if HAS_THRESHOLDS.load(Relaxed) { complete_if(outcome) } else { 0 }
}

/// Fails the requests of a window that is ending.
pub(super) fn abandon_thresholds(win: Win) {
    if HAS_THRESHOLDS.load(Relaxed) {
        complete_if(|threshold| (threshold.win == win).then_some(Err(Error::WindowFreed)));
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

/// Defines functions of the header, with their outcomes for the profile. Each body has its window's module, and may use `?`.
macro_rules! extensions {
    ($($outcome:ident $header_name:literal $name:ident($win:ident $(, $argument:ident: $type:ty)*) |$module:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($win: Win $(, $argument: $type)*) -> c_int {
            // SAFETY: the application passes a window, and any stream is its own.
            unsafe {
                extend_as($win, $header_name, Outcome::$outcome, |$module| {
                    $body;
                    Ok(())
                })
            }
        }
    )*};
}

extensions! {
    Other "RSRDMA_Notify_read" rsrdma_notify_read(win, counter: c_int, value: Option<&mut u64>) |module|
        *place(value)? = module.read_counter(index(counter)?)?;

    Synchronised "RSRDMA_Notify_wait" rsrdma_notify_wait(win, counter: c_int, at_least: u64, value: Option<&mut u64>) |module| {
        let (index, counters) = (index(counter)?, module.window.counters());
        counters.wait(index, |count| module.has_reached(index, count, at_least))?;
        if let Some(value) = value {
            *value = if module.proxy.get().is_some() { module.read_counter(index)? } else { counters.peek(index)? };
        }
    };

    Other "RSRDMA_Win_reset_notify_value" rsrdma_notify_reset(win, counter: c_int, value: Option<&mut u64>) |module| {
        let (index, value) = (index(counter)?, place(value)?);
        *value = match module.proxy.get() {
            Some(proxy) => proxy.reset(index)?,
            None => module.window.counters().replace(index, 0)?,
        };
    };

    Other "RSRDMA_Win_notify_threshold" rsrdma_notify_threshold(win, counter: c_int, at_least: u64, request: Option<&mut Request>) |module| {
        let (index, request) = (index(counter)?, place(request)?);
        module.window.counters().peek(index)?;
        let (started, id) = request::start(win)?;
        *request = started;
        let mut waiting = lock(&THRESHOLDS);
        waiting.push(Threshold { win, index, at_least, request: id });
        HAS_THRESHOLDS.store(true, Relaxed);
    };

    Other "RSRDMA_Notify_wait_on_stream" rsrdma_notify_wait_on_stream(win, counter: c_int, at_least: u64, stream: *mut c_void) |module| {
        module.window.check_passive("RSRDMA_Notify_wait_on_stream")?;
        module.proxy()?.enqueue_wait(stream, index(counter)?, StreamThreshold::AtLeast(at_least))?;
    };

    Other "RSRDMA_Notify_wait_next_on_stream" rsrdma_notify_wait_next_on_stream(win, counter: c_int, count: u64, stream: *mut c_void) |module| {
        module.window.check_passive("RSRDMA_Notify_wait_next_on_stream")?;
        module.proxy()?.enqueue_wait(stream, index(counter)?, StreamThreshold::Further(count))?;
    };

    Other "RSRDMA_Win_set_num_notify" rsrdma_set_counters(win, number: c_int) |module| {
        let negative = |_| Fault::new(mpi::ERR_ARG, format_args!("a rank cannot have {number} counters"));
        Proxy::set_counters(module.proxy.get().as_deref(), &module.window, number.try_into().map_err(negative)?)?;
    };

    Other "RSRDMA_Win_get_num_notify" rsrdma_get_counters(win, rank: c_int, number: Option<&mut c_int>) |module|
        *place(number)? = module.window.counters().number(peer(rank))? as c_int;
}
