//! Learns, through the process's memory hooks, when the program drops, moves or replaces pages of shareable
//! memory that stands in for `malloc`'s. The hooks are Open MPI's, or else UCX's.
//!
//! Open MPI tells its hooks the addresses, but not the call. So we make the calls once ourselves, and note where
//! in Open MPI each comes from. That also shows whether another library has patched the C library since.

use std::{
    ffi::{c_int, c_void},
    iter,
    ops::Range,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use memmap2::MmapMut;

use crate::{exposed, ompi::library, process::lock, ucx};

enum State {
    Stopped,
    Unavailable,
    OpenMpi,
    Ucx { _handler: ucx::Handler },
}

static STATE: Mutex<State> = Mutex::new(State::Stopped);

/// Saves taking that lock for each allocation.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// Starts watching if need be. False if the process has no hooks that work.
///
/// It is put off until there is something to watch, by when Open MPI's components have set up their hooks.
pub fn start() -> bool {
    IS_WATCHING.load(Relaxed) || {
        let mut state = lock(&STATE);
        if matches!(*state, State::Stopped) {
            *state = install();
        }
        let is_watching = !matches!(*state, State::Unavailable);
        IS_WATCHING.store(is_watching, Relaxed);
        is_watching
    }
}

pub fn stop() {
    IS_WATCHING.store(false, Relaxed);
    if let State::OpenMpi = std::mem::replace(&mut *lock(&STATE), State::Stopped) {
        library().remove_release_hook(open_mpi_hook);
    }
}

fn install() -> State {
    if library().add_release_hook(open_mpi_hook) {
        if let Some(sites) = CallSites::find() {
            CALL_SITES.get_or_init(|| sites);
            return State::OpenMpi;
        }
        library().remove_release_hook(open_mpi_hook);
    }
    let events = ucx::MADVISE | ucx::MMAP | ucx::MUNMAP | ucx::MREMAP;
    match ucx::Handler::set(events, ucx::BEFORE_THE_CALL, ucx_handler) {
        Some(_handler) => State::Ucx { _handler },
        None => {
            tracing::info!("MPI_Alloc_mem gets private memory: the process has no memory hooks");
            State::Unavailable
        }
    }
}

/// What is about to happen to some pages.
#[derive(Clone, Copy)]
enum Change {
    /// `madvise`, with an advice that gives up their contents.
    Drop,
    /// `mremap`.
    Move,
    /// `munmap`, or `mmap` with `MAP_FIXED`.
    Replace,
}

impl Change {
    /// # Safety
    /// The program must be making this change.
    unsafe fn prepare(self, addresses: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Drop => btl_sm::zero_dropped_pages(addresses),
                Self::Replace => exposed::note_remap(&addresses),
                Self::Move => {
                    exposed::note_remap(&addresses);
                    btl_sm::unshare_pages(addresses);
                }
            }
        }
    }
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

extern "C" fn open_mpi_hook(start: *const c_void, len: usize, _: *mut c_void, _: bool) {
    let (addresses, is_trial) = (addresses(start, len), start.addr() == TRIAL_PAGE.load(Relaxed));
    if !is_trial && !btl_sm::stands_in_for_malloc(addresses.clone()) {
        return;
    }
    let trace = backtrace();
    if is_trial {
        *lock(&TRIAL_TRACE) = Some(trace);
    } else if let Some(sites) = CALL_SITES.get() {
        // SAFETY: the hook was called from there.
        unsafe { sites.change(&trace).prepare(addresses) };
    }
}

extern "C" fn ucx_handler(kind: c_int, event: *const c_void, _: *mut c_void) {
    // SAFETY: UCX passes the event of that kind, before the call.
    unsafe {
        let call = event.cast::<ucx::Call>();
        let change = match kind {
            ucx::MADVISE if (*call).ints[0] == libc::MADV_DONTNEED => Change::Drop,
            ucx::MREMAP => Change::Move,
            ucx::MMAP if (*call).ints[1] & libc::MAP_FIXED != 0 => Change::Replace,
            ucx::MUNMAP => Change::Replace,
            _ => return,
        };
        let addresses = addresses((*call).start, (*call).len);
        if btl_sm::stands_in_for_malloc(addresses.clone()) {
            change.prepare(addresses);
        }
    }
}

fn addresses(start: *const c_void, len: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(len)
}
