//! Vector clocks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A moment in the life of one actor: a thread, an OpenMP section or an exposure epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// Its place in a [`Clock`].
    pub actor: u32,
    /// It starts at 1.
    pub tick: u64,
}

impl Stamp {
    /// The end of an operation that was never completed.
    pub const NEVER: Self = Self { actor: 0, tick: u64::MAX };
}

/// For each actor, the last tick that is known. Zeros at the end may be left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock(pub Vec<u64>);

impl Clock {
    /// Whether that moment is known to be past.
    pub fn knows(&self, stamp: Stamp) -> bool {
        self.0.get(stamp.actor as usize).is_some_and(|&tick| tick >= stamp.tick)
    }

    /// Learns of one moment.
    pub fn learn(&mut self, stamp: Stamp) {
        let index = stamp.actor as usize;
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = self.0[index].max(stamp.tick);
    }

    /// Forgets all of one actor's moments.
    pub fn forget(&mut self, actor: u32) {
        self.0.iter_mut().skip(actor as usize).take(1).for_each(|tick| *tick = 0);
    }

    /// Learns all that `other` knows.
    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }
}

/// An actor's clock. Its own tick is kept apart, so that its accesses can share the rest.
#[derive(Clone, Debug)]
pub struct Time {
    /// What it knows of the others.
    pub known: Arc<Clock>,
    /// Where it is itself.
    pub own: Stamp,
}

impl Time {
    /// Whether that moment is known to be past.
    pub fn knows(&self, stamp: Stamp) -> bool {
        match stamp.actor == self.own.actor {
            true => self.own.tick >= stamp.tick,
            false => self.known.knows(stamp),
        }
    }

    /// Whether it knows all that `clock` does.
    pub fn knows_all(&self, clock: &Clock) -> bool {
        (0..).zip(&clock.0).all(|(actor, &tick)| tick == 0 || self.knows(Stamp { actor, tick }))
    }

    /// All of it as one clock.
    pub fn clock(&self) -> Clock {
        let mut clock = Clock::clone(&self.known);
        clock.learn(self.own);
        clock
    }
}
