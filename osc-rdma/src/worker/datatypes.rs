//! The target datatypes that two workers have described to each other, so that each is sent once.

use smallvec::{Array, SmallVec};
use thin_vec::ThinVec;

use crate::layout::{Layout, MAX_DESCRIPTION};

/// Those of one endpoint.
#[derive(Default)]
pub(crate) struct Datatypes {
    /// By slot, the ids of our datatypes that the peer holds, and the slot to replace next.
    described: SmallVec<[u64; 1]>,
    next_slot: u8,
    /// By slot, the peer's datatypes that we hold, and the description that is coming in.
    layouts: SmallVec<[Option<Layout>; 1]>,
    description: ThinVec<u8>,
}

fn set<A: Array<Item: Default>>(slots: &mut SmallVec<A>, slot: u8, value: A::Item) {
    slots.resize_with(slots.len().max(usize::from(slot) + 1), Default::default);
    slots[usize::from(slot)] = value;
}

impl Datatypes {
    /// The slot in which the peer holds `layout`.
    pub(super) fn find(&self, layout: &Layout) -> Option<u8> {
        self.described.iter().position(|&id| id == layout.id()).map(|slot| slot as u8)
    }

    /// Gives `layout` the next of so many slots, whose datatype its description replaces.
    pub(super) fn assign(&mut self, layout: &Layout, slots: u8) -> u8 {
        let slot = self.next_slot % slots;
        self.next_slot = slot + 1;
        set(&mut self.described, slot, layout.id());
        slot
    }

    /// Takes in a piece of a description. One that does not parse leaves its slot empty.
    pub(super) fn learn(&mut self, slot: u8, is_last: bool, piece: &[u8]) {
        if self.description.len() <= MAX_DESCRIPTION {
            self.description.extend_from_slice(piece);
        }
        if is_last {
            let description = std::mem::take(&mut self.description);
            set(&mut self.layouts, slot, Layout::decode(&description).ok());
        }
    }

    pub(super) fn layout(&self, slot: u8) -> Option<Layout> {
        self.layouts.get(usize::from(slot))?.clone()
    }
}
