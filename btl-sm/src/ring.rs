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
//! A sender reads `head` (acquire) only when the limit that it remembers leaves no room, and the polling
//! receiver never reads `tail`. So between two processes a short message moves one cache line.
//!
//! # Senders that stop
//!
//! A sender may be stopped or killed anywhere between steps 1 and 2. Others must not wait for it.
//!
//! 5. Each sender ends by storing the end of its claim in `sent`, which shares the line of `tail`. A
//!    sender whose claim does not start at `sent` may be overtaking an unsent one. Once it has sent, it
//!    raises `overtaker` to its own position (release).
//! 6. The receiver steps over unsent positions below `overtaker` (acquire). They are now *late*, and it
//!    polls their headers too. It sets `overtaker` back to zero when it is idle and none is late.
//! 7. The slot and cell of a late position are still its sender's, so the same index is *blocked* on the
//!    next lap. Only the receiver changes an index's bit in `blocked`, and only just before `head`
//!    passes that index. So all agree on it for every position that can still be claimed.
//! 8. Anyone moves `tail` past a blocked position. A sender whose message does not fit in front of one
//!    claims the gap, and sends it as padding.
//!
//! Stopped senders thus cost only their own room. Others wait only if so many have stopped that no gap
//! between their claims is long enough.

use std::{
    array,
    cell::UnsafeCell,
    collections::VecDeque,
    fmt,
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
/// Added to the length of a claim that holds no message.
const PADDING: usize = 1 << (LEN_BITS - 1);
const _: () = assert!(MAX_MESSAGE < PADDING);

/// `blocked` has a bit for each slot.
const MAX_SLOTS: usize = 512;
const WORD_BITS: usize = u64::BITS as usize;

type Bytes<const N: usize> = MaybeUninit<[u8; N]>;

/// What senders write for every message. Processors fetch cache lines in pairs, hence the alignment.
#[repr(C, align(128))]
struct Claimed {
    tail: AtomicU64,
    sent: AtomicU64,
}

/// What only the receiver writes.
#[repr(C, align(128))]
struct Released {
    head: AtomicU64,
    blocked: [AtomicU64; MAX_SLOTS / WORD_BITS],
}

/// The receiver polls it, and it is written only when claims overlap in time.
#[repr(C, align(128))]
struct Overtaker(AtomicU64);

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
    claimed: Claimed,
    released: Released,
    overtaker: Overtaker,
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
        const { assert!(SLOTS <= MAX_SLOTS) };
        let zero = || AtomicU64::new(0);
        // SAFETY: these are fields of `place`, and all others may stay uninitialised.
        unsafe {
            (&raw mut (*place).claimed).write(Claimed { tail: zero(), sent: zero() });
            (&raw mut (*place).released)
                .write(Released { head: zero(), blocked: array::from_fn(|_| zero()) });
            (&raw mut (*place).overtaker).write(Overtaker(zero()));
            for index in 0..SLOTS {
                (&raw mut (*place).slots[index].header).write(zero());
            }
        }
    }

    /// False if the receiver has nothing to take, release or watch. Any thread may ask.
    #[inline]
    pub fn may_have_message(&self) -> bool {
        self.sent_len(self.released.head.load(Relaxed)).is_some()
            || self.overtaker.0.load(Relaxed) != 0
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

    /// The word of `blocked` that has the bit for `position`, and that bit.
    fn blocked_bit(&self, position: u64) -> (&AtomicU64, u64) {
        let index = Self::index(position);
        (&self.released.blocked[index / WORD_BITS], 1 << (index % WORD_BITS))
    }

    /// The first blocked position in `from..to`, or else `to`.
    ///
    /// A bit that already speaks of the next lap is harmless: acquiring it shows that `tail` has moved
    /// past its position, so a claim of that position fails.
    fn first_blocked(&self, from: u64, to: u64) -> u64 {
        let mut position = from;
        while position < to {
            let index = Self::index(position);
            let bits = self.blocked_bit(position).0.load(Acquire) >> (index % WORD_BITS);
            if bits != 0 {
                return to.min(position + u64::from(bits.trailing_zeros()));
            }
            position += (WORD_BITS - index % WORD_BITS).min(SLOTS - index) as u64;
        }
        to
    }

    /// Claims the positions for `len` bytes, unless `tail` has moved on from `position`.
    #[inline]
    fn try_claim(&self, position: u64, len: usize) -> Option<Claim> {
        let Claimed { tail, sent } = &self.claimed;
        let end = position.wrapping_add(positions(len));
        tail.compare_exchange(position, end, Relaxed, Relaxed).ok()?;
        Some(Claim { position, len, may_overtake: sent.load(Acquire) != position })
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
    /// From `tail` up to here, every position is free and none is blocked.
    limit: u64,
}

/// Room for one message. It is lost to the ring until it is sent or cancelled.
#[must_use]
pub(crate) struct Claim {
    position: u64,
    len: usize,
    may_overtake: bool,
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
        loop {
            let tail = ring.claimed.tail.load(Relaxed);
            if tail.wrapping_add(positions(len)) > self.limit {
                self.find_room(ring, tail, positions(len))?;
            } else if let Some(claim) = ring.try_claim(tail, len) {
                return Some((claim, ring.payload(tail, len)));
            }
        }
    }

    /// Renews the limit, and moves `tail` on if a blocked position is in the way. `None` means full.
    #[cold]
    fn find_room<const SLOTS: usize>(
        &mut self,
        ring: &Ring<SLOTS>,
        tail: u64,
        needed: u64,
    ) -> Option<()> {
        let free_end = ring.released.head.load(Acquire).wrapping_add(SLOTS as u64);
        if tail.wrapping_add(needed) > free_end {
            return None;
        }
        self.limit = ring.first_blocked(tail, free_end.min(tail.saturating_add(SLOTS as u64)));
        let gap = self.limit.saturating_sub(tail);
        if gap == 0 {
            ring.claimed.tail.fetch_max(tail.wrapping_add(1), Relaxed);
        } else if gap < needed
            && let Some(padding) = ring.try_claim(tail, gap as usize * CELL)
        {
            padding.cancel(ring);
        }
        Some(())
    }
}

