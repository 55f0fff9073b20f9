//! The range locks of a process. All its windows share them, since two may expose the same memory.

use std::{
    ptr::NonNull,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use super::{Share, SharedMemory};
use crate::{
    range_lock::RangeLocks,
    span::{Allocation, Span},
};

pub(crate) struct ProcessLocks {
    allocation: Allocation,
    /// How the ranks of this host can map them.
    pub(crate) share: Option<Share>,
}

impl ProcessLocks {
    /// In shareable memory if there is any.
    fn new(shared: Option<&dyn SharedMemory>) -> Self {
        let (len, align) = (size_of::<RangeLocks>(), align_of::<RangeLocks>());
        if let Some(shared) = shared
            && let Ok(allocation) = shared.allocate(len, align)
        {
            return Self { share: shared.export(allocation.span()), allocation };
        }
        let private = Arc::new(RangeLocks::default());
        let span = Span::new(Arc::as_ptr(&private).cast_mut().cast(), len);
        // SAFETY: the locks are atomics, which stay where they are for as long as `private` lives.
        Self { allocation: unsafe { Allocation::new(span, private) }, share: None }
    }

    #[inline]
    pub(crate) fn address(&self) -> NonNull<RangeLocks> {
        NonNull::new(self.allocation.span().start().cast()).expect("no allocation is at zero")
    }

    #[inline]
    pub(crate) fn get(&self) -> &RangeLocks {
        // SAFETY: the allocation fits them, and started as zeros or as their default.
        unsafe { &*self.allocation.span().start().cast() }
    }
}

/// The locks, for as long as some window has them.
#[derive(Default)]
pub(crate) struct WeakProcessLocks(Mutex<Weak<ProcessLocks>>);

impl WeakProcessLocks {
    pub(crate) fn get_or_make(&self, shared: Option<&dyn SharedMemory>) -> Arc<ProcessLocks> {
        let mut weak = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        weak.upgrade().unwrap_or_else(|| {
            let locks = Arc::new(ProcessLocks::new(shared));
            *weak = Arc::downgrade(&locks);
            locks
        })
    }
}
