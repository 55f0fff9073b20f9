//! Tells host memory from the GPU's, at no cost to a process that does not use CUDA.
//!
//! A process may start CUDA at any time, and the driver's own look-up takes several times as long as a
//! mapped put. So the engine is told what is certain to be the host's, for as long as that holds:
//!
//! | The process | What is the host's | Until |
//! |---|---|---|
//! | Has not loaded the driver | All memory | it loads another library |
//! | Has the driver, as MPI or libfabric may cause, but no context | What has been looked up | that is unmapped |
//! | Has a context, or cannot learn what is unmapped | Nothing: each buffer is looked up | |

#![forbid(unsafe_code)]

use std::{
    ffi::OsStr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use osc_rdma::memory::KnownHost;

use crate::{
    driver::{DeviceMemory, Driver, Result},
    options::Process,
    sync::lock,
};

pub(crate) struct Lookup {
    process: &'static dyn Process,
    pub(crate) driver: OnceLock<Arc<Driver>>,
    pub(crate) known_host: Arc<KnownHost>,
    /// Whether it is in the last state, which it never leaves.
    asks_always: AtomicBool,
    /// Held while `known_host` is added to.
    is_learning: Mutex<()>,
}

impl Lookup {
    pub(crate) fn new(process: &'static dyn Process) -> Self {
        let (driver, known_host, asks_always, is_learning) = Default::default();
        Self { process, driver, known_host, asks_always, is_learning }
    }

    pub(crate) fn load_driver(&self, path: &OsStr) -> Result<&Arc<Driver>> {
        match self.driver.get() {
            Some(driver) => Ok(driver),
            None => Driver::load(path).map(|driver| self.driver.get_or_init(|| driver.into())),
        }
    }

    /// The driver, if anything in the process has loaded it.
    pub(crate) fn find_driver(&self) -> Option<&Arc<Driver>> {
        self.driver.get().or_else(|| {
            let loaded = self.load_driver(&self.process.find_driver()?);
            loaded.inspect_err(|cause| tracing::warn!("{cause}")).ok()
        })
    }

    /// `None` for the host's memory.
    #[inline]
    pub(crate) fn look_up(&self, address: *const u8) -> Option<DeviceMemory> {
        match self.driver.get() {
            Some(driver) if self.asks_always.load(Acquire) => driver.look_up(address),
            _ => self.learn(address),
        }
    }

    #[cold]
    fn learn(&self, address: *const u8) -> Option<DeviceMemory> {
        let alone = lock(&self.is_learning);
        // The watch comes before the search, so that no library slips between them.
        let next_load = self.driver.get().is_none().then(|| self.process.watch_loads()).flatten();
        let Some(driver) = self.find_driver() else {
            next_load.inspect(|word| self.known_host.cover_all_while_zero(word));
            return None;
        };
        let memory = driver.look_up(address);
        let is_dormant =
            memory.is_none() && !self.asks_always.load(Acquire) && driver.device_in_use().is_none();
        if is_dormant && self.process.watch_unmaps() {
            self.known_host.add(address);
        } else {
            drop(alone);
            self.ask_always();
        }
        memory
    }

    /// The engine has to see every operation before any of them may involve the GPU.
    pub(crate) fn ask_always(&self) {
        let _alone = lock(&self.is_learning);
        self.known_host.clear();
        self.asks_always.store(true, Release);
    }
}
