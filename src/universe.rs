//! Starting and ending MPI.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::MutexGuard,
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
/// Under Open MPI, with the feature `engine`, this project's engine then serves every window. For the
/// MPI library's own, call [`mpi::initialize`] instead: the rest of this crate works with either.
///
/// Like Open MPI's own `MPI_Init`, this sets environment variables: call it before starting threads.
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
    if mpi::is_initialized() {
        return Err(ErrorKind::AlreadyInitialized.into());
    }
    #[cfg(feature = "engine")]
    select_engine()?;
    let (inner, level) =
        mpi::initialize_with_threading(level).ok_or(ErrorKind::AlreadyInitialized)?;
    Ok((Universe { inner, _thread: PhantomData }, level))
}

#[cfg(feature = "engine")]
fn select_engine() -> Result<()> {
    if !mpi::environment::library_version().is_ok_and(|name| name.starts_with("Open MPI")) {
        return Ok(());
    }
    let settings =
        crate::component::environment().map_err(|error| ErrorKind::Engine(error.to_string()))?;
    for (name, value) in settings {
        // SAFETY: std locks out its own readers. A thread that reads the environment from C would race
        // just as much with the `MPI_Init` that follows, in which Open MPI calls `setenv` itself.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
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
