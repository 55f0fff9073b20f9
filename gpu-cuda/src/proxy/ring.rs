//! The ring through which GPU threads hand descriptors to the host. It lies in pinned memory.
//!
//! A thread draws a ticket, waits until the slot's last descriptor has been consumed, writes its own, and
//! then its ticket plus one. The host takes them in the order of the tickets. `include/rsrdma_device.cuh`
//! has the threads' side.

use super::sync::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

pub(super) const WORDS: usize = 7;

#[repr(C, align(128))]
pub(super) struct Line<T>(pub(super) T);

#[repr(C, align(64))]
pub(super) struct Slot {
    pub(super) sequence: AtomicU64,
    pub(super) descriptor: [AtomicU64; WORDS],
}

/// Zeros are an empty ring. Each of the first three fields counts descriptors.
#[repr(C)]
pub(super) struct Ring<const COUNTERS: usize, const SLOTS: usize> {
    pub(super) consumed: Line<AtomicU64>,
    pub(super) locally_complete: Line<AtomicU64>,
    pub(super) complete: Line<AtomicU64>,
    /// Copies of the counters in the window's control block, which a GPU cannot read.
    pub(super) counters: Line<[AtomicU64; COUNTERS]>,
    pub(super) slots: [Slot; SLOTS],
}

impl<const COUNTERS: usize, const SLOTS: usize> Ring<COUNTERS, SLOTS> {
    /// The descriptor with this ticket, once it is whole.
    pub(super) fn read(&self, ticket: u64) -> Option<[u64; WORDS]> {
        let slot = &self.slots[ticket as usize % SLOTS];
        let is_whole = slot.sequence.load(Acquire) == ticket + 1;
        is_whole.then(|| slot.descriptor.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Frees the slots of all tickets before this one.
    pub(super) fn consume_up_to(&self, ticket: u64) {
        self.consumed.0.store(ticket, Release);
    }
}
