//! The clocks of this rank's threads, and of the objects by which they synchronise.

use rsrdma_check::{Clock, SLOTS, Slot, Time};
use rustc_hash::FxHashMap;

use super::Rank;
use crate::{cell, thread::Thread};

/// Beyond so many, all objects are taken for one.
const MOST_OBJECTS: usize = 1 << 13;

/// What threads synchronise by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    /// A mutex, a semaphore or the like, by its address.
    Object(usize),
    /// The end of a thread, by its `pthread_t`.
    Exit(usize),
    /// These three are of an OpenMP team, by its number.
    Fork(usize),
    Join(usize),
    Ordered(usize),
    /// A barrier of pthreads or of a team. A team's number is no address.
    Barrier(usize),
    CreatedTasks,
    FinishedTasks,
}

#[derive(Default)]
struct Object {
    released: Clock,
    /// Of a barrier: how often it has opened, and what had been released by the last time.
    opened: (u64, Clock),
}

#[derive(Default)]
pub struct Objects {
    by_key: FxHashMap<Key, Object>,
    /// What had been released to those that are forgotten.
    forgotten: Clock,
}

impl Objects {
    fn get(&mut self, key: Key) -> &mut Object {
        if self.by_key.len() >= MOST_OBJECTS && !self.by_key.contains_key(&key) {
            self.by_key.drain().for_each(|(_, object)| self.forgotten.join(&object.released));
        }
        let released =
            || Object { released: self.forgotten.clone(), opened: (0, self.forgotten.clone()) };
        self.by_key.entry(key).or_insert_with(released)
    }
}

impl Rank {
    /// The thread's actor, which has learnt what it may have seen by polling.
    pub(super) fn actor(&mut self, thread: &Thread) -> Slot {
        let slot = self.slot_of(thread);
        for &window in &self.polled {
            let own_signals = self.actors.now(self.signals).own.actor;
            cell::read_own_words(window, own_signals, |clock| self.actors.acquire(slot, clock));
        }
        slot
    }

    pub fn now(&mut self, thread: &Thread) -> Time {
        let slot = self.actor(thread);
        self.actors.now(slot).clone()
    }

    /// What the thread has to tell of its past.
    pub fn release(&mut self, thread: &Thread) -> Clock {
        let slot = self.actor(thread);
        self.actors.release(slot)
    }

    pub fn acquire(&mut self, thread: &Thread, clock: &Clock) {
        let slot = self.slot_of(thread);
        self.actors.acquire(slot, clock);
    }

    pub fn release_to(&mut self, thread: &Thread, key: Key) {
        let clock = self.release(thread);
        self.order.get(key).released.join(&clock);
    }

    pub fn acquire_from(&mut self, thread: &Thread, key: Key) {
        let slot = self.slot_of(thread);
        self.actors.acquire(slot, &self.order.get(key).released);
    }

    /// Precedes the wait at a barrier, and gives what [`depart`](Self::depart) needs.
    pub fn arrive(&mut self, thread: &Thread, key: Key) -> u64 {
        self.release_to(thread, key);
        self.order.get(key).opened.0
    }

    /// A slow thread must not learn what a fast one has brought to the barrier's next use.
    pub fn depart(&mut self, thread: &Thread, key: Key, arrival: u64) {
        let (slot, barrier) = (self.slot_of(thread), self.order.get(key));
        if barrier.opened.0 <= arrival {
            barrier.opened = (arrival + 1, barrier.released.clone());
        }
        self.actors.acquire(slot, &barrier.opened.1);
    }

    /// Makes the thread a new actor, which knows this much.
    pub fn become_actor(&mut self, thread: &Thread, clock: &Clock) -> Slot {
        let slot = self.actors.start(clock).unwrap_or_else(|| {
            self.note_gap(&format!(
                "races between some threads of a rank that had more than {} at once",
                SLOTS - 1
            ));
            self.actors.acquire(0, clock);
            self.actors.share(0);
            0
        });
        thread.set_slot(slot);
        slot
    }

    /// Keeps the thread's actor alive for another thread to act as.
    pub fn share_actor(&mut self, thread: &Thread) -> Slot {
        let slot = self.slot_of(thread);
        self.actors.share(slot);
        slot
    }

    /// Ends the thread's actor, and gives all that it knew.
    pub fn end_actor(&mut self, thread: &Thread) -> Clock {
        let slot = self.actor(thread);
        // Threads from before `MPI_Init` act as the first without counting as its users.
        if slot == 0 { self.actors.release(slot) } else { self.actors.end(slot) }
    }

    pub fn end_thread(&mut self, thread: &Thread, key: Key) {
        let clock = self.end_actor(thread);
        self.order.get(key).released.join(&clock);
    }
}
