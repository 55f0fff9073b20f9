//! What the core asks of the library that it runs in, beyond MPI's own calls.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use rsrdma_abi::{Abi, Aint, Constants, Datatype, Group, Library, Request};

/// Is called before a range of pages goes away, on the thread that frees it, maybe inside `free`.
/// The last two arguments mean nothing.
pub type ReleaseHook = extern "C" fn(*const c_void, usize, *mut c_void, bool);

/// The way in which the program's calls reach the core. What has a default is only a shortcut or an extra.
pub trait Face: Sync {
    /// Moves the library's own traffic on. It may call [`progress`](crate::process::progress).
    fn progress(&self);

    /// Sees to it that the library's waits call [`progress`](crate::process::progress). False if that fails.
    fn start_polling(&self) -> bool;

    /// Undoes [`start_polling`](Self::start_polling).
    fn stop_polling(&self);

    /// Whether all waits do. Otherwise the progress thread is needed to serve peers.
    fn polls_in_every_wait(&self) -> bool;

    /// Sees to it that the next message or collective calls [`before_traffic`](crate::process::before_traffic).
    /// It must make no MPI call.
    fn watch_traffic(&self) {}

    /// Whether several threads may be in MPI at once.
    fn is_threaded(&self) -> bool;

    /// Whether the library is taking itself apart, and so allows no more calls.
    fn is_finalizing(&self) -> bool;

    /// Sees to it that the program's changes to its pages are [prepared](crate::page_watch::Change::prepare).
    /// False if that cannot be done.
    fn watch_pages(&self) -> bool;

    /// Undoes a successful [`watch_pages`](Self::watch_pages).
    fn unwatch_pages(&self) {}

    /// Has `hook` told of all memory that goes away, even inside the C library. False if that cannot be done.
    fn add_release_hook(&self, _hook: ReleaseHook) -> bool {
        false
    }

    /// Undoes a successful [`add_release_hook`](Self::add_release_hook).
    fn remove_release_hook(&self, _hook: ReleaseHook) {}

    /// The ABI of the program, if the library translates its calls from that before they get here.
    fn translated_abi(&self) -> Option<&'static Abi> {
        None
    }

    /// A request that is always complete.
    fn finished_request(&self) -> Option<Request> {
        None
    }

    /// Keeps a group, and so its handle, from being reused until `MPI_Group_free`. False if it cannot.
    ///
    /// # Safety
    /// It must be a group that is not predefined.
    unsafe fn retain_group(&self, _group: Group) -> bool {
        false
    }

    /// As `MPI_Type_get_contents`, but it lends the member types, where that call would copy each.
    ///
    /// # Safety
    /// It must be a derived datatype, and the library one without large counts.
    unsafe fn lend_contents(
        &self,
        _derived: Datatype,
        _ints: &mut [c_int],
        _addresses: &mut [Aint],
        _types: &mut [Datatype],
    ) -> Option<c_int> {
        None
    }
}

struct Installed {
    library: &'static Library,
    face: &'static dyn Face,
    /// A copy of the library's, which saves two loads.
    constants: Constants,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

pub(crate) fn set(library: &'static Library, face: &'static dyn Face) {
    INSTALLED.get_or_init(|| Installed { library, face, constants: library.abi.constants });
}

#[inline]
fn installed() -> &'static Installed {
    INSTALLED.get().expect("a face installs itself before it makes any other call")
}

/// The MPI library of this process.
#[inline]
pub fn library() -> &'static Library {
    installed().library
}

#[inline]
pub(crate) fn face() -> &'static dyn Face {
    installed().face
}

#[inline]
pub(crate) fn constants() -> &'static Constants {
    &installed().constants
}

/// The ABI that the program calls the functions of `rsrdma.h` with.
pub(crate) fn program_abi() -> &'static Abi {
    face().translated_abi().unwrap_or(library().abi)
}
