//! Writes, reads and atomics.
//!
//! A transfer is cut into pieces, one operation each, and is over when the last piece is. Short operands
//! and vectors go through a bounce buffer, and longer ones are registered. Where delivery-complete cannot
//! be trusted, the last byte of a write is read back over the same rail, and every atomic fetches.
//!
//! A NIC's writes to device memory cross PCIe, and a completion or a message may pass them. A read of that
//! memory cannot. So they are always read back: at the target after a write, and here after a read.

use std::ops::Range;

use memmap2::MmapMut;
use osc_rdma::{
    btl::{Atomic, AtomicKind, BtlError, DeviceKey, Event, Offload, PeerId, RemoteSlice, Token},
    memory::Span,
    reduce::Element,
};
use slab::Slab;
use smallvec::SmallVec;

use crate::{
    aliasing,
    fabric::{Access, AtomicCall, Fault, Remote, Request},
    pool::Pool,
    queue::{Operation, Owner, Queue, Route},
    quirks::Delivery,
    registry::{ON_DEVICE, Operand, Registry},
};

/// Up to this size, copying an operand is cheaper than registering it.
const SCRATCH: usize = 6 << 10;

/// The sizes of the two kinds of bounce buffer.
pub const OFFLOAD: Offload = Offload { max_buffered: SCRATCH, max_vector: 32 << 10 };

/// The most bytes that an atomic covers. Its buffer has the operand, the value to compare with and the result.
pub const MAX_ATOMIC: usize = SCRATCH / 3;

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

/// How the bytes of a transfer lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// In one span and one range, of any length.
    Contiguous,
    /// In any number of them, within a bounce buffer's length.
    Vector,
}

/// What a transfer holds until it is over.
enum Holding {
    /// The caller's own memory.
    Memory(Operand),
    /// The same on a device, with this process as the peer from which a read is read back.
    Device(Operand, PeerId),
    /// A copy of it, which is unmapped after its release.
    Copy(Operand, MmapMut),
    /// A bounce buffer, whose bytes from `offset` go to `results` in the end.
    Bounce { buffer: Operand, offset: usize, results: SmallVec<[Span; 1]> },
}

struct Transfer {
    token: Token,
    what: &'static str,
    holding: Holding,
    delivery: Delivery,
    pieces: usize,
    failure: Option<Fault>,
}

/// The transfers under way. They must outlive the queue's endpoints.
pub struct Transfers {
    active: Slab<Transfer>,
    /// The bounce buffers: short ones, and long ones if the NIC does the work.
    scratch: Pool,
    vectors: Option<Pool>,
    delivery: Delivery,
    /// Where the bytes that are read back go.
    sink: Operand,
    max_piece: usize,
    /// See [`aliasing`].
    rotates_reads: bool,
}

impl Transfers {
    /// Prepares for a provider that takes `max_piece` bytes at once.
    pub fn new(
        queue: &Queue,
        registry: &mut Registry,
        max_piece: usize,
        delivery: Delivery,
        is_offloaded: bool,
        rotates_reads: bool,
    ) -> Result<Self, BtlError> {
        let mut scratch = Pool::new(SCRATCH, registry, queue.rails())?;
        let sink = scratch.take(registry, queue.rails())?.part(0, 1);
        let vectors = is_offloaded.then(|| Pool::new(OFFLOAD.max_vector, registry, queue.rails()));
        let vectors = vectors.transpose()?;
        Ok(Self { active: Slab::new(), scratch, vectors, delivery, sink, max_piece, rotates_reads })
    }

    /// Whether all are over.
    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    /// Whether the NIC carries them out.
    pub fn is_offloaded(&self) -> bool {
        self.vectors.is_some()
    }

    fn pool(&mut self, len: usize) -> Option<&mut Pool> {
        [Some(&mut self.scratch), self.vectors.as_mut()]
            .into_iter()
            .flatten()
            .find(|pool| len <= pool.size())
    }

