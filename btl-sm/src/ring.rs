//! A message ring in shared memory, with many senders and one receiver.
//!
//! One ring for each receiver, rather than for each pair, keeps both the memory and the cost of an idle
//! poll the same for any number of peers.
//!
//! # Protocol
//!
//! Positions count up for ever. Position `p` owns slot `p % SLOTS`, which is one cache line, and the
//! cell of the same index. A short message lies in its slot, behind the header. A longer one lies in
//! consecutive cells, takes a position for each, and runs on into an overhang instead of wrapping.
//!
//! 1. A sender claims positions by advancing `tail`, never to more than `SLOTS` beyond `head`.
//! 2. It writes the message, and then its first slot's header: the lap and the length (release).
//! 3. The receiver polls the header at its position until that shows the current lap (acquire). Headers
//!    never hold payload, so nothing needs clearing.
//! 4. When it is done with the bytes, it stores its position in `head` (release).
//!
//! A sender reads `head` (acquire) only when the value that it remembers leaves no room, and the polling
//! receiver never reads `tail`. So between two processes a short message moves one cache line.

use std::{
    cell::UnsafeCell,
    mem::MaybeUninit,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use osc_rdma::memory::Span;

use crate::sync::AtomicU64;

/// The longest message: a round payload, and room for the engine's headers.
pub(crate) const MAX_MESSAGE: usize = 16 * 1024 + 128;
/// The longest message that shares a cache line with its header.
pub(crate) const MAX_INLINE: usize = 56;
/// The bytes of a longer message that one position holds.
pub(crate) const CELL: usize = 512;

/// A header has the length in its low bits, and above them the lap, counted from one.
const LEN_BITS: u32 = 16;
const _: () = assert!(MAX_MESSAGE < 1 << LEN_BITS);

type Bytes<const N: usize> = MaybeUninit<[u8; N]>;

/// Processors fetch cache lines in pairs, so each counter has a pair to itself.
#[repr(C, align(128))]
struct Counter(AtomicU64);

#[repr(C, align(64))]
struct Slot {
    header: AtomicU64,
    inline: UnsafeCell<Bytes<MAX_INLINE>>,
}

#[repr(C, align(128))]
struct Cells<const SLOTS: usize> {
    cells: [Bytes<CELL>; SLOTS],
    overhang: Bytes<MAX_MESSAGE>,
}

/// The shared part of a ring. Any bytes are a valid, if useless, value.
#[repr(C)]
pub(crate) struct Ring<const SLOTS: usize> {
    tail: Counter,
    head: Counter,
    slots: [Slot; SLOTS],
    bulk: UnsafeCell<Cells<SLOTS>>,
}

// SAFETY: the ring itself touches only atomics. The protocol gives payload bytes one user at a time.
unsafe impl<const SLOTS: usize> Sync for Ring<SLOTS> {}

impl<const SLOTS: usize> Ring<SLOTS> {
    /// Makes an empty ring at `place`, without touching the pages of its cells.
    ///
    /// # Safety
    /// `place` must be aligned, writable, and in nobody's use.
    pub unsafe fn init(place: *mut Self) {
        // SAFETY: these are fields of `place`, and all others may stay uninitialised.
        unsafe {
            (&raw mut (*place).tail).write(Counter(AtomicU64::new(0)));
            (&raw mut (*place).head).write(Counter(AtomicU64::new(0)));
            for index in 0..SLOTS {
                (&raw mut (*place).slots[index].header).write(AtomicU64::new(0));
            }
        }
    }

    /// Whether the receiver has a message to take or to release. Any thread may ask.
    #[inline]
    pub fn has_message(&self) -> bool {
        self.sent_len(self.head.0.load(Relaxed)).is_some()
    }

    /// Whether every message that was claimed has been released.
    pub fn is_empty(&self) -> bool {
        self.tail.0.load(Relaxed) == self.head.0.load(Relaxed)
    }

    #[inline]
    fn index(position: u64) -> usize {
        (position % SLOTS as u64) as usize
    }

    /// The header of a message at `position`, but for its length.
    #[inline]
    fn stamp(position: u64) -> u64 {
        (position / SLOTS as u64 + 1) << LEN_BITS
    }

    /// The length that the header at `position` states, once its message has been sent.
    #[inline]
    fn sent_len(&self, position: u64) -> Option<usize> {
        let len = self.slots[Self::index(position)].header.load(Acquire) ^ Self::stamp(position);
        (len < 1 << LEN_BITS).then_some(len as usize)
    }

    /// Where a message lies. It is inside the ring for any position and any `len <= MAX_MESSAGE`.
    #[inline]
    fn payload(&self, position: u64, len: usize) -> Span {
        let index = Self::index(position);
        let start = if len <= MAX_INLINE {
            self.slots[index].inline.get().cast()
        } else {
            self.bulk.get().cast::<u8>().wrapping_add(index * CELL)
        };
        Span::new(start, len)
    }
}

/// How many positions a message takes.
#[inline]
fn positions(len: usize) -> u64 {
    len.div_ceil(CELL) as u64
}

/// What one sender remembers of one ring.
#[derive(Default)]
pub(crate) struct Sender {
    known_head: u64,
}

/// Room for one message. The receiver gets no further until it is sent.
#[must_use]
pub(crate) struct Claim {
    position: u64,
    len: usize,
}

impl Sender {
    /// Claims room for `0 < len <= MAX_MESSAGE` bytes and says where to write them, unless it is full.
    #[inline]
    pub fn claim<const SLOTS: usize>(
        &mut self,
        ring: &Ring<SLOTS>,
        len: usize,
    ) -> Option<(Claim, Span)> {
        assert!((1..=MAX_MESSAGE).contains(&len), "no message has {len} bytes");
        let advance = |tail: u64| {
            let end = tail.wrapping_add(positions(len));
            let needed_head = end.saturating_sub(SLOTS as u64);
            if self.known_head < needed_head {
                self.known_head = ring.head.0.load(Acquire);
            }
            (self.known_head >= needed_head).then_some(end)
        };
        let position = ring.tail.0.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some((Claim { position, len }, ring.payload(position, len)))
    }
}

impl Claim {
    /// Hands the written message to the receiver.
    #[inline]
    pub fn send<const SLOTS: usize>(self, ring: &Ring<SLOTS>) {
        let header = Ring::<SLOTS>::stamp(self.position) | self.len as u64;
        ring.slots[Ring::<SLOTS>::index(self.position)].header.store(header, Release);
    }
}

/// A header stated this impossible length, so the next message cannot be found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct BadLength(pub usize);

/// The receiving end of one ring.
#[derive(Default)]
pub(crate) struct Receiver {
    position: u64,
    released: u64,
}

impl Receiver {
    /// Releases the last message, and takes the next if it has been sent.
    #[inline]
    pub fn receive<const SLOTS: usize>(
        &mut self,
        ring: &Ring<SLOTS>,
    ) -> Result<Option<Span>, BadLength> {
        self.release(ring);
        let Some(len) = ring.sent_len(self.position) else { return Ok(None) };
        if !(1..=MAX_MESSAGE).contains(&len) {
            return Err(BadLength(len));
        }
        let message = ring.payload(self.position, len);
        self.position += positions(len);
        Ok(Some(message))
    }

    /// Gives the room of the last message back to the senders.
    #[inline]
    pub fn release<const SLOTS: usize>(&mut self, ring: &Ring<SLOTS>) {
        if self.released != self.position {
            self.released = self.position;
            ring.head.0.store(self.position, Release);
        }
    }
}
