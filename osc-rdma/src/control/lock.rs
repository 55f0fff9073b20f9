//! The lock of `MPI_Win_lock`: fair, shared or exclusive, and never blocking.
//!
//! `requested` and `released` each count exclusive locks in their low half and shared locks in their
//! high half. A ticket is the value of `requested` before the request. An exclusive ticket's turn comes
//! when all before it are released, a shared ticket's when all exclusive ones before it are.
//!
//! `MPI_Win_lock_all` locks its targets one by one, in the order of first use. If it queued like the
//! others, two such ranks and two waiting writers could each wait for the next. So it takes no ticket.
//! It lets the writers that it found go first, and overtakes them if they do not get on. Its patience
//! doubles each time that happens, so writers are not starved. `occupants` keeps the holders of
//! `lock_all` and the holding writer apart.

use std::time::Duration;

use crate::sync::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
};

const ONE_EXCLUSIVE: u64 = 1;
const ONE_SHARED: u64 = 1 << 32;
/// In `occupants`; the bits below it count the holders of `lock_all`.
const WRITER: u32 = 1 << 31;
const MOST_DOUBLINGS: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LockMode {
    Shared,
    Exclusive,
    /// The shared lock of `MPI_Win_lock_all`.
    All,
}

/// A request that is not granted yet.
#[derive(Debug)]
pub(crate) enum Ticket {
    Shared { writers_ahead: u32 },
    Exclusive { all_ahead: u64 },
    AllBehindWriters { writers_ahead: u32, since: Option<Duration> },
    AllEntering,
}

#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct WindowLock {
    requested: AtomicU64,
    released: AtomicU64,
    occupants: AtomicU32,
    /// How many `lock_all` requests have lost patience since a writer last got in.
    overtakings: AtomicU32,
    /// The rank that it was last granted to, plus one. It is only for messages.
    last_holder: AtomicU32,
}

impl WindowLock {
    /// Joins the queue. The ticket must be polled until it is granted.
    #[inline]
    pub(crate) fn request(&self, mode: LockMode) -> Ticket {
        match mode {
            LockMode::Shared => Ticket::Shared {
                writers_ahead: self.requested.fetch_add(ONE_SHARED, SeqCst) as u32,
            },
            LockMode::Exclusive => {
                Ticket::Exclusive { all_ahead: self.requested.fetch_add(ONE_EXCLUSIVE, SeqCst) }
            }
            LockMode::All => Ticket::AllBehindWriters {
                writers_ahead: self.requested.load(Relaxed) as u32,
                since: None,
            },
        }
    }

    /// Whether the lock is now held. After true, the ticket is spent.
    #[inline]
    pub(crate) fn try_acquire(&self, ticket: &mut Ticket) -> bool {
        match ticket {
            Ticket::Shared { writers_ahead } => {
                self.released.load(Acquire) as u32 == *writers_ahead
            }
            Ticket::Exclusive { all_ahead } => {
                let held = self.released.load(Acquire) == *all_ahead
                    && self.occupants.compare_exchange(0, WRITER, SeqCst, Relaxed).is_ok();
                if held {
                    self.overtakings.store(0, Relaxed);
                }
                held
            }
            Ticket::AllBehindWriters { writers_ahead, .. } => {
                let writers_left =
                    writers_ahead.wrapping_sub(self.released.load(Relaxed) as u32).cast_signed();
                if writers_left > 0 {
                    return false;
                }
                self.enter(ticket)
            }
            Ticket::AllEntering => self.occupants.load(Acquire) & WRITER == 0,
        }
    }

    /// As [`Self::try_acquire`], but a `lock_all` overtakes writers once it has waited for `patience`.
    pub(crate) fn retry(&self, ticket: &mut Ticket, now: Duration, patience: Duration) -> bool {
        if self.try_acquire(ticket) {
            return true;
        }
        let Ticket::AllBehindWriters { since, .. } = ticket else { return false };
        let patience = patience * (1 << self.overtakings.load(Relaxed).min(MOST_DOUBLINGS));
        if now < *since.get_or_insert(now) + patience {
            return false;
        }
        self.overtakings.fetch_add(1, Relaxed);
        self.enter(ticket)
    }

    #[inline]
    fn enter(&self, ticket: &mut Ticket) -> bool {
        *ticket = Ticket::AllEntering;
        self.occupants.fetch_add(1, SeqCst) & WRITER == 0
    }

