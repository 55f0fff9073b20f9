//! The parts of `malloc`'s stand-ins that neighbours map for a window, who have to stop if the pages change.

#![forbid(unsafe_code)]

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use osc_rdma::memory::OnRemap;

use crate::mutex::lock;

/// The end of each part, and what to call. They go by their start, and a number that tells equal ones apart.
static EXPOSED: Mutex<BTreeMap<(usize, u64), (usize, OnRemap)>> = Mutex::new(BTreeMap::new());

/// Keeps a part listed.
pub struct Exposed((usize, u64));

impl Exposed {
    pub fn new(addresses: Range<usize>, on_remap: OnRemap) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let key = (addresses.start, NEXT.fetch_add(1, Relaxed));
        lock(&EXPOSED).insert(key, (addresses.end, on_remap));
        Self(key)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        lock(&EXPOSED).remove(&self.0);
    }
}

/// Tells the windows that expose any of the addresses that other pages are about to take their place.
pub fn note_remap(addresses: &Range<usize>) {
    let exposed = lock(&EXPOSED);
    let parts = exposed.range(..(addresses.end, 0)).map(|(_, part)| part);
    parts.filter(|(end, _)| addresses.start < *end).for_each(|(_, on_remap)| on_remap());
}
