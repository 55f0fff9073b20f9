//! The transport before it is open.

use std::path::PathBuf;

use osc_rdma::btl::{Btl, BtlError, Driver, Offers, Reach};

use crate::Config;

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
pub fn survey(_config: &Config) -> Result<Survey, BtlError> {
    Err(BtlError("the libfabric transport is not built yet".into()))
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
            |error| Offers { usable: Vec::new(), refused: vec![error.0] },
            |survey| survey.offers,
        )
    }

    fn open(&mut self, choice: &str) -> Result<Box<dyn Btl>, BtlError> {
        Err(BtlError(format!("cannot open {choice}: the libfabric transport is not built yet")))
    }
}
