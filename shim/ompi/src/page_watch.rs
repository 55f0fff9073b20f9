//! Learns from Open MPI's memory hooks how the program is about to change its pages.
//!
//! Open MPI tells its hooks the addresses, but not the call. So we make the calls once ourselves, and note where
//! in Open MPI each comes from. That also shows whether another library has patched the C library since.

use std::{
    ffi::{c_int, c_void},
    iter,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use memmap2::MmapMut;
use rsrdma_shim::{
    lock,
    page_watch::{Change, is_watched},
};

use crate::library::open_mpi;

/// False if Open MPI has no hooks that work.
pub fn start() -> bool {
    if !open_mpi().add_release_hook(hook) {
        return false;
    }
    let sites = CallSites::find().map(|sites| CALL_SITES.get_or_init(|| sites));
    if sites.is_none() {
        stop();
    }
    sites.is_some()
}

pub fn stop() {
    open_mpi().remove_release_hook(hook);
}

/// Return addresses, the innermost first.
type Trace = [usize; 12];

/// Where Open MPI's replacements for two functions call the hooks.
struct CallSites {
    /// Their place in a [`Trace`].
    depth: usize,
    madvise: usize,
    mremap: usize,
}

static CALL_SITES: OnceLock<CallSites> = OnceLock::new();

/// The page of our own calls, for which the hook only leaves its trace. They are no thread-locals, since the
/// first use of one allocates, and the hook may run inside `malloc`.
static TRIAL_PAGE: AtomicUsize = AtomicUsize::new(NO_PAGE);
static TRIAL_TRACE: Mutex<Option<Trace>> = Mutex::new(None);
const NO_PAGE: usize = 1;

impl CallSites {
    fn find() -> Option<Self> {
        fn trace<T>(call: impl FnOnce() -> T) -> Option<Trace> {
            call();
            lock(&TRIAL_TRACE).take()
        }
        // The first use loads the unwinder, which a hook must not do.
        backtrace();
        let mut memory = MmapMut::map_anon(1).ok()?;
        let page = memory.as_mut_ptr().cast::<c_void>();
        TRIAL_PAGE.store(page.addr(), Relaxed);
        // SAFETY: the page is this function's, and keeps its place and size.
        let (madvise, again, mremap) = unsafe {
            (
                trace(|| libc::madvise(page, 1, libc::MADV_DONTNEED)),
                trace(|| libc::madvise(page, 1, libc::MADV_REMOVE)),
                trace(|| libc::mremap(page, 1, 1, 0)),
            )
        };
        TRIAL_PAGE.store(NO_PAGE, Relaxed);
        let (madvise, again, mremap) = (madvise?, again?, mremap?);
        let depth = iter::zip(madvise, mremap).position(|(one, other)| one != other)?;
        // Otherwise the first difference is in this function.
        let is_in_open_mpi = again[depth] == madvise[depth];
        is_in_open_mpi.then(|| Self { depth, madvise: madvise[depth], mremap: mremap[depth] })
    }

    fn change(&self, trace: &Trace) -> Change {
        match trace[self.depth] {
            site if site == self.madvise => Change::Drop,
            site if site == self.mremap => Change::Move,
            _ => Change::Replace,
        }
    }
}

/// Never inlined, so that it adds the same depth to every trace.
#[inline(never)]
fn backtrace() -> Trace {
    let mut trace = Trace::default();
    // SAFETY: it has room for that many addresses.
    unsafe { libc::backtrace(trace.as_mut_ptr().cast(), trace.len() as c_int) };
    trace
}

extern "C" fn hook(start: *const c_void, len: usize, _: *mut c_void, _: bool) {
    let is_trial = start.addr() == TRIAL_PAGE.load(Relaxed);
    if !is_trial && !is_watched(start, len) {
        return;
    }
    let trace = backtrace();
    if is_trial {
        *lock(&TRIAL_TRACE) = Some(trace);
    } else if let Some(sites) = CALL_SITES.get() {
        // SAFETY: the hook was called from there.
        unsafe { sites.change(&trace).prepare(start, len) };
    }
}
