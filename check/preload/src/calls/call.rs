//! One call of the program, on its way through the checker to the library.

use std::{ffi::c_int, ptr};

use rsrdma_abi::{Comm, Datatype, SUCCESS};

use crate::{
    context::Context,
    entry,
    mpi::{Function, MOST_ARGUMENTS, library, padded},
    next::Next,
    rank,
    thread::Thread,
};

pub struct Call {
    /// With `MPI_`, under whichever name it was called.
    pub name: &'static str,
    pub thread: &'static Thread,
    pub arguments: [usize; MOST_ARGUMENTS],
    pub len: usize,
    next: &'static Next,
}

impl Call {
    /// Has `handler` make a call of the program's. Those of MPI itself, of its tools and of the checker pass through.
    ///
    /// # Safety
    /// The arguments must be those of the function, and the handler one for that.
    pub unsafe fn dispatch(
        next: &'static Next,
        arguments: &[usize],
        handler: unsafe fn(&mut Self) -> c_int,
    ) -> c_int {
        let is_nested = Thread::current().is_some_and(|thread| !thread.runs_program());
        // SAFETY: the caller's promise.
        unsafe {
            if is_nested || !rank::is_active() && !next.name().contains("MPI_Init") {
                return Function::call(next, arguments);
            }
            entry::inside(|thread| {
                let (name, len) = (next.name().trim_start_matches('P'), arguments.len());
                Context::within(name, || {
                    handler(&mut Self { name, thread, arguments: padded(arguments), len, next })
                })
            })
        }
    }

    /// Calls the library.
    pub fn run(&self) -> c_int {
        // SAFETY: these are the program's arguments, or the handler's own places in their stead.
        unsafe { Function::call(self.next, &self.arguments) }
    }

    /// The same, and then `follow` unless it has failed.
    pub fn run_and(&mut self, follow: impl FnOnce(&Self)) -> c_int {
        let code = self.run();
        if code == SUCCESS {
            follow(self);
        }
        code
    }

    pub fn int(&self, index: usize) -> c_int {
        self.arguments[index] as c_int
    }

    /// A number that is wide in the large-count form.
    pub fn count(&self, index: usize) -> isize {
        if self.name.ends_with("_c") {
            self.arguments[index] as isize
        } else {
            self.int(index) as isize
        }
    }

    pub fn comm(&self, index: usize) -> Comm {
        Comm(library().abi.handle(self.arguments[index]))
    }

    pub fn datatype(&self, index: usize) -> Datatype {
        Datatype(library().abi.handle(self.arguments[index]))
    }

    pub fn pointer<T>(&self, index: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.arguments[index])
    }

    /// The handle that the call has put into a place.
    ///
    /// # Safety
    /// The argument must be such a place.
    pub unsafe fn handle_at(&self, index: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { library().abi.read_handle(self.pointer::<u8>(index), 0) }
    }
}

/// Defines functions, named without `MPI_`, by their handlers and their numbers of arguments.
macro_rules! exports {
    (@count 1 $($rest:tt)*) => { $crate::calls::exports!(@one (a) $($rest)*); };
    (@count 2 $($rest:tt)*) => { $crate::calls::exports!(@one (a b) $($rest)*); };
    (@count 3 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c) $($rest)*); };
    (@count 4 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d) $($rest)*); };
    (@count 5 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e) $($rest)*); };
    (@count 6 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f) $($rest)*); };
    (@count 7 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g) $($rest)*); };
    (@count 8 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g h) $($rest)*); };
    (@count 9 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g h i) $($rest)*); };
    (@count 10 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g h i j) $($rest)*); };
    (@count 11 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g h i j k) $($rest)*); };
    (@count 12 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g h i j k l) $($rest)*); };
    (@count 13 $($rest:tt)*) => { $crate::calls::exports!(@one (a b c d e f g h i j k l m) $($rest)*); };
    (@one ($($argument:ident)*) $prefix:literal $name:ident $handler:expr) => {
        const _: () = {
            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            #[allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]
            unsafe extern "C" fn export($($argument: usize),*) -> std::ffi::c_int {
                // SAFETY: the list pairs each function with its handler.
                unsafe { $crate::calls::Call::dispatch($crate::next::next!($prefix, stringify!($name)), &[$($argument),*], $handler) }
            }
        };
    };
    ($($handler:expr => $($count:tt: $($name:ident)*),*;)*) => { $($($(
        $crate::calls::exports!(@count $count "MPI_" $name $handler);
        $crate::calls::exports!(@count $count "PMPI_" $name $handler);
    )*)*)* };
}
pub(crate) use exports;
