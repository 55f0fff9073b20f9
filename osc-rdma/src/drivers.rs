//! The BTLs that a process could use.
//!
//! A driver is undecided until the ranks of some window have all opened one of its offers. From then on it
//! is chosen: the first worker has that BTL, and further workers open the same offer when they need it.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::{
    btl::{Btl, BtlError, Capabilities, Driver, Offers, Reach},
    error::{Error, Result},
    protocol::Dispatcher,
    worker::{interface::InterfaceId, pool::Assignment},
};

/// In order of preference.
pub(crate) struct Drivers(Box<[Candidate]>);

pub(crate) struct Candidate {
    pub(crate) name: &'static str,
    pub(crate) reach: Reach,
    driver: Mutex<Box<dyn Driver>>,
    choice: OnceLock<String>,
}

impl Drivers {
    pub(crate) fn new(drivers: Vec<Box<dyn Driver>>) -> Self {
        let candidate = |driver: Box<dyn Driver>| Candidate {
            name: driver.name(),
            reach: driver.reach(),
            driver: Mutex::new(driver),
            choice: OnceLock::new(),
        };
        Self(drivers.into_iter().map(candidate).collect())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Candidate> + Clone {
        self.0.iter()
    }
}

impl Candidate {
    fn driver(&self) -> MutexGuard<'_, Box<dyn Driver>> {
        self.driver.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The offer that has been chosen.
    pub(crate) fn choice(&self) -> Option<&str> {
        self.choice.get().map(String::as_str)
    }

    /// The ways in which it can be had: once one is chosen, only that one.
    pub(crate) fn offers(&self) -> Offers {
        match self.choice() {
            Some(choice) => Offers {
                usable: vec![choice.into()],
                refused: vec!["all others: one is in use".into()],
            },
            None => self.driver().offers(),
        }
    }

    /// Opens an offer on trial, unless one has been chosen.
    pub(crate) fn try_offer(&self, offer: &str) -> Result<Option<Box<dyn Btl>>, BtlError> {
        self.choice().is_none().then(|| self.driver().open(offer)).transpose()
    }

    /// Chooses the offer that `btl` was opened with, unless another thread's window has been quicker.
    pub(crate) fn choose(
        &self,
        first: &Assignment<Dispatcher>,
        offer: &str,
        btl: Box<dyn Btl>,
    ) -> Result<()> {
        let _driver = self.driver();
        if self.choice().is_none() {
            let Capabilities { max_message, rdma_threshold, .. } = btl.capabilities();
            tracing::info!(
                btl = self.name,
                choice = offer,
                max_message,
                rdma_threshold,
                "opened a transport"
            );
            first.add_interface(self.name, btl)?;
            self.choice.get_or_init(|| offer.into());
        }
        Ok(())
    }

    /// The worker's interface for the offer that the ranks have agreed on, which is opened if need be.
    pub(crate) fn interface(
        &self,
        worker: &Assignment<Dispatcher>,
        offer: &str,
    ) -> Result<InterfaceId> {
        let mut driver = self.driver();
        let error = |cause| Error::Transport { btl: self.name, cause };
        if let Some(other) = self.choice().filter(|&choice| choice != offer) {
            let cause = format!("{offer} was agreed, but another window has opened {other}");
            return Err(error(BtlError::Failed(cause)));
        }
        match worker.interface(self.name) {
            Some(interface) => Ok(interface),
            None => worker.add_interface(self.name, driver.open(offer).map_err(error)?),
        }
    }
}
