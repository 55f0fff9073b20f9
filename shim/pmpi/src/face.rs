//! Finds the library at the first call, and is what the core asks of it.

use std::{
    env,
    ffi::{c_char, c_int, c_void},
    ptr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rsrdma_abi::{
    Aint, Comm, Info, Library, Request, SUCCESS, Status, Unsupported, Win, functions,
    launcher::MCA_PREFIX,
};
use rsrdma_shim::{
    Face, lock, log,
    parameters::{Setting, configure},
};

use crate::{imports, pages, progress_hook, windows};

functions! {
    /// The calls that only this face makes. Their arrays, statuses and flags are the program's own.
    Calls {
        win_allocate = PMPI_Win_allocate(Aint, c_int, Info, Comm, *mut *mut u8, *mut Win);
        win_free = PMPI_Win_free(*mut Win);
        ibarrier = PMPI_Ibarrier(Comm, *mut Request);
        iprobe = PMPI_Iprobe(c_int, c_int, Comm, *mut c_int, *mut Status);
        test = PMPI_Test(*mut Request, *mut c_int, *mut Status);
        test_all = PMPI_Testall(c_int, *mut Request, *mut c_int, *mut Status);
        test_any = PMPI_Testany(c_int, *mut Request, *mut c_int, *mut c_int, *mut Status);
        test_some = PMPI_Testsome(c_int, *mut Request, *mut c_int, *mut c_int, *mut Status);
    }
}

pub struct Preloaded {
    pub library: Library,
    pub calls: Calls,
    pub has_had_session: AtomicBool,
    pub has_ended: AtomicBool,
    /// A generalized request that stays pending. Testing it is the one portable way to have MPI make progress.
    pending: Mutex<Option<Request>>,
}

static PRELOADED: OnceLock<Preloaded> = OnceLock::new();

/// Whether the engine runs, and so the program's waits have to poll it.
pub static IS_POLLING: AtomicBool = AtomicBool::new(false);

fn load() -> Result<&'static Preloaded, Unsupported> {
    static LOADING: Mutex<()> = Mutex::new(());
    static LOADED: OnceLock<&Preloaded> = OnceLock::new();
    if let Some(loaded) = LOADED.get() {
        return Ok(loaded);
    }
    let _alone = lock(&LOADING);
    let library = Library::find()?;
    let calls = Calls::resolve(library.symbols)?;
    Ok(LOADED.get_or_init(|| {
        let (has_had_session, has_ended, pending) = Default::default();
        let this = PRELOADED.get_or_init(|| Preloaded {
            library,
            calls,
            has_had_session,
            has_ended,
            pending,
        });
        windows::HANDLE_MASK.store(this.library.abi.handle_mask, Relaxed);
        rsrdma_shim::install::<windows::Plain>(&this.library, this);
        configure(|parameter| {
            let text =
                env::var_os(format!("{MCA_PREFIX}{}", parameter.name))?.to_string_lossy().into();
            Some(Setting { name: format!("osc_rsrdma_{}", parameter.name), text })
        });
        imports::hide_what_is_missing(&this.library);
        this
    }))
}

/// The face. A program whose MPI it cannot serve ends here, and does not run on without rsrdma.
pub fn preloaded() -> &'static Preloaded {
    load().unwrap_or_else(|why| {
        log::say(why);
        std::process::exit(1)
    })
}

/// For `rsrdma info`.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_survey() -> *const c_char {
    rsrdma_shim::survey(|| load().map(drop).map_err(|why| why.to_string()))
}

impl Preloaded {
    /// `MPI_STATUS_IGNORE`.
    pub fn no_status(&self) -> *mut Status {
        ptr::without_provenance_mut(self.library.abi.status_ignore)
    }

    fn start_pending(&self) -> Option<Request> {
        unsafe extern "C" fn query(_: *mut c_void, status: *mut Status) -> c_int {
            // SAFETY: MPI passes a place for the status.
            unsafe { rsrdma_shim::library().abi.write_empty_status(status, SUCCESS) };
            SUCCESS
        }
        extern "C" fn free(_: *mut c_void) -> c_int {
            SUCCESS
        }
        extern "C" fn cancel(_: *mut c_void, _: c_int) -> c_int {
            SUCCESS
        }
        let (start, mut request) = (self.library.calls.grequest_start, Request::UNSET);
        // SAFETY: the callbacks take no state.
        (unsafe { start(query, free, cancel, ptr::null_mut(), &mut request) } == SUCCESS)
            .then_some(request)
    }

    /// Gives back what we hold of MPI's, before that ends.
    pub fn release(&self) {
        progress_hook::stop();
        if let Some(mut request) = lock(&self.pending).take() {
            // SAFETY: the request is ours, and testing it once it is complete frees it.
            unsafe {
                (self.library.calls.grequest_complete)(request);
                (self.calls.test)(&mut request, &mut 0, self.no_status());
            }
        }
    }
}

impl Face for Preloaded {
    fn progress(&self) {
        // Otherwise another thread is doing the same.
        if let Ok(mut pending) = self.pending.try_lock() {
            *pending = pending.or_else(|| self.start_pending());
            // SAFETY: the request is ours.
            pending
                .as_mut()
                .map(|request| unsafe { (self.calls.test)(request, &mut 0, self.no_status()) });
        }
    }

    fn start_polling(&self) -> bool {
        IS_POLLING.store(true, Relaxed);
        true
    }

    fn stop_polling(&self) {
        IS_POLLING.store(false, Relaxed);
    }

    fn polls_in_every_wait(&self) -> bool {
        false
    }

    fn is_threaded(&self) -> bool {
        let mut level = 0;
        // Each session has a level of its own, and no call tells which session a communicator is from.
        // SAFETY: without a session, a window needs the world.
        self.has_had_session.load(Relaxed)
            || unsafe {
                (self.library.calls.query_thread)(&mut level);
                level == self.library.abi.constants.thread_multiple
            }
    }

    fn is_finalizing(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    fn watch_pages(&self) -> bool {
        pages::start()
    }
}
