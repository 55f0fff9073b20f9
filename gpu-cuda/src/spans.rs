//! A set of ranges of device memory, each of which stays for as long as its entry.

use std::sync::{Arc, Mutex};

use osc_rdma::memory::Span;

use crate::sync::lock;

#[derive(Default)]
pub(crate) struct Spans(Arc<Mutex<Vec<Span>>>);

impl Spans {
    pub(crate) fn insert(&self, span: Span) -> Entry {
        lock(&self.0).push(span);
        Entry(self.0.clone(), span)
    }

    /// Whether it has any address within these bounds.
    pub(crate) fn overlaps(&self, (low, high): (usize, usize)) -> bool {
        let overlaps =
            |span: &Span| span.start().addr() < high && low < span.start().addr() + span.len();
        lock(&self.0).iter().any(overlaps)
    }
}

pub(crate) struct Entry(Arc<Mutex<Vec<Span>>>, Span);

impl Drop for Entry {
    fn drop(&mut self) {
        let mut spans = lock(&self.0);
        if let Some(index) = spans.iter().position(|&span| span == self.1) {
            spans.swap_remove(index);
        }
    }
}
