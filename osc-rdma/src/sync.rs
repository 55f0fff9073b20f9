//! The one place that swaps in loom, so that the shipped code is what gets checked.
//!
//! Only structures that live in shared memory use it.

#[cfg(not(loom))]
pub(crate) use std::{
    hint::spin_loop,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
    thread::yield_now,
};

#[cfg(loom)]
pub(crate) use loom::{
    hint::spin_loop,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
    thread::yield_now,
};

/// Stands between two sequentially consistent accesses whose order matters. Loom needs a fence to see it.
#[inline]
pub(crate) fn order_sequentially() {
    #[cfg(loom)]
    loom::sync::atomic::fence(Ordering::SeqCst);
}

/// A full fence, for a thread that has just taken or released a lock by an atomic update. On x86 that was one.
#[inline]
pub(crate) fn fence_after_lock() {
    if !cfg!(target_arch = "x86_64") {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }
}
