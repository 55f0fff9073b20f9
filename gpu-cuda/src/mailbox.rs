//! The host's side of the mailbox, through which a batch reaches whichever GPU threads can run.
//!
//! `include/rsrdma_device.cuh` has the threads' side. The mailbox holds one batch, in one of these states:
//!
//! | State | `posted` | `finished` | Left by |
//! |---|---|---|---|
//! | Posted | its [`Post`] | an older number | the GPU, to finished; the launcher, to withdrawn |
//! | Withdrawn | zero | an older number | the launcher, to either of the others |
//! | Finished | anything | its number | the next post |

use std::sync::{
    Mutex,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::memory::Allocation;

use crate::{
    batch::Batch,
    kernels::{Grid, WARP},
    piece::Piece,
    sync::lock,
};

/// About as many as a large GPU has room for warps.
const MAX_SHARES: u32 = 4096;
/// Each share costs two atomics on the board and a read across the bus. So beyond a few, one has several
/// runs of a warp's width.
const FEW_SHARES: u32 = 256;
const RUNS_PER_SHARE: u32 = 8;
/// One thread takes as long for so many units as a launch does.
const LIGHT_UNITS: u32 = 4;

#[repr(C, align(128))]
struct Line(AtomicU64);

/// `mailbox` of the header. The pieces follow it.
#[repr(C)]
struct Head {
    posted: Line,
    finished: Line,
}

/// `board` of the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Board {
    unfinished: u64,
    opened: u64,
    is_locked: u64,
    unclaimed: u64,
    declined_at: u64,
    mailbox: usize,
}

impl Board {
    /// Whether no thread has a batch open, or is reading the post.
    pub(crate) fn is_idle(&self) -> bool {
        self.is_locked == 0
    }
}

/// A batch, as the threads read it in one load.
#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub(crate) number: u64,
    /// `post` of the header.
    word: u64,
    /// How many warps it has work for.
    shares: u32,
}

impl Post {
    fn new(number: u64, pieces: &[Piece]) -> Self {
        let count = pieces.len() as u32;
        let runs = Piece::mean_units(pieces).div_ceil(WARP);
        let each = (runs / RUNS_PER_SHARE).max(FEW_SHARES / count).clamp(1, runs.max(1));
        let each = each.min(MAX_SHARES / count);
        let is_light = pieces.iter().all(|piece| piece.units() <= LIGHT_UNITS);
        let high = count | each << 16 | u32::from(is_light) << 31;
        Self {
            number,
            word: u64::from(high) << 32 | u64::from(number as u32),
            shares: count * each,
        }
    }

    /// A warp for each share.
    pub(crate) fn grid(self) -> Grid {
        const WARPS_PER_BLOCK: u32 = 8;
        let blocks = self.shares.div_ceil(WARPS_PER_BLOCK);
        Grid { blocks, rows: 1, threads: WARPS_PER_BLOCK * WARP }
    }
}

pub(crate) struct Mailbox {
    memory: Allocation,
    last: Mutex<Option<Post>>,
    /// Its number, for those that only poll.
    last_number: AtomicU64,
}

impl Mailbox {
    pub(crate) const LEN: usize = size_of::<Head>() + Batch::MAX_PIECES * size_of::<Piece>();

    /// # Safety
    /// `memory` must be [`Self::LEN`] bytes of pinned memory, which nothing else uses.
    pub(crate) unsafe fn new(memory: Allocation) -> Self {
        // SAFETY: the caller's promise.
        unsafe { memory.span().start().write_bytes(0, size_of::<Head>()) };
        Self { memory, last: Mutex::default(), last_number: 0.into() }
    }

    /// What its board holds at first.
    pub(crate) fn board(&self) -> Board {
        Board { mailbox: self.memory.span().start().addr(), ..Board::zeroed() }
    }

    fn head(&self) -> &Head {
        // SAFETY: pinned memory is aligned, and all of the head is atomic.
        unsafe { &*self.memory.span().start().cast() }
    }

    fn room(&self) -> *mut Piece {
        self.memory.span().start().wrapping_add(size_of::<Head>()).cast()
    }

    /// Posts a batch and gives its number, unless another is under way.
    ///
    /// # Safety
    /// The pieces' memory must be the GPU's or pinned, and stay until the batch is over.
    pub(crate) unsafe fn post(&self, pieces: &[Piece]) -> Option<u64> {
        assert!(pieces.len() <= Batch::MAX_PIECES);
        let mut last = lock(&self.last);
        let number = self.last_number.load(Relaxed);
        if !self.is_over(number) {
            return None;
        }
        let post = *last.insert(Post::new(number + 1, pieces));
        // SAFETY: there is room for a full batch, and no thread reads a batch that is over.
        unsafe { self.room().copy_from_nonoverlapping(pieces.as_ptr(), pieces.len()) };
        self.last_number.store(post.number, Release);
        self.head().posted.0.store(post.word, Release);
        Some(post.number)
    }

    /// Whether the batch of this number has been applied.
    pub(crate) fn is_over(&self, number: u64) -> bool {
        // The GPU knows only the low half of a number.
        self.head().finished.0.load(Acquire) as u32 == number as u32
            || self.last_number.load(Acquire) > number
    }

    /// The batch that is not over, if there is one.
    pub(crate) fn pending(&self) -> Option<Post> {
        if self.is_over(self.last_number.load(Acquire)) { None } else { *lock(&self.last) }
    }

    /// The pieces of a batch, unless another has taken its place.
    pub(crate) fn pieces(&self, post: Post) -> Option<Vec<Piece>> {
        let (last, count) = (lock(&self.last), usize::from((post.word >> 32) as u16));
        // SAFETY: only `post` writes them, under the lock.
        let read = |_| unsafe { std::slice::from_raw_parts(self.room(), count) }.to_vec();
        last.filter(|last| last.number == post.number).map(read)
    }

    /// Hides a batch from the threads that have not yet read its post.
    pub(crate) fn withdraw(&self, post: Post) {
        _ = self.head().posted.0.compare_exchange(post.word, 0, SeqCst, SeqCst);
    }

    /// Whether the host may be applying a batch.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.head().posted.0.load(SeqCst) == 0 && self.pending().is_some()
    }

    /// Undoes [`Self::withdraw`].
    pub(crate) fn restore(&self, post: Post) {
        _ = self.head().posted.0.compare_exchange(0, post.word, SeqCst, SeqCst);
    }

    /// Says that the host has applied a withdrawn batch.
    pub(crate) fn finish(&self, post: Post) {
        self.head().finished.0.store(post.number, Release);
    }
}
