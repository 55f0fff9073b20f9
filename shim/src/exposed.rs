//! The parts of `malloc`'s stand-ins that neighbours map for a window, whose pages must therefore stay in place.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, ops::Range, process, sync::Mutex};

use osc_rdma::memory::Span;

use crate::{log, page_watch, process::lock};

/// The start and end of each part, and how many windows have it.
static EXPOSED: Mutex<BTreeMap<(usize, usize), usize>> = Mutex::new(BTreeMap::new());

/// Keeps a part listed.
pub struct Exposed((usize, usize));

impl Exposed {
    /// `None` for the memory of an allocated window, which stock Open MPI's neighbours map too.
    pub fn new(span: Span) -> Option<Self> {
        let (start, end) = (span.start().addr(), span.start().addr() + span.len());
        (btl_sm::stands_in_for_malloc(start..end) && page_watch::start()).then(|| {
            *lock(&EXPOSED).entry((start, end)).or_default() += 1;
            Self((start, end))
        })
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let mut exposed = lock(&EXPOSED);
        match exposed.get_mut(&self.0) {
            Some(windows @ 2..) => *windows -= 1,
            _ => _ = exposed.remove(&self.0),
        }
    }
}

/// Ends the process if any of the addresses are exposed: neighbours would go on using the old pages.
pub fn refuse_change(addresses: &Range<usize>) {
    if lock(&EXPOSED).range(..(addresses.end, 0)).any(|(&(_, end), _)| addresses.start < end) {
        log::say(format_args!(
            "the program unmaps or replaces {} bytes at {:#x}, which other ranks have mapped for a window; \
             free the window first, or run with osc_rsrdma_shareable_alloc=0 and without --share-heap",
            addresses.len(),
            addresses.start,
        ));
        process::abort();
    }
}
