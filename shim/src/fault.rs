//! Failures on their way out to C: each becomes an MPI error class, and no panic gets past.

use std::{
    any::Any,
    ffi::c_int,
    fmt,
    mem::{Discriminant, discriminant},
    panic::{AssertUnwindSafe, Location, catch_unwind},
    sync::Mutex,
};

use osc_rdma::ErrorClass;
use rsrdma_abi::{Constants, Errhandler, SUCCESS, Win};
use rsrdma_check_layer::checker;

use crate::{
    face::{constants, face, library},
    log,
    mutex::lock,
    window,
};

/// An error class, as the way to pick it from an ABI's constants: `|mpi| mpi.err_arg`.
pub type Class = fn(&Constants) -> c_int;

/// Why a call failed. It is one pointer, so that a call that succeeds pays nothing for it.
#[derive(Debug)]
pub struct Fault(Box<Details>);

#[derive(Debug)]
struct Details {
    class: Class,
    cause: String,
    kind: Kind,
}

/// What the faults have in common that differ only in their numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Engine(Discriminant<osc_rdma::Error>),
    FoundAt(&'static Location<'static>),
}

impl Fault {
    /// One that the shim itself has found.
    #[cold]
    #[inline(never)]
    #[track_caller]
    pub fn new(class: Class, cause: impl fmt::Display) -> Self {
        let kind = Kind::FoundAt(Location::caller());
        Self(Box::new(Details { class, cause: cause.to_string(), kind }))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn from_panic(_payload: Box<dyn Any + Send>) -> Self {
        Self::new(|mpi| mpi.err_intern, "rsrdma has a bug, and panicked")
    }

    /// Its error class.
    pub fn class(&self) -> Class {
        self.0.class
    }

    /// The library's code for that.
    pub fn code(&self) -> c_int {
        self.class()(constants())
    }

    /// Gives the code that `call` returns. The library and the program will name only that, so the cause is
    /// printed: always if it is fatal, and else once for each kind.
    ///
    /// # Safety
    /// `win` must be a window.
    #[cold]
    #[inline(never)]
    pub unsafe fn raise(self, call: &str, win: Win) -> c_int {
        checker().inspect(|checker| checker.note_error(Some(call), Some(self.code()), &self));
        // SAFETY: the caller's promise.
        let (is_fatal, place) = unsafe {
            let is_fatal = errors_are_fatal(library().calls.win_get_errhandler, win);
            (is_fatal, || format!(" {}", window::describe_call_on(win)))
        };
        self.print(call, is_fatal, || match place() {
            // A stall has said it already.
            place if self.0.cause.ends_with(&place) => String::new(),
            place => format!(",{place}"),
        })
    }

    /// As [`raise`](Self::raise), for a caller that knows what the error will do, but not its window.
    pub fn announce(self, call: &str, is_fatal: bool) -> c_int {
        self.print(call, is_fatal, window::describe_caller)
    }

    /// The `place` is slow to find, and a program may fail on purpose in a loop.
    fn print(&self, call: &str, is_fatal: bool, place: impl Fn() -> String) -> c_int {
        if is_fatal {
            log::say(format_args!("{call}: {self}{}", place()));
        } else if self.is_first_of_its_kind(call) {
            log::say(format_args!(
                "{call}: {self}{} (returned to the program; any more like it get no line)",
                place()
            ));
        } else {
            tracing::info!("{call}: {self}{}", place());
        }
        self.code()
    }

    fn is_first_of_its_kind(&self, call: &str) -> bool {
        static SEEN: Mutex<Vec<(String, c_int, Kind)>> = Mutex::new(Vec::new());
        let mut seen = lock(&SEEN);
        let this = (call.to_owned(), self.code(), self.0.kind);
        let is_first = !seen.contains(&this);
        seen.extend(is_first.then_some(this));
        is_first
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.cause.fmt(f)
    }
}

impl From<osc_rdma::Error> for Fault {
    #[cold]
    #[inline(never)]
    fn from(error: osc_rdma::Error) -> Self {
        let class: Class = match error.class() {
            ErrorClass::Arg => |mpi| mpi.err_arg,
            ErrorClass::Count => |mpi| mpi.err_count,
            ErrorClass::Disp => |mpi| mpi.err_disp,
            ErrorClass::NoMem => |mpi| mpi.err_no_mem,
            ErrorClass::Op => |mpi| mpi.err_op,
            ErrorClass::Rank => |mpi| mpi.err_rank,
            ErrorClass::RmaAttach => |mpi| mpi.err_rma_attach,
            ErrorClass::RmaFlavor => |mpi| mpi.err_rma_flavor,
            ErrorClass::RmaRange => |mpi| mpi.err_rma_range,
            ErrorClass::RmaShared => |mpi| mpi.err_rma_shared,
            ErrorClass::RmaSync => |mpi| mpi.err_rma_sync,
            ErrorClass::Type => |mpi| mpi.err_type,
            ErrorClass::Win => |mpi| mpi.err_win,
            ErrorClass::Other => |mpi| mpi.err_other,
        };
        let kind = Kind::Engine(discriminant(&error));
        Self(Box::new(Details { class, cause: error.to_string(), kind }))
    }
}

/// Turns the code that `call` returned into a result.
#[track_caller]
pub fn check(call: &str, code: c_int) -> Result<(), Fault> {
    match code {
        SUCCESS => Ok(()),
        _ => Err(Fault::new(
            |mpi| mpi.err_other,
            format_args!("{call} failed with error code {code}"),
        )),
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
pub(crate) unsafe fn errors_are_fatal<T>(
    get_handler: unsafe extern "C" fn(T, *mut Errhandler) -> c_int,
    object: T,
) -> bool {
    let library = library();
    let mut handler = Errhandler::UNSET;
    // SAFETY: the caller's promise.
    if face().is_finalizing() || unsafe { get_handler(object, &mut handler) } != SUCCESS {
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
    use rsrdma_abi::STANDARD;

    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        let (fault, mpi) =
            (contain::<()>(|| panic!("on purpose")).unwrap_err(), &STANDARD.constants);
        assert_eq!(fault.class()(mpi), mpi.err_intern);
    }
}
