//! One lock in shared memory. It never blocks, and all-zero bytes are a free one.
//!
//! Only the holders' counts exclude: a rank raises its own, looks at the others, and backs out if they
//! conflict. The queue is advice on whose turn it is, so a waiter may leave it at any time.
//!
//! A strict queue would deadlock a reader behind a writer that waits for another reader, which may be
//! waiting for the first. No queue would starve the writer. So the two take turns, for longer each time:
//!
//! | Phase | Meaning | Ended by |
//! |---|---|---|
//! | Even | Requests enter in the queue's order | A waiter that only the queue has held up for so long |
//! | Odd | Any request enters if the holders allow | A waiter that has seen the phase for so long |
//!
//! The phase returns to zero when the holders have let the head of the queue in, or nobody waits.

use super::{
    Scope,
    timer::{Clock, MOST_DOUBLINGS, Timer},
};
use crate::sync::{
    AtomicU32,
    Ordering::{Relaxed, SeqCst},
    order_sequentially,
};

/// Ranks count their intents on different cache lines, so that writers of different ranks share none.
const STRIPES: usize = if cfg!(loom) { 2 } else { 16 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LockMode {
    Shared,
    /// On a rank's lock.
    Exclusive,
    /// On the window's lock: the intent to hold some rank's exclusively. It conflicts only with `Shared`.
    Intent,
}

impl LockMode {
    pub(crate) fn suits(self, scope: Scope) -> bool {
        !matches!((self, scope), (Self::Exclusive, Scope::Window) | (Self::Intent, Scope::Rank))
    }
}

pub(crate) type RankLock = Lock<[Stripe; 0]>;
pub(crate) type WindowLock = Lock<[Stripe; STRIPES]>;

/// Ranks are stored plus one, so that zero is nobody.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Lock<Intents: ?Sized = [Stripe]> {
    pub(super) readers: AtomicU32,
    pub(super) writer: AtomicU32,
    last_reader: AtomicU32,
    /// How many requests have joined the queue, and how many have left it, in any order.
    pub(super) joined: AtomicU32,
    pub(super) left: AtomicU32,
    pub(super) phase: AtomicU32,
    /// Not zero if some holder keeps the lock until it is recalled.
    pub(super) is_lent: AtomicU32,
    pub(super) intents: Intents,
}

#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Stripe {
    pub(super) count: AtomicU32,
    last_holder: AtomicU32,
}

/// A place in the queue.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    /// Its turn comes when so many have left.
    pub(super) number: u32,
    /// Whether holders have kept it out, and whether they did at the last try.
    pub(super) was_blocked: bool,
    is_blocked: bool,
    /// The phase, and the count of those that have left, since when it has been timing that phase.
    timed: Option<(u32, u32)>,
    timer: Timer,
}

impl Lock {
    /// Takes the lock if that needs no wait.
    #[inline(always)]
    pub(crate) fn try_acquire(&self, mode: LockMode, rank: usize) -> bool {
        let is_turn = self.joined.load(Relaxed) == self.left.load(Relaxed);
        (is_turn || is_open(self.phase.load(Relaxed))) && self.try_overtake(mode, rank)
    }

    /// Takes the lock if its holders allow, whoever waits.
    #[inline(always)]
    pub(crate) fn try_overtake(&self, mode: LockMode, rank: usize) -> bool {
        let holder = rank as u32 + 1;
        match mode {
            _ if self.is_held_against(mode) => return false,
            LockMode::Shared => {
                self.readers.fetch_add(1, SeqCst);
                self.last_reader.store(holder, Relaxed);
            }
            LockMode::Exclusive => {
                if self.writer.compare_exchange(0, holder, SeqCst, Relaxed).is_err() {
                    return false;
                }
            }
            LockMode::Intent => {
                self.stripe(rank).count.fetch_add(1, SeqCst);
                self.stripe(rank).last_holder.store(holder, Relaxed);
            }
        }
        // Of two that enter at once, at least one sees the other.
        order_sequentially();
        let must_back_out = match mode {
            LockMode::Shared => self.has_writers(),
            LockMode::Exclusive | LockMode::Intent => self.has_readers(),
        };
        if must_back_out {
            self.release(mode, rank);
        }
        !must_back_out
    }

