//! A table from handles to values that is read with two loads and no lock.
//!
//! Writers take a mutex. They fill a free slot value first, and empty it only when its handle dies. A
//! reader's handle is alive, so a slot that shows that handle stays as it is while the reader looks.
//! Nothing is evicted: a handle whose few slots are taken is simply not cached.

use std::{
    ptr::{NonNull, null_mut},
    sync::{
        Mutex,
        atomic::{AtomicPtr, AtomicUsize, Ordering},
    },
};

pub(crate) const HOMES: usize = 1024;
const PROBES: usize = 4;

/// No object has this handle.
const FREE: usize = 0;

/// The first slot that a handle may have.
///
/// Predefined handles are small numbers, numbers with a size in their second byte, or the addresses of objects
/// that lie side by side, 512 bytes apart. None of a kind share a home.
#[inline(always)]
pub(crate) fn home(handle: usize) -> usize {
    handle.wrapping_add((handle >> 9).wrapping_mul(17)) % HOMES
}

/// See the module.
pub struct HandleCache<T> {
    slots: [Slot<T>; HOMES + PROBES - 1],
    writing: Mutex<()>,
}

struct Slot<T> {
    handle: AtomicUsize,
    value: AtomicPtr<T>,
}

impl<T> HandleCache<T> {
    /// An empty one.
    #[allow(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        let slots = [const { Slot { handle: AtomicUsize::new(FREE), value: AtomicPtr::new(null_mut()) } };
            HOMES + PROBES - 1];
        Self { slots, writing: Mutex::new(()) }
    }

    /// The first of `handle`'s slots that holds `holder`.
    #[inline]
    fn find(&self, handle: usize, holder: usize) -> Option<&Slot<T>> {
        let slots = &self.slots[home(handle)..][..PROBES];
        slots.iter().find(|slot| slot.handle.load(Ordering::Acquire) == holder)
    }

    /// The value that was offered for a handle.
    #[inline]
    pub fn get(&self, handle: usize) -> Option<NonNull<T>> {
        NonNull::new(self.find(handle, handle)?.value.load(Ordering::Relaxed))
    }

    /// As [`get`](Self::get), but looks only where a handle nearly always is.
    #[inline(always)]
    pub fn get_at_home(&self, handle: usize) -> Option<NonNull<T>> {
        let slot = &self.slots[home(handle)];
        (slot.handle.load(Ordering::Acquire) == handle)
            .then(|| NonNull::new(slot.value.load(Ordering::Relaxed)))?
    }

    /// Remembers the address of `value`, if there is room.
    pub fn offer(&self, handle: usize, value: &T) {
        let _writing = self.writing.lock();
        if self.find(handle, handle).is_none()
            && let Some(free) = self.find(handle, FREE)
        {
            free.value.store(std::ptr::from_ref(value).cast_mut(), Ordering::Relaxed);
            free.handle.store(handle, Ordering::Release);
        }
    }

    /// Forgets a handle that dies.
    pub fn remove(&self, handle: usize) {
        let _writing = self.writing.lock();
        if let Some(slot) = self.find(handle, handle) {
            slot.value.store(null_mut(), Ordering::Relaxed);
            slot.handle.store(FREE, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rsrdma_abi::{MPICH, STANDARD};

    use super::*;

    #[test]
    fn predefined_datatypes_have_homes_of_their_own() {
        let datatypes = |abi: &'static rsrdma_abi::Abi| {
            let from_first = abi.handles.iter().skip_while(|(name, _)| *name != "MPI_SIGNED_CHAR");
            from_first.map(|&(_, handle)| handle).collect()
        };
        let objects = (0..HOMES).map(|index| 0x7f12_3456_7020 + 512 * index).collect();
        for handles in [datatypes(&MPICH), datatypes(&STANDARD), objects] {
            let handles: Vec<usize> = handles;
            let homes: HashSet<_> = handles.iter().map(|&handle| home(handle)).collect();
            assert!(handles.len() > 60 && homes.len() == handles.len());
        }
    }
}
