//! The range locks of a process. All its windows share them, since two may expose the same memory.

use std::{
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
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

/// The locks, from the first window on. Making them for each would slow short-lived windows.
#[derive(Default)]
pub(crate) struct KeptProcessLocks(Mutex<Option<Arc<ProcessLocks>>>);

impl KeptProcessLocks {
    pub(crate) fn get_or_make(&self, shared: Option<&dyn SharedMemory>) -> Arc<ProcessLocks> {
        let mut kept = self.lock();
        // There may be shareable memory by now.
        kept.take_if(|locks| locks.share.is_none() && Arc::strong_count(locks) == 1);
        kept.get_or_insert_with(|| ProcessLocks::new(shared).into()).clone()
    }

    /// No window may be made afterwards.
    pub(crate) fn release(&self) {
        self.lock().take();
    }

    fn lock(&self) -> MutexGuard<'_, Option<Arc<ProcessLocks>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