impl Claim {
    /// Hands the written message to the receiver.
    #[inline]
    pub fn send<const SLOTS: usize>(self, ring: &Ring<SLOTS>) {
        self.publish(ring, self.len);
    }

    /// Gives the room back without a message.
    pub fn cancel<const SLOTS: usize>(self, ring: &Ring<SLOTS>) {
        self.publish(ring, PADDING + self.len);
    }

    #[inline]
    fn publish<const SLOTS: usize>(&self, ring: &Ring<SLOTS>, stated_len: usize) {
        let header = Ring::<SLOTS>::stamp(self.position) | stated_len as u64;
        ring.slots[Ring::<SLOTS>::index(self.position)].header.store(header, Release);
        if self.may_overtake {
            ring.overtaker.0.fetch_max(self.position, Release);
        }
        ring.claimed.sent.store(self.position.wrapping_add(positions(self.len)), Release);
    }
}

/// The ring holds what no sender would write, so the next message cannot be found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Damage {
    Length(usize),
    Overtaker(u64),
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Length(len) => write!(f, "it states {len} bytes"),
            Self::Overtaker(position) => write!(f, "it states a message at position {position}"),
        }
    }
}

/// The receiving end of one ring.
#[derive(Default)]
pub(crate) struct Receiver {
    position: u64,
    released: u64,
    /// The positions that were stepped over and have not been sent since, oldest first.
    late: Vec<u64>,
    /// The positions ahead that are blocked, nearest first. There is one for each late position.
    blocked: VecDeque<u64>,
}

impl Receiver {
    /// Releases the last message, and takes one that has been sent.
    #[inline]
    pub fn receive<const SLOTS: usize>(
        &mut self,
        ring: &Ring<SLOTS>,
    ) -> Result<Option<Span>, Damage> {
        self.release(ring);
        if self.blocked.is_empty() {
            match ring.sent_len(self.position) {
                Some(len @ 1..=MAX_MESSAGE) => {
                    let message = ring.payload(self.position, len);
                    self.position += positions(len);
                    return Ok(Some(message));
                }
                None if ring.overtaker.0.load(Relaxed) == 0 => return Ok(None),
                _ => {}
            }
        }
        self.receive_out_of_order(ring)
    }

