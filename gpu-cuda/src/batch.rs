//! The pieces that share a launch or a post. They run side by side, so no two may need an order.

#![forbid(unsafe_code)]

use crate::piece::{Arithmetic, Piece};

#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) pieces: Vec<Piece>,
    /// The bounds of each accumulate's target, and of all of them. MPI orders no other operations.
    accumulates: Vec<(usize, usize)>,
    bounds: Option<(usize, usize)>,
    /// What all of those accumulates do, if their order does not matter.
    commuting: Option<Arithmetic>,
}

/// What decides whether an accumulate has to follow others.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    bounds: (usize, usize),
    commuting: Option<Arithmetic>,
}

impl Access {
    pub(crate) fn new(pieces: &[Piece], arithmetic: Arithmetic, fetches: bool) -> Self {
        let commutes = !fetches && arithmetic.commutes() && pieces.iter().all(Piece::is_aligned);
        let bounds = pieces.iter().map(Piece::bounds).fold((usize::MAX, 0), join);
        Self { bounds, commuting: commutes.then_some(arithmetic) }
    }
}

fn join(a: (usize, usize), b: (usize, usize)) -> (usize, usize) {
    (a.0.min(b.0), a.1.max(b.1))
}

impl Batch {
    pub(crate) const MAX_PIECES: usize = 1024;

    pub(crate) fn is_full(&self) -> bool {
        self.pieces.len() == Self::MAX_PIECES || self.pieces.first().is_some_and(Piece::is_large)
    }

    /// Whether an accumulate has to wait for a later batch.
    pub(crate) fn conflicts_with(&self, Access { bounds: (low, high), commuting }: Access) -> bool {
        let overlaps = |&(start, end): &(usize, usize)| start < high && low < end;
        (commuting.is_none() || commuting != self.commuting)
            && self.bounds.as_ref().is_some_and(overlaps)
            && self.accumulates.iter().any(overlaps)
    }

    pub(crate) fn note(&mut self, Access { bounds, commuting }: Access) {
        self.commuting = commuting.filter(|_| self.bounds.is_none() || commuting == self.commuting);
        self.bounds = Some(self.bounds.map_or(bounds, |all| join(all, bounds)));
        self.accumulates.push(bounds);
    }

    pub(crate) fn clear(&mut self) {
        self.pieces.clear();
        self.accumulates.clear();
        (self.bounds, self.commuting) = (None, None);
    }
}
