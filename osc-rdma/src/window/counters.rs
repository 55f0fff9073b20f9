//! The counters of notified access: how many each rank has, and reading this rank's own.

use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::active::Active;
use crate::{
    control::{Control, DEFAULT_COUNTERS, MAX_COUNTERS},
    error::{Awaited, Error, Result},
};

/// How many counters the ranks have that were asked by message. `None` while all have the default.
pub(super) type KnownNumbers = Mutex<Option<FxHashMap<usize, usize>>>;

/// The notification counters of a window.
pub struct Counters<'a> {
    pub(super) active: Active<'a>,
    pub(super) control: Control,
    pub(super) known: &'a KnownNumbers,
}

impl Counters<'_> {
    /// Gives this rank `number` counters, and zeroes them. It is collective, outside access epochs.
    pub fn set_number(&self, number: usize) -> Result<()> {
        if number > MAX_COUNTERS {
            return Err(Error::TooManyCounters { number });
        }
        self.active.epochs.check_no_access("Win_set_num_notify")?;
        self.active.barrier(0)?;
        self.control.signals().renew_notifications(number);
        *self.known.lock().unwrap_or_else(PoisonError::into_inner) = Some(FxHashMap::default());
        self.active.barrier(0)
    }

    /// How many counters a rank has. After `set_number`, a rank that is not mapped is asked once.
    #[inline]
    pub fn number(&self, rank: usize) -> Result<usize> {
        match self.active.origin.peer(rank)?.control {
            Some(control) => Ok(control.signals().counters_in_use()),
            None => self.number_elsewhere(rank),
        }
    }

    fn number_elsewhere(&self, rank: usize) -> Result<usize> {
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let found = known().as_ref().map_or(Some(DEFAULT_COUNTERS), |all| all.get(&rank).copied());
        if let Some(number) = found {
            return Ok(number);
        }
        let number = self.active.origin.ask_for_counters(rank)?.min(MAX_COUNTERS);
        known().get_or_insert_default().insert(rank, number);
        Ok(number)
    }

    /// Fails unless `rank` has a counter of this index.
    #[inline]
    pub(super) fn check(&self, rank: usize, index: usize) -> Result<u8> {
        below(index, self.number(rank)?)
    }

    #[inline]
    fn own(&self, index: usize) -> Result<u8> {
        below(index, self.control.signals().counters_in_use())
    }

    /// How many notifications one of this rank's counters has had. Their data is visible to loads.
    #[inline]
    pub fn peek(&self, index: usize) -> Result<u64> {
        Ok(self.control.signals().notifications(self.own(index)?))
    }

    /// Takes in notifications that have come.
    #[inline]
    pub fn poll(&self) -> Result<()> {
        self.active.origin.poll_signals()
    }

    /// As [`peek`](Self::peek), for a program that may be polling.
    pub fn read(&self, index: usize) -> Result<u64> {
        self.poll()?;
        self.active.origin.count_polling_call();
        self.peek(index)
    }

    /// Sets a counter, and returns the value that it had, in one step.
    pub fn replace(&self, index: usize, value: u64) -> Result<u64> {
        let counter = self.own(index)?;
        self.poll()?;
        Ok(self.control.signals().replace_notifications(counter, value))
    }

    /// Waits until a counter's value `is_enough`.
    pub fn wait(&self, index: usize, mut is_enough: impl FnMut(u64) -> bool) -> Result<()> {
        let (counter, signals) = (self.own(index)?, self.control.signals());
        let what = Awaited::Notification { counter: index };
        self.active.origin.spin_until(what, || is_enough(signals.notifications(counter)))
    }
}

#[inline]
fn below(counter: usize, number: usize) -> Result<u8> {
    if counter < number { Ok(counter as u8) } else { Err(Error::NoSuchCounter { counter, number }) }
}