    /// Starts a write or a read. Each range of a vector is an operation of its own, since no NIC's
    /// provider takes more than one.
    ///
    /// # Safety
    /// `memory` must stay readable, and for a read writable, until the transfer's event.
    pub unsafe fn copy(
        &mut self,
        queue: &mut Queue,
        registry: &mut Registry,
        (direction, shape): (Direction, Shape),
        memory: &[Span],
        targets: &[RemoteSlice],
        token: Token,
    ) -> Result<(), BtlError> {
        let len = memory.iter().map(|span| span.len()).sum();
        let remote_len: usize = targets.iter().map(RemoteSlice::len).sum();
        if len != remote_len || len == 0 {
            let cause = format!("{len} local bytes do not match {remote_len} remote");
            return Err(BtlError::Failed(cause));
        }
        let access =
            if direction == Direction::Write { Access::Source } else { Access::Destination };
        let is_short = len <= SCRATCH && (registry.registers_operands() || self.is_offloaded());
        let (operand, holding) = if shape == Shape::Vector || is_short {
            let too_long = || BtlError::Unsupported(format!("a vector cannot have {len} bytes"));
            let buffer = self.pool(len).ok_or_else(too_long)?.take(registry, queue.rails())?;
            let mut results = SmallVec::new();
            match direction {
                Direction::Read => results.extend_from_slice(memory),
                Direction::Write => {
                    for (span, packed) in packed(memory, buffer, 0) {
                        // SAFETY: the caller vouches for `memory`, and the buffer is ours.
                        unsafe { packed.copy_from_nonoverlapping(span.start(), span.len()) };
                    }
                }
            }
            (buffer, Holding::Bounce { buffer, offset: 0, results })
        } else {
            // SAFETY: the caller vouches for `memory`.
            unsafe { hold(queue, registry, memory[0], access) }?
        };
        // SAFETY: the caller vouches for `memory`.
        unsafe { self.start(queue, registry, direction, (operand, holding), targets, token) };
        Ok(())
    }

