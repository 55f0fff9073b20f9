//! The transport before it is open.

use std::path::PathBuf;

use osc_rdma::btl::{Btl, BtlError, Driver, Offers, Reach};

use crate::{Config, fabric, select, transport::Transport, with_asynchronous_signals_blocked};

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
    with_asynchronous_signals_blocked(|| {
        let library = fabric::library(config.library_directory.as_deref())?;
        let offers = select::offers(library, config);
        Ok(Survey { library: library.path.clone(), version: library.version.to_string(), offers })
    })
}

/// Opens the libfabric transport, any number of times. Each has its own domains and endpoints.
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
        let transport = with_asynchronous_signals_blocked(|| {
            let library = fabric::library(self.config.library_directory.as_deref())?;
            let open = |hmem| {
                let plan = select::plan(library, &self.config, choice, hmem);
                Transport::open(plan.map_err(BtlError::Unsupported)?)
            };
            match select::wants_hmem(&self.config, choice) {
                Ok(()) => {
                    open(Ok(())).or_else(|why| open(Err(BtlError::Unregistered(why.to_string()))))
                }
                why_not => open(why_not),
            }
        })?;
        Ok(Box::new(transport))
    }
}

/// Opens a provider on each of its interfaces in turn, if it would be given device memory there.
pub fn open_each_interface(
    config: &Config,
    provider: &str,
    mut each: impl FnMut(&str, Result<Box<dyn Btl>, BtlError>),
) -> Result<(), BtlError> {
    let library = fabric::library(config.library_directory.as_deref())?;
    for name in with_asynchronous_signals_blocked(|| select::interfaces(library, config, provider))
    {
        let mut driver = OfiDriver::new(Config { interface: Some(name.clone()), ..config.clone() });
        each(&name, select::wants_hmem(config, provider).and_then(|()| driver.open(provider)));
    }
    Ok(())
}
