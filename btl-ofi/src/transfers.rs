//! Writes, reads and atomics.
//!
//! A transfer is cut into pieces, one operation each, and is over when the last piece is. Where
//! delivery-complete cannot be trusted, a piece of a write ends only when its last byte has been read
//! back over the same rail, and every atomic fetches.

use std::ops::Range;

use osc_rdma::{
    btl::{Atomic, AtomicKind, BtlError, Event, RemoteSlice, Token},
    memory::Span,
    reduce::Element,
};
use slab::Slab;

use crate::{
    fabric::{Access, AtomicCall, Fault, Remote, Request},
    pool::Pool,
    queue::{Operation, Owner, Queue, Route},
    registry::{Operand, Registry},
};

/// Up to this size, copying an operand is cheaper than registering it.
const SCRATCH: usize = 6 << 10;

/// The shortest stripe for which another rail is used.
const MIN_STRIPE: usize = 64 << 10;

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the peer.
    Write,
    /// From the peer.
    Read,
}

/// What a transfer holds until it is over.
enum Holding {
    /// The caller's own memory.
    Memory(Operand),
    /// A scratch buffer, whose bytes from `offset` go to `result` in the end.
    Scratch { buffer: Operand, offset: usize, result: Span },
}

struct Transfer {
    token: Token,
    what: &'static str,
    holding: Holding,
    pieces: usize,
    failure: Option<Fault>,
}

/// The transfers under way. They must outlive the queue's endpoints.
pub struct Transfers {
    active: Slab<Transfer>,
    scratch: Pool,
    /// Where the bytes that are read back go. `None` if delivery-complete is trusted.
    sink: Option<Operand>,
    max_piece: usize,
}

impl Transfers {
    /// Prepares for a provider that takes `max_piece` bytes at once.
    pub fn new(
        queue: &Queue,
        registry: &mut Registry,
        max_piece: usize,
        delivers: bool,
    ) -> Result<Self, BtlError> {
        let mut scratch = Pool::new(SCRATCH, registry, queue.rails())?;
        let sink = (!delivers).then(|| scratch.take(registry, queue.rails())).transpose()?;
        Ok(Self { active: Slab::new(), scratch, sink, max_piece })
    }

    /// Whether all are over.
    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    /// Starts a write or a read.
    ///
    /// # Safety
    /// `memory` must stay readable, and for a read writable, until the transfer's event.
    pub unsafe fn copy(
        &mut self,
        queue: &mut Queue,
        registry: &mut Registry,
        direction: Direction,
        memory: Span,
        target: RemoteSlice,
        token: Token,
    ) -> Result<(), BtlError> {
        let len = target.len();
        if memory.len() != len {
            return Err(BtlError::Failed(format!(
                "{} local bytes do not match {len} remote",
                memory.len()
            )));
        }
        let (what, access, request): (_, _, fn(Remote) -> Request) = match direction {
            Direction::Write => ("write", Access::Source, Request::Write),
            Direction::Read => ("read", Access::Destination, Request::Read),
        };
        let (operand, holding) = if registry.registers_operands() && len <= SCRATCH {
            let buffer = self.scratch.take(registry, queue.rails())?;
            let result = if direction == Direction::Read { memory } else { Span::EMPTY };
            if direction == Direction::Write {
                // SAFETY: the caller vouches for `memory`, and the buffer is long enough.
                unsafe { buffer.span.start().copy_from_nonoverlapping(memory.start(), len) };
            }
            (buffer, Holding::Scratch { buffer, offset: 0, result })
        } else {
            // SAFETY: the caller vouches for `memory`.
            let operand = unsafe { registry.acquire(queue.rails(), memory, access) }?;
            (operand, Holding::Memory(operand))
        };
        let index = self.active.insert(Transfer { token, what, holding, pieces: 0, failure: None });
        for (rail, bytes) in pieces(len, queue.rails_to(target.peer()), self.max_piece) {
            self.active[index].pieces += 1;
            let (route, remote) = locate(registry, target, rail, bytes.start);
            let local = registry.on_rail(operand.part(bytes.start, bytes.len()), rail);
            let owner = Owner::Transfer(index);
            // SAFETY: the transfer holds the operand until its last piece has ended.
            unsafe { queue.submit(Operation { route, request: request(remote), local, owner }) };
        }
        Ok(())
    }

    fn atomic_call(&self, kind: AtomicKind, element: Element) -> Option<AtomicCall> {
        match kind {
            AtomicKind::Update(op) if self.sink.is_some() => {
                AtomicCall::new(kind, element).and(AtomicCall::new(AtomicKind::Fetch(op), element))
            }
            _ => AtomicCall::new(kind, element),
        }
    }

    /// How many elements an atomic may cover, on an endpoint that has atomics.
    pub fn atomic_limit(&self, queue: &Queue, kind: AtomicKind, element: Element) -> usize {
        self.atomic_call(kind, element).map_or(0, |call| {
            queue.rails()[0].atomic_limit(call).min(SCRATCH / 3 / call.element_size)
        })
    }