    /// As [`copy`](Self::copy), for device memory that `key` covers. This process is the peer `itself`.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn copy_device(
        &mut self,
        queue: &mut Queue,
        registry: &mut Registry,
        (direction, itself): (Direction, PeerId),
        (memory, key): (Span, &DeviceKey),
        target: RemoteSlice,
        token: Token,
    ) {
        assert_eq!(memory.len(), target.len());
        let operand = registry.acquire_device(memory, key);
        let held = (operand, Holding::Device(operand, itself));
        // SAFETY: the caller vouches for `memory`.
        unsafe { self.start(queue, registry, direction, held, &[target], token) };
    }

    /// # Safety
    /// The operand must have the targets' bytes for as long as it is held.
    unsafe fn start(
        &mut self,
        queue: &mut Queue,
        registry: &Registry,
        direction: Direction,
        (operand, holding): (Operand, Holding),
        targets: &[RemoteSlice],
        token: Token,
    ) {
        let what = if direction == Direction::Write { "write" } else { "read" };
        let delivery = match self.delivery {
            Delivery::Complete if targets[0].address() & ON_DEVICE != 0 => Delivery::LaterRead,
            delivery => delivery,
        };
        let transfer = Transfer { token, what, holding, delivery, pieces: 0, failure: None };
        let index = self.active.insert(transfer);
        let (owner, mut position) = (Owner::Transfer(index), 0);
        let mut last_pieces = SmallVec::<[Operation; 1]>::new();
        for &target in targets {
            let rails = queue.rails_to(target.peer());
            for (rail, bytes) in pieces(target.len(), rails, self.max_piece) {
                let (route, remote) = locate(registry, target, rail, bytes.start);
                let request = match direction {
                    Direction::Write => Request::Write(remote),
                    Direction::Read if self.rotates_reads => {
                        let address = target.address() + bytes.start as u64;
                        Request::Read(remote, aliasing::head_of_read(address, bytes.len()))
                    }
                    Direction::Read => Request::Read(remote, 0),
                };
                let part = operand.part(position + bytes.start, bytes.len());
                let piece =
                    Operation { route, request, local: registry.on_rail(part, rail), owner };
                self.active[index].pieces += 1;
                // SAFETY: the transfer holds the operand until its last piece has ended.
                unsafe { queue.submit(piece) };
                if delivery == Delivery::OrderedRead {
                    last_pieces.retain(|earlier| earlier.route != route);
                    last_pieces.push(piece);
                }
            }
            position += target.len();
        }
        for piece in last_pieces {
            self.active[index].pieces += usize::from(self.read_back(queue, registry, piece));
        }
    }

    /// Reads the last byte of a piece, if that is a write.
    fn read_back(&self, queue: &mut Queue, registry: &Registry, piece: Operation) -> bool {
        let Request::Write(start) = piece.request else { return false };
        let last = Remote { address: start.address + piece.local.span.len() as u64 - 1, ..start };
        self.read_to_sink(queue, registry, last, piece);
        true
    }

    /// Reads the last byte of a piece of the transfer `index`, if that has just filled device memory.
    fn read_back_here(
        &self,
        queue: &mut Queue,
        registry: &Registry,
        index: usize,
        piece: Operation,
    ) -> bool {
        let (Holding::Device(operand, itself), Request::Read(..), false) =
            (&self.active[index].holding, piece.request, piece.local.span == self.sink.span)
        else {
            return false;
        };
        let route = Route { peer: Some(*itself), ..piece.route };
        let last = registry.last_byte(*operand, piece.local.span, route.rail);
        self.read_to_sink(queue, registry, last, Operation { route, ..piece });
        true
    }

    fn read_to_sink(&self, queue: &mut Queue, registry: &Registry, byte: Remote, piece: Operation) {
        let local = registry.on_rail(self.sink, piece.route.rail);
        // SAFETY: the sink is never given back, and never read.
        unsafe { queue.submit(Operation { request: Request::Read(byte, 0), local, ..piece }) };
    }

    fn atomic_call(&self, kind: AtomicKind, element: Element) -> Option<AtomicCall> {
        match kind {
            AtomicKind::Update(op) if self.delivery != Delivery::Complete => {
                AtomicCall::new(kind, element).and(AtomicCall::new(AtomicKind::Fetch(op), element))
            }
            _ => AtomicCall::new(kind, element),
        }
    }

    /// How many elements an atomic may cover, on an endpoint that has atomics.
    pub fn atomic_limit(&self, queue: &Queue, kind: AtomicKind, element: Element) -> usize {
        self.atomic_call(kind, element).map_or(0, |call| {
            queue.rails()[0].atomic_limit(call).min(MAX_ATOMIC / call.element_size)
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
            len <= MAX_ATOMIC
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
        let results = SmallVec::from_iter(Some(result).filter(|result| !result.is_empty()));
        let holding = Holding::Bounce { buffer, offset: 2 * len, results };
        let (what, delivery) = ("atomic", self.delivery);
        let transfer = Transfer { token, what, holding, delivery, pieces: 1, failure: None };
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
        let is_read_later = self.active[index].delivery == Delivery::LaterRead;
        if outcome.is_ok()
            && (is_read_later && self.read_back(queue, registry, piece)
                || self.read_back_here(queue, registry, index, piece))
        {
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
            Holding::Memory(operand) | Holding::Device(operand, _) => registry.release(operand),
            Holding::Copy(operand, _copy) => registry.release(operand),
            Holding::Bounce { buffer, offset, results } => {
                for (result, fetched) in packed(&results, buffer, offset) {
                    if failure.is_none() {
                        // SAFETY: whoever started the transfer vouched for `result` until this event.
                        unsafe { result.start().copy_from_nonoverlapping(fetched, result.len()) };
                    }
                }
                self.pool(buffer.span.len()).expect("a buffer has its pool").give(buffer);
            }
        }
        let error = failure
            .map(|fault| BtlError::Failed(format!("a fabric {what} failed: {}", fault.text)));
        Some(Event::Transferred(token, error.map_or(Ok(()), Err)))
    }
}

/// Makes an operand of the caller's memory, or of a copy if the provider refuses it for being read-only.
///
/// # Safety
/// `memory` must allow `access` for as long as it is held.
unsafe fn hold(
    queue: &Queue,
    registry: &mut Registry,
    memory: Span,
    access: Access,
) -> Result<(Operand, Holding), BtlError> {
    // SAFETY: the caller vouches for `memory`.
    match unsafe { registry.acquire_origin(queue.rails(), memory, access) } {
        Err(BtlError::Unsupported(_)) if access == Access::Source => {}
        outcome => return outcome.map(|operand| (operand, Holding::Memory(operand))),
    }
    let mut copy = MmapMut::map_anon(memory.len())
        .map_err(|error| BtlError::Unregistered(format!("cannot copy read-only data: {error}")))?;
    let span = Span::new(copy.as_mut_ptr(), copy.len());
    // SAFETY: the copy is as long as `memory`, and is held with the operand.
    let operand = unsafe {
        span.start().copy_from_nonoverlapping(memory.start(), memory.len());
        registry.acquire(queue.rails(), span, access)
    }?;
    Ok((operand, Holding::Copy(operand, copy)))
}

/// Each span, with where its bytes lie when all are packed into `buffer` from `offset` on.
fn packed(spans: &[Span], buffer: Operand, offset: usize) -> impl Iterator<Item = (Span, *mut u8)> {
    spans.iter().scan(offset, move |next, &span| {
        let offset = std::mem::replace(next, *next + span.len());
        Some((span, buffer.part(offset, span.len()).span.start()))
    })
}

/// The route and the remote address, on `rail`, of the byte at `offset` in `target`.
fn locate(registry: &Registry, target: RemoteSlice, rail: usize, offset: usize) -> (Route, Remote) {
    let key = registry.keys().unpack(target.key(), rail);
    (
        Route { peer: Some(target.peer()), rail },
        Remote { address: (target.address() & !ON_DEVICE) + offset as u64, key },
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
