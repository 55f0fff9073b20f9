//! A list that can be read where no lock may be taken: in a memory hook, and on both sides of a `fork`.

use std::{
    iter,
    marker::PhantomData,
    sync::{
        OnceLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
            fence,
        },
    },
};

use bytemuck::Pod;

/// The most that a value may take.
const WORDS: usize = 5;

/// A slot's sequence number goes round these, so a reader can tell that it has changed hands.
const VACANT: u64 = 0;
const LISTED: u64 = 2;
const STATES: u64 = 3;

/// Slots are reused but never freed.
pub(super) struct Registry<T> {
    first: OnceLock<Box<Slot>>,
    values: PhantomData<T>,
}

#[derive(Default)]
struct Slot {
    sequence: AtomicU64,
    words: [AtomicU64; WORDS],
    next: OnceLock<Box<Slot>>,
}

/// Keeps a value listed.
pub(super) struct Entry(&'static Slot);

impl<T: Pod> Registry<T> {
    pub const fn new() -> Self {
        Self { first: OnceLock::new(), values: PhantomData }
    }

    pub fn insert(&'static self, value: T) -> Entry {
        let mut slot = self.first.get_or_init(Box::default);
        while !slot.claim() {
            slot = slot.next.get_or_init(Box::default);
        }
        let mut words = [0; WORDS];
        bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&value));
        fence(Release);
        iter::zip(&slot.words, words).for_each(|(place, word)| place.store(word, Relaxed));
        slot.sequence.fetch_add(1, Release);
        Entry(slot)
    }

    /// Yields at least the values that stay listed meanwhile. It neither waits nor allocates.
    pub fn iter(&self) -> impl Iterator<Item = T> {
        let slots = iter::successors(self.first.get(), |slot| slot.next.get());
        slots.filter_map(|slot| slot.read()).map(|words| {
            bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&words)[..size_of::<T>()])
        })
    }
}

impl Slot {
    fn claim(&self) -> bool {
        let claim = |sequence| (sequence % STATES == VACANT).then_some(sequence + 1);
        self.sequence.fetch_update(Acquire, Relaxed, claim).is_ok()
    }

    fn read(&self) -> Option<[u64; WORDS]> {
        let sequence = self.sequence.load(Acquire);
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        (sequence % STATES == LISTED && self.sequence.load(Relaxed) == sequence).then_some(words)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.sequence.fetch_add(1, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_listed_while_its_entry_lives_and_its_slot_is_reused() {
        static NUMBERS: Registry<i32> = Registry::new();
        let (first, _second) = (NUMBERS.insert(1), NUMBERS.insert(2));
        drop(first);
        assert_eq!(Vec::from_iter(NUMBERS.iter()), [2]);
        let _third = NUMBERS.insert(3);
        assert_eq!(Vec::from_iter(NUMBERS.iter()), [3, 2]);
    }
}