    /// Starts an atomic. All take the first rail, since two NICs are not atomic against each other.
    ///
    /// # Safety
    /// `atomic.result` must stay writable until the transfer's event.
    pub unsafe fn atomic(
        &mut self,
        queue: &mut Queue,
        registry: &mut Registry,
        atomic: Atomic<'_>,
        token: Token,
    ) -> Result<(), BtlError> {
        let Atomic { kind, element, target, operand, compare, result } = atomic;
        let len = target.len();
        let fits = |call: &AtomicCall| {
            let lengths = [operand.len(), compare.len(), result.len()];
            len <= SCRATCH / 3
                && len.is_multiple_of(call.element_size)
                && lengths.iter().all(|&other| other == 0 || other == len)
        };
        let call = self.atomic_call(kind, element).filter(fits).ok_or_else(|| {
            BtlError::Unsupported(format!("the fabric has no such atomic on {len} bytes"))
        })?;
        let buffer = self.scratch.take(registry, queue.rails())?;
        for (offset, bytes) in [(0, operand), (len, compare)] {
            // SAFETY: each is at most `len` bytes, and the buffer has three times that.
            unsafe {
                buffer
                    .span
                    .start()
                    .add(offset)
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            };
        }
        let holding = Holding::Scratch { buffer, offset: 2 * len, result };
        let transfer = Transfer { token, what: "atomic", holding, pieces: 1, failure: None };
        let owner = Owner::Transfer(self.active.insert(transfer));
        let (route, remote) = locate(registry, target, 0, 0);
        let local = registry.on_rail(buffer.part(0, 3 * len), 0);
        // SAFETY: the transfer holds the buffer until the operation has ended.
        unsafe {
            queue.submit(Operation { route, request: Request::Atomic(remote, call), local, owner })
        };
        Ok(())
    }

    /// Handles the end of a piece of the transfer `index`.
    pub fn piece_ended(
        &mut self,
        queue: &mut Queue,
        registry: &mut Registry,
        index: usize,
        piece: Operation,
        outcome: Result<usize, Fault>,
    ) -> Option<Event> {
        if let (Request::Write(start), Some(sink), Ok(_)) = (piece.request, self.sink, &outcome) {
            let last =
                Remote { address: start.address + piece.local.span.len() as u64 - 1, ..start };
            let local = registry.on_rail(sink.part(0, 1), piece.route.rail);
            // SAFETY: the sink is never given back, and never read.
            unsafe { queue.submit(Operation { request: Request::Read(last), local, ..piece }) };
            return None;
        }
        let transfer = &mut self.active[index];
        transfer.failure = transfer.failure.take().or(outcome.err());
        transfer.pieces -= 1;
        if transfer.pieces > 0 {
            return None;
        }
        let Transfer { token, what, holding, failure, .. } = self.active.remove(index);
        match holding {
            Holding::Memory(operand) => registry.release(operand),
            Holding::Scratch { buffer, offset, result } => {
                if failure.is_none() && !result.is_empty() {
                    let fetched = buffer.part(offset, result.len()).span;
                    // SAFETY: whoever started the transfer vouched for `result` until this event.
                    unsafe {
                        result.start().copy_from_nonoverlapping(fetched.start(), result.len())
                    };
                }
                self.scratch.give(buffer);
            }
        }
        let error = failure
            .map(|fault| BtlError::Failed(format!("a fabric {what} failed: {}", fault.text)));
        Some(Event::Transferred(token, error.map_or(Ok(()), Err)))
    }
}

/// The route and the remote address, on `rail`, of the byte at `offset` in `target`.
fn locate(registry: &Registry, target: RemoteSlice, rail: usize, offset: usize) -> (Route, Remote) {
    let key = registry.keys().unpack(target.key(), rail);
    (
        Route { peer: Some(target.peer()), rail },
        Remote { address: target.address() + offset as u64, key },
    )
}

/// Cuts `len` bytes into pieces of at most `max_piece`, and stripes them over the rails.
fn pieces(
    len: usize,
    rails: usize,
    max_piece: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let rails = (len / MIN_STRIPE).clamp(1, rails);
    let step = len.div_ceil(rails).next_multiple_of(4096).min(max_piece);
    let starts = (0..len).step_by(step).enumerate();
    starts.map(move |(number, start)| (number % rails, start..len.min(start + step)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_a_transfer_once_within_the_providers_limit() {
        for len in [1, 4097, 2 * MIN_STRIPE - 1, 1_000_003, 5 << 30] {
            for (rails, max_piece) in [(1, 1 << 30), (2, 100_000), (3, usize::MAX)] {
                let end = pieces(len, rails, max_piece).fold(0, |next, (rail, bytes)| {
                    assert!(rail < rails && bytes.start == next);
                    assert!((1..=max_piece).contains(&bytes.len()));
                    bytes.end
                });
                assert_eq!(end, len);
            }
        }
    }

    #[test]
    fn only_long_transfers_are_striped() {
        let cut = |len| pieces(len, 2, usize::MAX).collect::<Vec<_>>();
        assert_eq!(cut(MIN_STRIPE), [(0, 0..MIN_STRIPE)]);
        assert_eq!(cut(2 << 20), [(0, 0..1 << 20), (1, 1 << 20..2 << 20)]);
    }
}