    /// Gives a held lock up, with a sequentially consistent read-modify-write.
    #[inline]
    pub(crate) fn release(&self, mode: LockMode, rank: usize) {
        match mode {
            LockMode::Shared => self.readers.fetch_sub(1, SeqCst),
            LockMode::Exclusive => self.writer.swap(0, SeqCst),
            LockMode::Intent => self.stripe(rank).count.fetch_sub(1, SeqCst),
        };
    }

    /// Joins the queue. The ticket must be retried until it is granted, or else be cancelled.
    pub(crate) fn join(&self) -> Ticket {
        let number = self.joined.fetch_add(1, SeqCst);
        Ticket {
            number,
            was_blocked: false,
            is_blocked: false,
            timed: None,
            timer: Timer::default(),
        }
    }

    /// Takes the lock if the holders and the queue allow. After true, the ticket is spent.
    pub(crate) fn retry(
        &self,
        ticket: &mut Ticket,
        mode: LockMode,
        rank: usize,
        clock: Clock,
    ) -> bool {
        let (phase, left) = (self.phase.load(Relaxed), self.left.load(Relaxed));
        let is_turn = left.wrapping_sub(ticket.number).cast_signed() >= 0;
        if (is_turn || is_open(phase)) && self.try_overtake(mode, rank) {
            if is_turn && ticket.was_blocked {
                self.phase.store(0, Relaxed);
            }
            self.leave();
            return true;
        }
        ticket.is_blocked = self.is_held_against(mode);
        ticket.was_blocked |= ticket.is_blocked;
        let timed = (is_open(phase) || !ticket.is_blocked).then_some((phase, left));
        if std::mem::replace(&mut ticket.timed, timed) != timed {
            ticket.timer = Timer::default();
        }
        if timed.is_some() && ticket.timer.has_expired(clock, phase / 2) {
            let next = if phase > 2 * MOST_DOUBLINGS { phase - 1 } else { phase + 1 };
            _ = self.phase.compare_exchange(phase, next, Relaxed, Relaxed);
        }
        false
    }

    /// Leaves the queue without the lock.
    pub(crate) fn cancel(&self, _: Ticket) {
        self.leave();
    }

    fn leave(&self) {
        if self.left.fetch_add(1, SeqCst).wrapping_add(1) == self.joined.load(SeqCst) {
            self.phase.store(0, Relaxed);
        }
    }

    pub(crate) fn has_waiters(&self) -> bool {
        self.joined.load(Relaxed) != self.left.load(Relaxed)
    }

    /// Notes that a holder will keep the lock until it is recalled.
    pub(crate) fn lend(&self) {
        self.is_lent.store(1, Relaxed);
    }

    /// Whether this waiter has to have the owner recall what it has lent. Only one is told so.
    pub(crate) fn needs_recall(&self, ticket: &Ticket) -> bool {
        ticket.is_blocked && self.is_lent.load(Relaxed) != 0 && self.is_lent.swap(0, Relaxed) != 0
    }

    /// For the end of a sentence about this lock, if it is held.
    pub(crate) fn describe_holder(&self) -> Option<String> {
        let rank = |holder: &AtomicU32| holder.load(Relaxed).checked_sub(1);
        if let Some(rank) = rank(&self.writer) {
            Some(format!(", which rank {rank} holds"))
        } else if self.has_readers() {
            let how = if self.intents.is_empty() { "is shared" } else { "Win_lock_all holds" };
            Some(format!(
                ", which {how}, and was last granted to rank {}",
                rank(&self.last_reader)?
            ))
        } else {
            let stripe = self.intents.iter().find(|stripe| stripe.count.load(Relaxed) != 0)?;
            Some(format!(
                ", one of which was last granted exclusively to rank {}",
                rank(&stripe.last_holder)?
            ))
        }
    }

    #[inline]
    fn is_held_against(&self, mode: LockMode) -> bool {
        match mode {
            LockMode::Shared => self.has_writers(),
            LockMode::Exclusive => self.has_readers() || self.has_writers(),
            LockMode::Intent => self.has_readers(),
        }
    }

    #[inline]
    pub(crate) fn has_readers(&self) -> bool {
        self.readers.load(SeqCst) != 0
    }

    #[inline]
    fn has_writers(&self) -> bool {
        self.writer.load(SeqCst) != 0
            || self.intents.iter().any(|stripe| stripe.count.load(SeqCst) != 0)
    }

