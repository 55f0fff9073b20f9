//! The transport before it is open.

use std::path::PathBuf;

use nix::sys::signal::{SigSet, SigmaskHow};
use osc_rdma::btl::{Btl, BtlError, Driver, Offers, Reach};

use crate::{Config, fabric, select, transport::Transport};

/// What libfabric has to offer to this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Survey {
    /// The file that was loaded.
    pub library: PathBuf,
    /// Its interface version, such as `1.17`.
    pub version: String,
    /// The providers that would do, and why the others would not.
    pub offers: Offers,
}

/// Loads libfabric and lists its providers.
pub fn survey(config: &Config) -> Result<Survey, BtlError> {
    with_signals_blocked(|| {
        let library = fabric::library(config.library_directory.as_deref())?;
        let offers = select::offers(library, config);
        Ok(Survey { library: library.path.clone(), version: library.version.to_string(), offers })
    })
}

/// Threads that a provider starts inherit the mask, and so take none of the application's signals.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = work();
    _ = before.and_then(|mask| mask.thread_set_mask());
    result
}

/// Opens the libfabric transport.
#[derive(Debug)]
pub struct OfiDriver {
    config: Config,
}

impl OfiDriver {
    /// Keeps the settings. Nothing is loaded until the engine asks for offers.
    pub fn new(config: Config) -> Self {
        Self { config }
    }
}

impl Driver for OfiDriver {
    fn name(&self) -> &'static str {
        "ofi"
    }

    fn reach(&self) -> Reach {
        Reach::Anywhere
    }

    fn offers(&mut self) -> Offers {
        survey(&self.config).map_or_else(
            |error| Offers { usable: Vec::new(), refused: vec![error.to_string()] },
            |survey| survey.offers,
        )
    }

    fn open(&mut self, choice: &str) -> Result<Box<dyn Btl>, BtlError> {
        let transport = with_signals_blocked(|| {
            let library = fabric::library(self.config.library_directory.as_deref())?;
            Transport::open(select::plan(library, &self.config, choice).map_err(BtlError::Failed)?)
        });
        match transport {
            Ok(transport) => Ok(Box::new(transport)),
            Err(why) => {
                Err(BtlError::Failed(format!("cannot open libfabric's provider {choice}: {why}")))
            }
        }
    }
}
