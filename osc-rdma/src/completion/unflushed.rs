//! Operations that the program has not flushed, and that stock Open MPI would have completed by now.
//!
//! Stock completes an operation within a host in its call, sends one to another host ahead of the
//! next message, and takes a local flush for a full one. Programs count on that. Here such operations
//! stay under way until this rank does something by which another could learn of them.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::platform::Runtime;

/// How far the program has taken such operations.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    /// They complete before a message, a collective, or the end of any window's epoch. Writes within the host
    /// also complete before their thread's next flag or read on another window.
    Issued,
    /// They also complete before a read of any other target, or a short write to it, which may be a flag.
    LocallyComplete,
}

impl Stage {
    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// The unflushed operations of a process.
#[repr(align(128))]
pub(crate) struct Unflushed {
    /// For each stage, the workers that may have some, one bit each. A worker's bit changes under its lock.
    pub(crate) workers: [AtomicU64; 2],
    /// How often all of them have been completed, as for a message or a collective.
    pub(crate) completions: AtomicU64,
    pub(crate) runtime: Arc<dyn Runtime>,
}

/// The stages at which a peer has such operations, and those whose list it is in, one bit each.
///
/// A flush takes no peer off a list, so that a loop of operations and flushes writes nothing that is shared.
#[derive(Default)]
pub(crate) struct Marks {
    pub(crate) stages: u8,
    pub(crate) listed: u8,
}

impl Marks {
    pub(crate) fn clear(&mut self) {
        self.stages = 0;
    }
}

impl Unflushed {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { workers: Default::default(), completions: AtomicU64::new(0), runtime }
    }

    /// False if there are none at this stage.
    #[inline(always)]
    pub(crate) fn may_have(&self, stage: Stage) -> bool {
        self.workers[stage as usize].load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn completions(&self) -> u64 {
        self.completions.load(Relaxed)
    }
}
