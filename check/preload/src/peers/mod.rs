//! What the checkers of a job's ranks tell each other.
//!
//! | Module | Job |
//! |---|---|
//! | `mailbox` | messages on a communicator of our own: clocks, and batches of accesses |
//! | `exchange`, `notes` | clocks beside the program's messages and collectives, and the deadlocks that show there |
//! | `cells` | clocks in a window of our own, for locks, atomic words and notifications, whose owner takes no part |
//! | `announce`, `abort` | printing each finding once; judging what is open when a rank aborts |

pub mod abort;
mod announce;
pub mod cells;
pub mod exchange;
pub mod mailbox;
mod notes;

pub use self::announce::announce;
use crate::rank;

/// Ends each call of MPI, which `may_synchronise` or not.
pub fn after_call(may_synchronise: bool) {
    mailbox::serve_if_due();
    if may_synchronise {
        rank::with(|rank| rank.resample());
    }
    announce();
}
