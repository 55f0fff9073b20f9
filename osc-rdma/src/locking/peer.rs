//! The state of locks by messages, in both roles.

use std::time::Duration;

use super::{Claim, Clock, Hold, Scope, Timer};

/// What this rank has of a peer's locks, and the peer of this rank's, each by [`Scope`].
#[derive(Default)]
pub(crate) struct PeerLocks {
    pub(crate) holds: [Hold; 2],
    pub(crate) claims: [Claim; 2],
    /// Since when the peer has been seen to wait, and whether the user has been told.
    pub(crate) wait: Option<(Duration, bool)>,
    /// Since when a call has found the window's lock recalled.
    pub(crate) recall: Timer,
    /// Whether the peer is among the window's borrowers.
    pub(crate) is_borrower: bool,
}

impl PeerLocks {
    pub(crate) fn hold(&self, scope: Scope) -> &Hold {
        &self.holds[scope as usize]
    }

    /// Whether a call may become a user of a hold now. Threads whose epochs overlap would keep a recalled one
    /// for good, and yet its users may be waiting for this call. So they may by turns.
    pub(crate) fn may_join(&mut self, scope: Scope, clock: impl FnOnce() -> Clock) -> bool {
        !self.hold(scope).is_recalled() || self.recall.is_in_odd_turn(clock())
    }

    /// How many grants the peer owes.
    pub(crate) fn awaited_grants(&self) -> usize {
        self.holds.iter().filter(|hold| hold.awaits_grant()).count()
    }

    pub(crate) fn has_waiting_claim(&self) -> bool {
        self.claims.iter().any(Claim::is_waiting)
    }
}
