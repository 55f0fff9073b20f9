//! What the user may choose, and what this crate needs of its process.

use std::{ffi::OsString, io, sync::atomic::AtomicUsize, thread::JoinHandle, time::Duration};

/// What this crate needs of the process that it is a guest in.
pub trait Process: Sync {
    /// The path of the driver, if that has been loaded since the last call.
    fn find_driver(&self) -> Option<OsString>;

    /// A word that is zero until another library is loaded.
    fn watch_loads(&self) -> Option<&'static AtomicUsize>;

    /// Has all memory that is unmapped from now on taken out of [`Device::known_host`]. False if it cannot.
    fn watch_unmaps(&self) -> bool;

    /// Starts a thread in which the engine drives no other library.
    fn spawn(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

    /// Tells the user.
    fn warn(&self, message: &str);
}

/// What the user may choose, and the process.
#[derive(Clone, Copy)]
pub struct Options {
    /// Whether other processes can map this one's memory.
    pub shares_memory: bool,
    /// Whether the driver copies to and from the host, until kernels or streams start operations. That needs
    /// no turn on a shared GPU.
    pub uses_copy_engines: bool,
    /// How long operations may wait for the GPU before the user is told.
    pub stall_after: Duration,
    #[allow(missing_docs)]
    pub process: &'static dyn Process,
}
