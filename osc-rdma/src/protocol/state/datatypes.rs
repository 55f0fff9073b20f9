//! The target datatypes that two workers have described to each other, so that each is sent once.

use rustc_hash::FxHashMap;
use smallvec::{Array, SmallVec};
use thin_vec::ThinVec;

use super::peer::FEW_PEERS;
use crate::{
    error::Result,
    layout::{Layout, MAX_DESCRIPTION},
    wire::{LAYOUT_SLOTS, Record},
    worker::endpoint::{EndpointId, EndpointMut},
};

#[derive(Default)]
struct Cache {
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

/// One cache for each endpoint that has carried a derived datatype.
#[derive(Default)]
pub(crate) struct DatatypeCaches(FxHashMap<EndpointId, Box<Cache>>);

impl DatatypeCaches {
    /// The slot in which the peer holds `layout`, which is described to it if need be.
    pub(crate) fn describe(
        &mut self,
        endpoint: &mut EndpointMut<'_>,
        layout: &Layout,
    ) -> Result<u8> {
        let slots = if self.0.len() > FEW_PEERS { 1 } else { LAYOUT_SLOTS as u8 };
        let cache = self.0.entry(endpoint.id).or_default();
        if let Some(slot) = cache.described.iter().position(|&id| id == layout.id()) {
            return Ok(slot as u8);
        }
        let description = layout.encode()?;
        let slot = cache.next_slot % slots;
        cache.next_slot = slot + 1;
        set(&mut cache.described, slot, layout.id());
        let mut pieces = description.chunks(endpoint.state.max_payload).peekable();
        while let Some(piece) = pieces.next() {
            let (last, len) = (pieces.peek().is_none(), piece.len() as u32);
            let record = Record::Describe { slot, last, len };
            endpoint.append_with(record, |payload| payload.copy_from_slice(piece));
        }
        endpoint.spend(description.len());
        Ok(slot)
    }

    /// Takes in a piece of a description. One that does not parse leaves its slot empty.
    pub(crate) fn learn(&mut self, from: EndpointId, slot: u8, is_last: bool, piece: &[u8]) {
        let cache = self.0.entry(from).or_default();
        if cache.description.len() <= MAX_DESCRIPTION {
            cache.description.extend_from_slice(piece);
        }
        if is_last {
            let description = std::mem::take(&mut cache.description);
            set(&mut cache.layouts, slot, Layout::decode(&description).ok());
        }
    }

    pub(crate) fn layout(&self, from: EndpointId, slot: u8) -> Option<Layout> {
        self.0.get(&from)?.layouts.get(usize::from(slot))?.clone()
    }
}