    /// The general case: with late messages, padding and unsent claims.
    #[cold]
    fn receive_out_of_order<const SLOTS: usize>(
        &mut self,
        ring: &Ring<SLOTS>,
    ) -> Result<Option<Span>, Damage> {
        loop {
            self.release(ring);
            let Some((position, stated_len)) = self.first_sent(ring) else {
                if self.step_over_unsent(ring)? {
                    continue;
                }
                return Ok(None);
            };
            let len = stated_len % PADDING;
            if !(1..=MAX_MESSAGE).contains(&len) {
                return Err(Damage::Length(stated_len));
            }
            let taken = position..position + positions(len);
            self.late.retain(|late| !taken.contains(late));
            self.position = self.position.max(taken.end);
            if stated_len < PADDING {
                return Ok(Some(ring.payload(position, len)));
            }
        }
    }

    /// The position and the stated length of the oldest claim that can be taken.
    fn first_sent<const SLOTS: usize>(&self, ring: &Ring<SLOTS>) -> Option<(u64, usize)> {
        let mut candidates = self.late.iter().chain([&self.position]);
        candidates.find_map(|&position| Some((position, ring.sent_len(position)?)))
    }

    /// Moves on to the next message that has overtaken unsent claims, and says whether there is one.
    ///
    /// Only a header tells where a claim ends, so this never stops short of one.
    fn step_over_unsent<const SLOTS: usize>(&mut self, ring: &Ring<SLOTS>) -> Result<bool, Damage> {
        let overtaker = ring.overtaker.0.load(Acquire);
        if overtaker <= self.position {
            if self.late.is_empty() && overtaker != 0 {
                // If it has just been raised, it stays, and the next poll sees it.
                let _ = ring.overtaker.0.compare_exchange(overtaker, 0, Relaxed, Relaxed);
            }
            return Ok(false);
        }
        if overtaker - self.position >= SLOTS as u64 || ring.sent_len(overtaker).is_none() {
            return Err(Damage::Overtaker(overtaker));
        }
        while self.position < overtaker && ring.sent_len(self.position).is_none() {
            let (word, bit) = ring.blocked_bit(self.position);
            word.fetch_or(bit, Release);
            self.late.push(self.position);
            self.blocked.push_back(self.position + SLOTS as u64);
            self.position += 1;
            self.pass_blocked(ring);
        }
        Ok(true)
    }

    /// Moves past blocked positions. Those that no late claim holds any more are free on the next lap.
    #[cold]
    fn pass_blocked<const SLOTS: usize>(&mut self, ring: &Ring<SLOTS>) {
        while self.blocked.front() == Some(&self.position) {
            self.blocked.pop_front();
            ring.claimed.tail.fetch_max(self.position + 1, Relaxed);
            let index = Ring::<SLOTS>::index(self.position);
            if self.late.iter().any(|&late| Ring::<SLOTS>::index(late) == index) {
                self.blocked.push_back(self.position + SLOTS as u64);
            } else {
                let (word, bit) = ring.blocked_bit(self.position);
                word.fetch_and(!bit, Release);
            }
            self.position += 1;
        }
    }

    /// Gives the room of the last message back to the senders.
    #[inline]
    pub fn release<const SLOTS: usize>(&mut self, ring: &Ring<SLOTS>) {
        if self.released != self.position {
            if !self.blocked.is_empty() {
                self.pass_blocked(ring);
            }
            self.released = self.position;
            ring.released.head.store(self.position, Release);
        }
    }

    /// Whether there is nothing to receive. Claims that are still unsent do not count.
    pub fn is_idle<const SLOTS: usize>(&self, ring: &Ring<SLOTS>) -> bool {
        self.first_sent(ring).is_none() && ring.overtaker.0.load(Relaxed) <= self.position
    }
}
