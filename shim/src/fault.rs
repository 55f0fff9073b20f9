//! Failures on their way out to C: each becomes an MPI error class, and no panic gets past.

use std::{
    any::Any,
    ffi::c_int,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use osc_rdma::ErrorClass;

use crate::{
    log,
    ompi::{
        library,
        mpi::{self, Errhandler, Win},
    },
};

/// Why a call failed. It is one pointer, so that a call that succeeds pays nothing for it.
#[derive(Debug)]
pub struct Fault(Box<(c_int, String)>);

impl Fault {
    #[cold]
    #[inline(never)]
    pub fn new(class: c_int, cause: impl fmt::Display) -> Self {
        Self(Box::new((class, cause.to_string())))
    }

    #[cold]
    #[inline(never)]
    pub fn from_panic(_payload: Box<dyn Any + Send>) -> Self {
        Self::new(mpi::ERR_INTERN, "rsrdma has a bug, and panicked")
    }

    pub fn class(&self) -> c_int {
        self.0.0
    }

    /// Gives the class that `call` returns. Open MPI will name only that, so a fatal cause is printed.
    ///
    /// # Safety
    /// `win` must be a window.
    #[cold]
    #[inline(never)]
    pub unsafe fn raise(self, call: &str, win: Win) -> c_int {
        // SAFETY: the caller's promise.
        self.announce(call, unsafe { errors_are_fatal(library().calls.win_get_errhandler, win) })
    }

    /// As [`raise`](Self::raise), for a caller that knows what the error will do.
    pub fn announce(self, call: &str, is_fatal: bool) -> c_int {
        if is_fatal {
            log::say(format_args!("{call}: {self}"));
        } else {
            tracing::info!("{call}: {self}");
        }
        self.class()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.1.fmt(f)
    }
}

impl From<osc_rdma::Error> for Fault {
    #[cold]
    #[inline(never)]
    fn from(error: osc_rdma::Error) -> Self {
        let class = match error.class() {
            ErrorClass::Arg => mpi::ERR_ARG,
            ErrorClass::Count => mpi::ERR_COUNT,
            ErrorClass::Disp => mpi::ERR_DISP,
            ErrorClass::NoMem => mpi::ERR_NO_MEM,
            ErrorClass::Op => mpi::ERR_OP,
            ErrorClass::Rank => mpi::ERR_RANK,
            ErrorClass::RmaAttach => mpi::ERR_RMA_ATTACH,
            ErrorClass::RmaFlavor => mpi::ERR_RMA_FLAVOR,
            ErrorClass::RmaRange => mpi::ERR_RMA_RANGE,
            ErrorClass::RmaShared => mpi::ERR_RMA_SHARED,
            ErrorClass::RmaSync => mpi::ERR_RMA_SYNC,
            ErrorClass::Type => mpi::ERR_TYPE,
            ErrorClass::Win => mpi::ERR_WIN,
            ErrorClass::Other => mpi::ERR_OTHER,
        };
        Self::new(class, error)
    }
}

/// Turns the code that `call` returned into a result.
pub fn check(call: &str, code: c_int) -> Result<(), Fault> {
    match code {
        mpi::SUCCESS => Ok(()),
        _ => Err(Fault::new(code, format_args!("{call} failed with error code {code}"))),
    }
}

/// Runs the body of a function that C calls. A panic has printed its own message by the time it gets here.
#[inline(always)]
pub fn contain<T>(body: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Fault::from_panic(panic)))
}

/// Whether an error on `object` ends the job.
///
/// # Safety
/// `get_handler` must be MPI's call for this kind of object.
pub unsafe fn errors_are_fatal<T>(
    get_handler: unsafe extern "C" fn(T, *mut Errhandler) -> c_int,
    object: T,
) -> bool {
    let library = library();
    let mut handler = Errhandler::UNSET;
    // SAFETY: the caller's promise.
    if library.is_finalizing() || unsafe { get_handler(object, &mut handler) } != mpi::SUCCESS {
        return true;
    }
    let is_fatal = handler == library.handles.errors_are_fatal
        || Some(handler) == library.handles.errors_abort;
    // SAFETY: getting the handler gave us a reference to it.
    unsafe { (library.calls.errhandler_free)(&mut handler) };
    is_fatal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(contain::<()>(|| panic!("on purpose")).unwrap_err().class(), mpi::ERR_INTERN);
    }
}
