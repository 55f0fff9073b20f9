//! Accumulates that the fabric applies, on every peer alike through that peer's own registration.

use smallvec::SmallVec;

use super::Window;
use crate::{
    Error, Result,
    btl::{Atomic, AtomicKind},
    exchange::{Depth, Outgoing},
    memory::Span,
    operation::{Action, Operand, Operation, Place},
};

/// An accumulate may take this many atomics, or one for every so many elements.
const FEW: usize = 16;

/// The ranges of the window, as offset and length, that one atomic each covers.
fn pieces(place: Place<'_>, len: usize, most: usize) -> impl Iterator<Item = (u64, usize)> {
    let whole = place.shape.is_none().then_some((0, len));
    let blocks =
        place.shape.into_iter().flat_map(move |(layout, count)| layout.blocks(count, 0, len));
    whole.into_iter().chain(blocks).flat_map(move |(start, len)| {
        let start = place.offset.wrapping_add_signed(start as i64);
        (0..len).step_by(most).map(move |skipped| (start + skipped as u64, most.min(len - skipped)))
    })
}

impl Window {
    /// # Safety
    /// The operands must be valid for the operation until it is locally complete.
    #[inline(never)]
    pub(super) unsafe fn by_fabric_atomics(
        &self,
        rank: usize,
        outgoing: Outgoing<'_>,
    ) -> Result<()> {
        let Outgoing { operation: Operation { action, origin, result, len }, place, notify } =
            outgoing;
        let (kind, element) = match (action, action.element()) {
            (Action::Accumulate(reduction), Some(element)) => {
                (AtomicKind::Update(reduction.op()), element)
            }
            (Action::GetAccumulate(reduction), Some(element)) => {
                (AtomicKind::Fetch(reduction.op()), element)
            }
            (Action::CompareSwap(element), _) => (AtomicKind::CompareSwap, element),
            _ => unreachable!("the planner gives the fabric only actions on an element"),
        };
        let most = self.fabric_atomics.limit as usize * element.size();
        let (elements, count) = (len / element.size(), pieces(place, len, most).count());
        if count > FEW.max(elements / FEW) {
            return Err(Error::NotIntrinsic { target: rank, elements, pieces: count });
        }

        // A fabric need not keep atomics in order, and MPI must.
        self.reach(rank, Depth::Transfers)?;
        let registry = self.wiring.fabric();
        let mut landing =
            vec![0; if action.fetches() && result.run(len).is_none() { len } else { 0 }];
        let fetched = if landing.is_empty() { result } else { Operand::Run(landing.as_mut_ptr()) };
        let mut position = 0;
        let posted = pieces(place, len, most).try_for_each(|(offset, len)| {
            let mut supplied = SmallVec::<[u8; 64]>::from_elem(0, action.operand_len(len));
            // SAFETY: `supplied` is as long as this piece's operand, which the caller vouches for.
            unsafe {
                Operand::Run(supplied.as_mut_ptr()).copy_from(origin.skip(position), supplied.len())
            };
            let (operand, compare) = supplied.split_at(supplied.len().min(len));
            let result =
                fetched.skip(position).run(len).filter(|_| action.fetches()).unwrap_or(Span::EMPTY);
            position += len;
            let target = registry.regions[rank]
                .slice(offset, len)
                .ok_or(Error::Malformed { target: rank })?;
            let atomic = Atomic { kind, element, target, operand, compare, result };
            // SAFETY: the result is the caller's, or `landing`, which outlives the transfer.
            self.transfer(rank, registry.lane, |btl, token| unsafe { btl.atomic(atomic, token) })?
        });
        if !landing.is_empty() {
            if let Err(error) = self.reach(rank, Depth::Transfers) {
                // The fabric may yet write there.
                landing.leak();
                return Err(error);
            }
            // SAFETY: `landing` is as long as the result, which the caller vouches for.
            unsafe { result.copy_from(fetched, len) };
        }
        posted?;
        self.engine().with(|exchange| exchange.network.lane(registry.lane).counts.add(len));
        notify.map_or(Ok(()), |counter| self.notify(rank, counter))
    }
}
