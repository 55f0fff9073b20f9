//! Whether this process was forked from one with a heap.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

#[inline]
pub(super) fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

pub(super) fn become_child() {
    IS_CHILD.store(true, Relaxed);
}
