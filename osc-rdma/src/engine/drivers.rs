//! The BTLs that a process could use, each opened when a window first needs it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::Engine;
use crate::{
    btl::{BtlError, Driver, Offers, Reach},
    exchange::LaneId,
};

/// In order of preference.
pub(crate) struct Drivers(Box<[Candidate]>);

pub(crate) struct Candidate {
    pub(crate) name: &'static str,
    pub(crate) reach: Reach,
    driver: Mutex<Box<dyn Driver>>,
    /// Its lane and the offer that it was opened with.
    opened: OnceLock<(LaneId, String)>,
}

impl Drivers {
    pub(super) fn new(drivers: Vec<Box<dyn Driver>>) -> Self {
        let candidate = |driver: Box<dyn Driver>| Candidate {
            name: driver.name(),
            reach: driver.reach(),
            driver: Mutex::new(driver),
            opened: OnceLock::new(),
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

    /// The offer that it is open with.
    pub(crate) fn choice(&self) -> Option<&str> {
        self.opened.get().map(|(_, choice)| choice.as_str())
    }

    /// The ways in which it can be had: once it is open, only that one.
    pub(crate) fn offers(&self) -> Offers {
        match self.choice() {
            Some(choice) => Offers {
                usable: vec![choice.into()],
                refused: vec!["all others: one is in use".into()],
            },
            None => self.driver().offers(),
        }
    }

    pub(crate) fn open(&self, engine: &Arc<Engine>, choice: &str) -> Result<LaneId, BtlError> {
        let mut driver = self.driver();
        match self.opened.get() {
            Some((lane, open)) if open == choice => Ok(*lane),
            Some((_, open)) => Err(BtlError::Failed(format!(
                "{choice} was agreed, but another window has opened {open}"
            ))),
            None => {
                let btl = driver.open(choice)?;
                tracing::info!(btl = self.name, choice, capabilities = ?btl.capabilities(), "opened a transport");
                let lane = engine.add_lane(self.name, btl);
                Ok(self.opened.get_or_init(|| (lane, choice.into())).0)
            }
        }
    }
}
