//! A rank's control block: the locks and counters of its part of a window.
//!
//! A peer that has mapped the block works on it directly. For any other peer the owner does
//! the very same on receipt of a message, so both kinds of peer meet in one place.

pub(crate) mod barrier;
mod directory;
mod signals;

use std::{ptr::NonNull, slice};

pub(crate) use directory::{Directories, ENTRIES, Listing};
pub(crate) use signals::{BARRIER_ROUNDS, Signal, Signals};
pub use signals::{DEFAULT_COUNTERS, MAX_COUNTERS};

use crate::{
    locking::{Lock, RankLock, Scope, WindowLock},
    sync::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

/// The fixed part. One bit per rank follows it, for [`Signal::Post`], and in a dynamic window its [`Directories`].
/// Zero bytes are a fresh block.
#[repr(C)]
struct Block {
    rank_lock: RankLock,
    /// Only that of [`ROOT`](crate::locking::ROOT) is used.
    window_lock: WindowLock,
    signals: signals::Counters,
    /// What the owner's device and those of its neighbours tell each other.
    published: [AtomicU64; PUBLISHED_WORDS],
    /// Not zero once the program has replaced pages of its window, so that others' mappings show the old ones.
    is_remapped: AtomicU32,
    post_words: usize,
    is_dynamic: bool,
}

/// The room in which a rank can publish something to those that map its block.
pub const PUBLISHED_WORDS: usize = 16;

/// The address of a control block in this process.
#[derive(Clone, Copy)]
pub(crate) struct Control(NonNull<Block>);

// SAFETY: after `initialize`, all of a block that changes is atomic.
unsafe impl Send for Control {}
// SAFETY: as for `Send`.
unsafe impl Sync for Control {}

impl Control {
    pub(crate) const ALIGN: usize = align_of::<Block>();

    /// The size of the block for a window of this many ranks.
    pub(crate) fn len(ranks: usize, is_dynamic: bool) -> usize {
        let directories = if is_dynamic { size_of::<Directories>() } else { 0 };
        size_of::<Block>() + ranks.div_ceil(64) * size_of::<AtomicU64>() + directories
    }

    /// Sets up a block, which must precede any peer's learning of it.
    ///
    /// # Safety
    /// `start` must be aligned to [`Self::ALIGN`], with [`Self::len`] bytes of zeros that are used for nothing
    /// else and outlive every copy of the result.
    pub(crate) unsafe fn initialize(start: NonNull<u8>, ranks: usize, is_dynamic: bool) -> Self {
        let block = start.cast::<Block>();
        // SAFETY: the caller gives us these bytes, and zero is a valid value of every field.
        unsafe {
            (*block.as_ptr()).post_words = ranks.div_ceil(64);
            (*block.as_ptr()).is_dynamic = is_dynamic;
        }
        let control = Self(block);
        control.signals().renew_notifications(DEFAULT_COUNTERS);
        control
    }

    /// Views the block of another rank.
    ///
    /// # Safety
    /// `start` must be a mapping of an initialized block that outlives every use of the result.
    pub(crate) unsafe fn attach(start: NonNull<u8>) -> Self {
        Self(start.cast())
    }

    #[inline]
    fn block(&self) -> &Block {
        // SAFETY: both constructors demand an initialized block that outlives us.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn lock(&self, scope: Scope) -> &Lock {
        match scope {
            Scope::Rank => &self.block().rank_lock,
            Scope::Window => &self.block().window_lock,
        }
    }

    /// Whether peers must no longer use their mappings of the owner's memory.
    #[inline(always)]
    pub(crate) fn is_remapped(&self) -> bool {
        self.block().is_remapped.load(SeqCst) != 0
    }

    pub(crate) fn note_remap(&self) {
        self.block().is_remapped.store(1, SeqCst);
    }

    #[inline]
    pub(crate) fn directories(&self) -> Option<&Directories> {
        let Block { post_words, is_dynamic, .. } = *self.block();
        // SAFETY: `len` makes room for them behind the posts.
        is_dynamic
            .then(|| unsafe { self.0.add(1).cast::<AtomicU64>().add(post_words).cast().as_ref() })
    }

    pub(crate) fn published(&self) -> &[AtomicU64; PUBLISHED_WORDS] {
        &self.block().published
    }

    #[inline]
    pub(crate) fn signals(&self) -> Signals<'_> {
        // SAFETY: `len` makes room for `post_words` words behind the block.
        let posts = unsafe {
            slice::from_raw_parts(self.0.add(1).cast().as_ptr(), self.block().post_words)
        };
        Signals { counters: &self.block().signals, posts }
    }
}