    #[inline]
    pub(crate) fn note_holder(&self, rank: usize) {
        self.last_holder.store(rank as u32 + 1, Relaxed);
    }

    /// For the end of a sentence about this lock.
    pub(crate) fn describe_holder(&self) -> String {
        let Some(rank) = self.last_holder.load(Relaxed).checked_sub(1) else {
            return String::new();
        };
        match self.occupants.load(Relaxed) & WRITER {
            0 => format!(", which is shared, and was last granted to rank {rank}"),
            _ => format!(", which rank {rank} holds"),
        }
    }

    /// Gives up a held lock, with a sequentially consistent read-modify-write.
    #[inline]
    pub(crate) fn release(&self, mode: LockMode) {
        match mode {
            LockMode::Shared => {
                self.released.fetch_add(ONE_SHARED, SeqCst);
            }
            LockMode::Exclusive => {
                self.occupants.fetch_sub(WRITER, SeqCst);
                // No other ticket is held, so nobody else writes `released` now.
                self.released
                    .store(self.released.load(Relaxed).wrapping_add(ONE_EXCLUSIVE), Release);
            }
            LockMode::All => {
                self.occupants.fetch_sub(1, SeqCst);
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::{LockMode::*, *};

    fn hold(lock: &WindowLock, mode: LockMode) {
        assert!(lock.try_acquire(&mut lock.request(mode)));
    }

    #[test]
    fn requests_are_granted_in_their_order() {
        let lock = WindowLock::default();
        hold(&lock, Shared);
        let (mut writer, mut reader) = (lock.request(Exclusive), lock.request(Shared));
        assert!(!lock.try_acquire(&mut writer) && !lock.try_acquire(&mut reader));
        lock.release(Shared);
        assert!(!lock.try_acquire(&mut reader) && lock.try_acquire(&mut writer));
        lock.release(Exclusive);
        assert!(lock.try_acquire(&mut reader));
    }

    #[test]
    fn the_counts_may_wrap() {
        let lock = WindowLock {
            requested: u64::MAX.into(),
            released: u64::MAX.into(),
            ..Default::default()
        };
        for mode in [Shared, Exclusive, All, Shared, Exclusive] {
            hold(&lock, mode);
            lock.release(mode);
        }
    }

    #[test]
    fn lock_all_overtakes_a_waiting_writer_but_never_a_holding_one() {
        let lock = WindowLock::default();
        let retry = |ticket: &mut Ticket, second| {
            lock.retry(ticket, Duration::from_secs(second), Duration::from_secs(5))
        };
        hold(&lock, All);
        let (mut writer, mut all) = (lock.request(Exclusive), lock.request(All));
        assert!(!retry(&mut all, 10) && !retry(&mut all, 14) && retry(&mut all, 15));
        let mut next = lock.request(All);
        assert!(!retry(&mut next, 20) && !retry(&mut next, 29) && retry(&mut next, 30));
        for _ in 0..3 {
            assert!(!lock.try_acquire(&mut writer));
            lock.release(All);
        }
        assert!(lock.try_acquire(&mut writer));

        let mut all = lock.request(All);
        assert!(!retry(&mut all, 40) && !retry(&mut all, 1000) && !retry(&mut all, 2000));
        lock.release(Exclusive);
        assert!(lock.try_acquire(&mut all));
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::{cell::UnsafeCell, sync::Arc, thread};

    use super::{LockMode::*, *};

    fn visit((lock, data): &(WindowLock, UnsafeCell<u32>), mode: LockMode) {
        let mut ticket = lock.request(mode);
        while !lock.retry(&mut ticket, Duration::ZERO, Duration::ZERO) {
            thread::yield_now();
        }
        // Loom reports an access that the lock has not ordered.
        if mode == Exclusive {
            data.with_mut(|_| ())
        } else {
            data.with(|_| ())
        }
        lock.release(mode);
    }

    #[test]
    fn a_writer_is_ordered_against_every_other_holder() {
        for other in [Shared, Exclusive, All] {
            loom::model(move || {
                let shared = Arc::new((WindowLock::default(), UnsafeCell::new(0)));
                let theirs = shared.clone();
                let peer = thread::spawn(move || visit(&theirs, other));
                visit(&shared, Exclusive);
                peer.join().unwrap();
            });
        }
    }
}