    #[inline]
    fn stripe(&self, rank: usize) -> &Stripe {
        &self.intents[rank % STRIPES]
    }
}

/// Whether requests may pass the queue in this phase.
#[inline]
fn is_open(phase: u32) -> bool {
    phase % 2 == 1
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Duration;

    use super::{LockMode::*, *};

    /// Retries at this second, with a patience of five.
    fn retry(lock: &Lock, ticket: &mut Ticket, mode: LockMode, second: u64) -> bool {
        let [now, patience] = [second, 5].map(Duration::from_secs);
        lock.retry(ticket, mode, 0, Clock { now, patience })
    }

    #[test]
    fn requests_are_granted_in_their_order_even_where_the_counts_wrap() {
        let (joined, left) = (u32::MAX.into(), u32::MAX.into());
        let lock: &Lock = &RankLock { joined, left, ..Default::default() };
        assert!(lock.try_acquire(Shared, 0) && !lock.try_acquire(Exclusive, 0));
        let mut writer = lock.join();
        assert!(!lock.try_acquire(Shared, 0));
        let mut reader = lock.join();
        assert!(!retry(lock, &mut writer, Exclusive, 0) && !retry(lock, &mut reader, Shared, 0));
        lock.release(Shared, 0);
        assert!(!retry(lock, &mut reader, Shared, 1) && retry(lock, &mut writer, Exclusive, 1));
        assert!(!retry(lock, &mut reader, Shared, 1000));
        lock.release(Exclusive, 0);
        assert!(retry(lock, &mut reader, Shared, 1000) && !lock.has_waiters());
    }

    #[test]
    fn readers_and_a_waiting_writer_take_turns_that_grow() {
        let lock: &Lock = &RankLock::default();
        assert!(lock.try_acquire(Shared, 0));
        let (mut writer, mut now) = (lock.join(), 0);
        for turn in [5, 10, 20] {
            assert!(!lock.try_acquire(Shared, 0));
            let mut reader = lock.join();
            for second in [now, now + turn - 1, now + turn] {
                assert!(!retry(lock, &mut reader, Shared, second));
            }
            now += turn;
            assert!(retry(lock, &mut reader, Shared, now));
            lock.release(Shared, 0);
            for second in [now, now + turn - 1, now + turn] {
                assert!(lock.try_acquire(Shared, 0));
                lock.release(Shared, 0);
                assert!(!retry(lock, &mut writer, Exclusive, second));
            }
            now += turn;
        }
        lock.release(Shared, 0);
        assert!(!lock.try_acquire(Shared, 0) && retry(lock, &mut writer, Exclusive, now));
        assert_eq!(lock.phase.load(Relaxed), 0);
    }

    #[test]
    fn intents_exclude_readers_and_not_each_other() {
        let lock: &Lock = &WindowLock::default();
        let ranks = [0, 1, STRIPES];
        assert!(ranks.iter().all(|&rank| lock.try_acquire(Intent, rank)));
        for rank in ranks {
            assert!(!lock.try_acquire(Shared, 2));
            lock.release(Intent, rank);
        }
        assert!(lock.try_acquire(Shared, 2) && !lock.try_overtake(Intent, 1));
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::{cell::UnsafeCell, sync::Arc, thread};

    use super::{LockMode::*, *};

    fn visit((lock, data): &(WindowLock, UnsafeCell<u32>), mode: LockMode, rank: usize) {
        let lock: &Lock = lock;
        if !lock.try_acquire(mode, rank) {
            return;
        }
        // Loom reports an access that the lock has not ordered.
        if mode == Shared {
            data.with(|_| ())
        } else {
            data.with_mut(|_| ())
        }
        lock.release(mode, rank);
    }

    #[test]
    fn a_writer_is_ordered_against_every_holder_that_it_conflicts_with() {
        for (mine, other) in [(Exclusive, Shared), (Exclusive, Exclusive), (Intent, Shared)] {
            loom::model(move || {
                let shared = Arc::new((WindowLock::default(), UnsafeCell::new(0)));
                let theirs = shared.clone();
                let peer = thread::spawn(move || visit(&theirs, other, 0));
                visit(&shared, mine, 1);
                peer.join().unwrap();
            });
        }
    }
}
