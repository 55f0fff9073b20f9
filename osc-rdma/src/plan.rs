//! The planner: which protocol serves an operation. It is a pure function of what it is told.

use crate::{
    btl::{AtomicKind, Btl},
    operation::Action,
    reduce::{Element, Op, Reduction},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// The origin's CPU works on the target's memory in place.
    Mapped,
    /// The BTL copies between the two buffers.
    Rdma,
    /// The target's CPU applies messages, in the order sent.
    Messages,
    /// The fabric applies it, whoever the peer is.
    FabricAtomic,
}

/// What the planner knows of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) action: Action,
    pub(crate) len: usize,
    /// Whether the data is consecutive at both ends.
    pub(crate) contiguous: bool,
    /// Whether a notification has to follow the data without a round trip.
    pub(crate) notifies: bool,
}

/// What the planner knows of the way to the target.
#[derive(Clone, Copy)]
pub(crate) struct Means {
    pub(crate) mapped: bool,
    /// The size from which RDMA pays; `usize::MAX` where there is none.
    pub(crate) rdma_threshold: usize,
    pub(crate) fabric_atomics: FabricAtomics,
}

#[inline(always)]
pub(crate) fn plan(demand: Demand, means: Means) -> Protocol {
    let copies = matches!(demand.action, Action::Put | Action::Get);
    if means.fabric_atomics.serve(demand.action) {
        Protocol::FabricAtomic
    } else if means.mapped {
        Protocol::Mapped
    } else if copies && demand.contiguous && !demand.notifies && demand.len >= means.rdma_threshold
    {
        Protocol::Rdma
    } else {
        Protocol::Messages
    }
}

/// The elements whose atomic actor, in one window, is the fabric.
///
/// CPU and NIC are not atomic against each other, and MPI promises atomicity between accesses with the
/// same element. So an element goes to the fabric with all its operations, on all ranks, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FabricAtomics {
    /// One bit for each element's code.
    pub(crate) elements: u64,
    /// How many elements any one of those atomics may cover.
    pub(crate) limit: u32,
}

const _: () = assert!(Element::ALL.len() <= u64::BITS as usize);

impl FabricAtomics {
    pub(crate) const NONE: Self = Self { elements: 0, limit: u32::MAX };

    pub(crate) fn offered_by(btl: &dyn Btl) -> Self {
        let mut offer = Self::NONE;
        for element in Element::ALL.iter().copied() {
            let ops =
                Op::ALL.iter().copied().filter(|&op| Reduction::new(op, Some(element)).is_some());
            let updates = ops.clone().filter(|&op| op != Op::NoOp).map(AtomicKind::Update);
            let limit = updates
                .chain(ops.map(AtomicKind::Fetch))
                .map(|kind| btl.atomic_limit(kind, element))
                .min();
            let swaps =
                !element.is_comparable() || btl.atomic_limit(AtomicKind::CompareSwap, element) > 0;
            if let Some(limit @ 1..) = limit
                && swaps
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

    #[inline(always)]
    fn serve(self, action: Action) -> bool {
        self.elements != 0
            && action.element().is_some_and(|element| self.elements >> element.code() & 1 == 1)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const FAR: Means =
        Means { mapped: false, rdma_threshold: 1024, fabric_atomics: FabricAtomics::NONE };
    const LARGE_PUT: Demand =
        Demand { action: Action::Put, len: 1024, contiguous: true, notifies: false };

    fn sum(element: Element) -> Demand {
        Demand {
            action: Action::Accumulate(Reduction::new(Op::Sum, Some(element)).unwrap()),
            ..LARGE_PUT
        }
    }

    #[test]
    fn rdma_is_for_large_plain_copies() {
        assert_eq!(plan(LARGE_PUT, FAR), Protocol::Rdma);
        assert_eq!(plan(Demand { action: Action::Get, ..LARGE_PUT }, FAR), Protocol::Rdma);
        assert_eq!(plan(LARGE_PUT, Means { mapped: true, ..FAR }), Protocol::Mapped);
        for demand in [
            Demand { len: 1023, ..LARGE_PUT },
            Demand { contiguous: false, ..LARGE_PUT },
            Demand { notifies: true, ..LARGE_PUT },
            sum(Element::F32),
        ] {
            assert_eq!(plan(demand, FAR), Protocol::Messages);
        }
    }

    #[test]
    fn an_element_given_to_the_fabric_goes_there_even_when_mapped() {
        let fabric_atomics = FabricAtomics { elements: 1 << Element::I64.code(), limit: 1 };
        let means = Means { mapped: true, fabric_atomics, ..FAR };
        assert_eq!(plan(sum(Element::I64), means), Protocol::FabricAtomic);
        assert_eq!(plan(sum(Element::F32), means), Protocol::Mapped);
        assert_eq!(plan(LARGE_PUT, means), Protocol::Mapped);
    }
}
