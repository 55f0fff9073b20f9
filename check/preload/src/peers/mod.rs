//! What the checkers of a job's ranks tell each other.
//!
//! | Module | Job |
//! |---|---|
//! | `mailbox` | messages on a communicator of our own: clocks, and batches of accesses |
//! | `exchange` | clocks beside the program's messages and collectives, and the deadlocks that show there |
//! | `cells` | clocks in a window of our own, for locks, atomic words and notifications, whose owner takes no part |

pub mod cells;
pub mod exchange;
pub mod mailbox;

use crate::{rank, say};

/// Prints this rank's new findings, except those that another rank has printed.
pub fn announce() {
    for finding in rank::with(|rank| rank.take_unprinted()).unwrap_or_default() {
        if cells::claim(finding.key()) {
            say(finding);
        }
    }
}

/// Ends each call of MPI, which `may_synchronise` or not.
pub fn after_call(may_synchronise: bool) {
    mailbox::serve_if_due();
    if may_synchronise {
        rank::with(|rank| rank.resample());
    }
    announce();
}
