//! A lock that is reached by messages: the holder's side, and the owner's.
//!
//! Messages between two ranks arrive in the order in which they were sent.

use super::{Clock, Lock, LockMode, Ticket};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LockMessage {
    /// To the owner.
    Request(LockMode),
    Release,
    /// To the owner, from a waiter that has mapped the lock: it has to recall what it has lent.
    Wanted,
    /// From the owner.
    Grant,
    Recall,
}

/// What a rank has of another's lock, or has asked for. Its calls share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Hold {
    mode: Option<LockMode>,
    is_granted: bool,
    /// Whether it goes back as soon as it has no user.
    is_due: bool,
    is_recalled: bool,
    /// The calls that wait for it, and the epochs that have it.
    users: u32,
}

impl Hold {
    /// Adds a user, and returns what to send. Any other user must have the same mode.
    pub(crate) fn join(&mut self, mode: LockMode) -> impl Iterator<Item = LockMessage> + use<> {
        let mut messages = [None; 2];
        if self.mode != Some(mode) {
            messages = [self.mode.map(|_| LockMessage::Release), Some(LockMessage::Request(mode))];
            *self = Self { mode: Some(mode), ..Self::default() };
        }
        self.users += 1;
        messages.into_iter().flatten()
    }

    /// Takes a user away, even one that still waits, and returns what to send.
    pub(crate) fn leave(&mut self, may_keep: bool) -> Option<LockMessage> {
        self.users -= 1;
        self.is_due |= !may_keep;
        self.give_back_if_due()
    }

    pub(crate) fn handle_grant(&mut self) -> Option<LockMessage> {
        self.is_granted = self.mode.is_some();
        self.give_back_if_due()
    }

    /// A recall that comes before the grant was for an earlier hold.
    pub(crate) fn handle_recall(&mut self) -> Option<LockMessage> {
        self.is_recalled = self.is_granted;
        self.is_due |= self.is_granted;
        self.give_back_if_due()
    }

    fn give_back_if_due(&mut self) -> Option<LockMessage> {
        (self.is_granted && self.is_due && self.users == 0).then(|| {
            *self = Self::default();
            LockMessage::Release
        })
    }

    pub(crate) fn is_granted(&self) -> bool {
        self.is_granted
    }

    pub(crate) fn awaits_grant(&self) -> bool {
        self.mode.is_some() && !self.is_granted
    }

    pub(crate) fn is_recalled(&self) -> bool {
        self.is_recalled
    }
}

/// What another rank has of this rank's lock, or waits for.
#[derive(Clone, Debug, Default)]
pub(crate) enum Claim {
    #[default]
    None,
    Waits(LockMode, Box<Ticket>),
    Holds(LockMode),
}

impl Claim {
    /// Takes in a request, and returns whether it is granted at once.
    pub(crate) fn request(&mut self, lock: &Lock, mode: LockMode, rank: usize) -> bool {
        let is_granted = lock.try_acquire(mode, rank);
        *self = if is_granted { Self::Holds(mode) } else { Self::Waits(mode, lock.join().into()) };
        is_granted
    }

    /// Returns whether a request that had to wait is granted now.
    pub(crate) fn retry(&mut self, lock: &Lock, rank: usize, clock: Clock) -> bool {
        let Self::Waits(mode, ticket) = self else { return false };
        let is_granted = lock.retry(ticket, *mode, rank, clock);
        if is_granted {
            *self = Self::Holds(*mode);
        }
        is_granted
    }

    /// As [`Lock::needs_recall`].
    pub(crate) fn needs_recall(&self, lock: &Lock) -> bool {
        matches!(self, Self::Waits(_, ticket) if lock.needs_recall(ticket))
    }

    /// Takes in a release, and returns the mode in which the lock has to be released.
    pub(crate) fn take_held(&mut self) -> Option<LockMode> {
        let Self::Holds(mode) = *self else { return None };
        *self = Self::None;
        Some(mode)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self, Self::Waits(..))
    }
}
