//! Starting and ending MPI.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::{Mutex, MutexGuard},
};

use crate::{ErrorKind, Result, Threading, sys};

/// Proof that MPI is running. Dropping it finalises MPI, or aborts the job if the thread is panicking.
///
/// It dereferences to rsmpi's [`Universe`](mpi::environment::Universe).
pub struct Universe {
    inner: mpi::environment::Universe,
    /// `Sync` but not `Send`: MPI must be finalised by the thread that initialised it.
    _thread: PhantomData<MutexGuard<'static, ()>>,
}

/// Initialises MPI for one thread.
///
/// With the feature `engine`, this project's engine then serves every window, unless Open MPI's
/// `mpirun --mca osc` or `OMPI_MCA_osc` rules it out. [`mpi::initialize`] always gives the MPI library's own.
/// The rest of this crate works with either.
///
/// It sets environment variables only while the process has one thread. Open MPI's own `MPI_Init` takes no
/// such care, so call this before starting threads.
///
/// ```no_run
/// use rsrdma::mpi::traits::Communicator;
///
/// let mpi = rsrdma::initialize()?;
/// println!("{} ranks", mpi.world().size());
/// # Ok::<(), rsrdma::Error>(())
/// ```
pub fn initialize() -> Result<Universe> {
    initialize_with_threading(Threading::Single).map(|(universe, _)| universe)
}

/// Like [`initialize`], but asks for a thread level, and also returns the one that MPI gave.
///
/// ```no_run
/// use rsrdma::Threading;
///
/// let (mpi, level) = rsrdma::initialize_with_threading(Threading::Multiple)?;
/// assert_eq!(level, Threading::Multiple);
/// # Ok::<(), rsrdma::Error>(())
/// ```
pub fn initialize_with_threading(level: Threading) -> Result<(Universe, Threading)> {
    // Two threads must not both find MPI not yet initialised.
    static STARTING: Mutex<()> = Mutex::new(());
    let _starting = STARTING.lock();
    if mpi::is_initialized() {
        return Err(ErrorKind::AlreadyInitialized.into());
    }
    let initialize = || mpi::initialize_with_threading(level);
    #[cfg(feature = "engine")]
    let initialized = with_engine(initialize)?;
    #[cfg(not(feature = "engine"))]
    let initialized = initialize();
    let (inner, level) = initialized.ok_or(ErrorKind::AlreadyInitialized)?;
    Ok((Universe { inner, _thread: PhantomData }, level))
}

/// Calls `initialize` with the engine in place, unless the user has ruled it out or it does not know this MPI.
#[cfg(feature = "engine")]
fn with_engine<R>(initialize: impl FnOnce() -> R) -> Result<R> {
    use rsrdma_launch::{Route, component};

    let Ok(library) = rsrdma_abi::Library::find() else { return Ok(initialize()) };
    let selection = component::selection();
    if library.is_open_mpi() && selection.is_err() {
        return Ok(initialize());
    }
    let failure = |error: rsrdma_launch::Error| ErrorKind::Engine(error.to_string());
    let route = Route::of(&library);
    // For the component the environment is the better way, since only it can put ours before an installed one.
    let is_alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    let variables = match route {
        _ if !is_alone => Vec::new(),
        Route::Component => route.environment().map_err(failure)?,
        Route::Preload => Route::fabric_defaults(),
    };
    for (name, value) in variables {
        // SAFETY: there is no other thread.
        unsafe { std::env::set_var(name, value) };
    }
    // SAFETY: MPI is not yet initialised, and our caller holds the lock on starting it. Only Open MPI has a component.
    unsafe {
        match route {
            Route::Component if is_alone => Ok(initialize()),
            Route::Component => {
                let folder = component::folder().map_err(failure)?;
                sys::mca::with_components(&folder, &selection.map_err(failure)?, initialize)
            }
            Route::Preload => sys::preload::interpose().map(|()| initialize()),
        }
    }
}

impl Deref for Universe {
    type Target = mpi::environment::Universe;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl DerefMut for Universe {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}

impl Drop for Universe {
    fn drop(&mut self) {
        if std::thread::panicking() {
            sys::abort("panicked while MPI was running");
        }
    }
}
