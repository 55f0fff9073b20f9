//! Which accumulates of a window go to the NIC.

use crate::{
    btl::{AtomicKind, Btl},
    operation::Action,
    reduce::{Element, Op, Reduction},
};

/// The elements that the NIC applies atomics to, in one window.
///
/// CPU and NIC are not atomic against each other, and MPI promises atomicity between accesses with the
/// same element. So an element goes to the NIC with all its operations, on all ranks, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NicAtomics {
    /// One bit for each element's code.
    pub(crate) elements: u64,
    /// How many elements any one of those atomics may cover.
    pub(crate) limit: u32,
}

const _: () = assert!(Element::ALL.len() <= u64::BITS as usize);

impl NicAtomics {
    pub(crate) const NONE: Self = Self { elements: 0, limit: u32::MAX };

    pub(crate) fn offered_by(btl: &dyn Btl) -> Self {
        let mut offer = Self::NONE;
        for element in Element::ALL {
            let ops = Op::ALL.into_iter().filter(|&op| Reduction::new(op, Some(element)).is_some());
            let updates = ops.clone().filter(|&op| op != Op::NoOp).map(AtomicKind::Update);
            let kinds = updates.chain(ops.map(AtomicKind::Fetch));
            let limits: Vec<_> = kinds.map(|kind| btl.atomic_limit(kind, element)).collect();
            let native = || limits.iter().copied().filter(|&limit| limit > 0);
            let swaps = |element| btl.atomic_limit(AtomicKind::CompareSwap, element) > 0;
            // A loop of compare-and-swap is slower than a message, so it should be the exception.
            let has_all = native().count() == limits.len()
                || 2 * native().count() > limits.len()
                    && Element::unsigned_of_size(element.size()).is_some_and(swaps);
            if let Some(limit) = native().min()
                && has_all
                && (!element.is_comparable() || swaps(element))
            {
                offer.elements |= 1 << element.code();
                offer.limit = offer.limit.min(limit.try_into().unwrap_or(u32::MAX));
            }
        }
        offer
    }

    /// What two ranks can both do.
    pub(crate) fn intersect(self, other: Self) -> Self {
        Self { elements: self.elements & other.elements, limit: self.limit.min(other.limit) }
    }

    #[inline]
    pub(crate) fn has(self, element: Element) -> bool {
        self.elements >> element.code() & 1 == 1
    }

    #[inline]
    pub(crate) fn serve(self, action: Action) -> bool {
        self.elements != 0 && action.element().is_some_and(|element| self.has(element))
    }
}
