//! The protocol of `MPI_Win_lock` and `MPI_Win_lock_all`. It does no I/O and reads no clock.
//!
//! There are two levels. Each rank has a lock on its part of the window, and rank 0 has one on the whole.
//!
//! | Call | The window's lock | The rank's lock |
//! |---|---|---|
//! | `lock_all` | `Shared` | |
//! | A shared `lock` | | `Shared` |
//! | An exclusive `lock` | `Intent` | `Exclusive` |
//!
//! A rank that has mapped a [`Lock`] works on it directly. Any other keeps a [`Hold`], and exchanges
//! [`LockMessage`]s with the [`Claim`] that the owner keeps for it. The window's lock is only lent: a rank
//! keeps it after its epoch until somebody needs it in the other mode, so that it seldom costs a message.
//!
//! A call that waits holds no other call up for good, so a program deadlocks only on the locks that it
//! holds. [`Lock`] sees to that in its queue, and [`Writer`] between the two levels. `model` checks it.

mod lock;
#[cfg(all(test, not(loom)))]
mod model;
mod peer;
mod remote;
mod timer;
mod writer;

pub(crate) use self::{
    lock::{Lock, LockMode, RankLock, Ticket, WindowLock},
    peer::PeerLocks,
    remote::{Claim, Hold, LockMessage},
    timer::{Clock, Timer},
    writer::{LockRequest, Writer},
};

/// The rank that owns the lock on the whole window.
pub(crate) const ROOT: usize = 0;

/// Which of a rank's two locks is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Rank,
    Window,
}

impl Scope {
    pub(crate) const ALL: [Self; 2] = [Self::Rank, Self::Window];
}
