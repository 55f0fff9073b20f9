//! The actors of one rank. Clocks have room for a fixed number, so their slots are reused.

use std::sync::Arc;

use crate::{Clock, Stamp, Time};

/// The most actors that a rank tells apart at once.
pub const SLOTS: usize = 32;

/// One of a rank's actors. The first is the thread that started MPI.
pub type Slot = usize;

struct Actor {
    time: Time,
    users: usize,
}

/// The clocks of a rank's actors.
pub struct Actors {
    rank: usize,
    ranks: usize,
    slots: Vec<Actor>,
}

impl Actors {
    /// Those of a rank that has only its first.
    pub fn new(rank: usize, ranks: usize) -> Self {
        let mut actors = Self { rank, ranks, slots: Vec::new() };
        actors.start(&Clock::default());
        actors
    }

    /// An actor's present.
    pub fn now(&self, slot: Slot) -> &Time {
        &self.slots[slot].time
    }

    /// Moves an actor on, and returns the new moment.
    pub fn tick(&mut self, slot: Slot) -> Stamp {
        let own = &mut self.slots[slot].time.own;
        own.tick += 1;
        *own
    }

    /// What an actor tells another. It covers nothing that it does later.
    pub fn release(&mut self, slot: Slot) -> Clock {
        let clock = self.now(slot).clock();
        self.tick(slot);
        clock
    }

    /// Has an actor learn what another has told it.
    pub fn acquire(&mut self, slot: Slot, clock: &Clock) {
        let time = &mut self.slots[slot].time;
        if !time.knows_all(clock) {
            Arc::make_mut(&mut time.known).join(clock);
        }
    }

    /// A new actor that knows this much, unless all slots are taken.
    ///
    /// Whoever hears from it also takes the slot's earlier actors to be over. That hides no race if it knows so itself.
    pub fn start(&mut self, clock: &Clock) -> Option<Slot> {
        let free = || (0..self.slots.len()).filter(|&slot| self.slots[slot].users == 0);
        let over = free().find(|&slot| clock.knows(self.now(slot).own));
        let unused = Some(self.slots.len()).filter(|&slot| slot < SLOTS);
        let slot = over.or(unused).or_else(|| free().next())?;
        let tick = self.slots.get(slot).map_or(0, |actor| actor.time.own.tick) + 1;
        let own = Stamp { actor: (slot * self.ranks + self.rank) as u32, tick };
        let actor = Actor { time: Time { known: Arc::new(clock.clone()), own }, users: 1 };
        match self.slots.get_mut(slot) {
            Some(old) => *old = actor,
            None => self.slots.push(actor),
        }
        Some(slot)
    }

    /// Lets one more thread act as this actor. Races between the two then go unseen.
    pub fn share(&mut self, slot: Slot) {
        self.slots[slot].users += 1;
    }

    /// Ends one use of a slot, and returns all that its actor knew.
    pub fn end(&mut self, slot: Slot) -> Clock {
        self.slots[slot].users -= 1;
        match self.slots[slot].users {
            0 => self.now(slot).clock(),
            _ => self.release(slot),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_covers_the_past_and_not_the_future() {
        let (mut first, mut second) = (Actors::new(0, 2), Actors::new(1, 2));
        let before = first.now(0).own;
        second.acquire(0, &first.release(0));
        assert!(second.now(0).knows(before));
        assert!(!second.now(0).knows(first.now(0).own));
    }

    #[test]
    fn a_slot_is_reused_at_once_only_by_an_actor_that_knows_of_its_end() {
        let mut actors = Actors::new(0, 1);
        let parent = actors.release(0);
        let first = actors.start(&parent).unwrap();
        let ended = actors.end(first);
        assert_ne!(actors.start(&parent), Some(first));
        assert_eq!(actors.start(&ended), Some(first));
        assert_eq!(std::iter::from_fn(|| actors.start(&parent)).count(), SLOTS - 3);
    }
}
