//! A table from handles to values that is read with two loads and no lock.
//!
//! Writers take a mutex. They fill a free slot value first, and empty it only when its handle dies. A
//! reader's handle is alive, so a slot that shows that handle stays as it is while the reader looks.
//! Nothing is evicted: a handle whose few slots are taken is simply not cached.

use std::{
    ffi::c_void,
    ptr::{NonNull, null_mut},
    sync::{
        Mutex,
        atomic::{AtomicPtr, Ordering},
    },
};

pub(super) const HOMES: usize = 1024;
const PROBES: usize = 4;

/// Open MPI's predefined objects lie side by side, padded to multiples of this, so they seldom collide.
const OBJECT_SIZE: usize = 512;

/// The first slot that a handle may have.
#[inline(always)]
pub(super) fn home(handle: *mut c_void) -> usize {
    handle.addr() / OBJECT_SIZE % HOMES
}

pub(super) struct HandleCache<T> {
    slots: [Slot<T>; HOMES + PROBES - 1],
    writing: Mutex<()>,
}

struct Slot<T> {
    handle: AtomicPtr<c_void>,
    value: AtomicPtr<T>,
}

impl<T> HandleCache<T> {
    pub const fn new() -> Self {
        let slots = [const {
            Slot { handle: AtomicPtr::new(null_mut()), value: AtomicPtr::new(null_mut()) }
        }; HOMES + PROBES - 1];
        Self { slots, writing: Mutex::new(()) }
    }

    /// The first of `handle`'s slots that holds `holder`.
    #[inline]
    fn find(&self, handle: *mut c_void, holder: *mut c_void) -> Option<&Slot<T>> {
        let slots = &self.slots[home(handle)..][..PROBES];
        slots.iter().find(|slot| slot.handle.load(Ordering::Acquire) == holder)
    }

    #[inline]
    pub fn get(&self, handle: *mut c_void) -> Option<NonNull<T>> {
        NonNull::new(self.find(handle, handle)?.value.load(Ordering::Relaxed))
    }

    /// As [`get`](Self::get), but looks only where a handle nearly always is.
    #[inline(always)]
    pub fn get_at_home(&self, handle: *mut c_void) -> Option<NonNull<T>> {
        let slot = &self.slots[home(handle)];
        (slot.handle.load(Ordering::Acquire) == handle)
            .then(|| NonNull::new(slot.value.load(Ordering::Relaxed)))?
    }

    /// Remembers the address of `value`, if there is room.
    pub fn offer(&self, handle: *mut c_void, value: &T) {
        let _writing = self.writing.lock();
        if self.find(handle, handle).is_none()
            && let Some(free) = self.find(handle, null_mut())
        {
            free.value.store(std::ptr::from_ref(value).cast_mut(), Ordering::Relaxed);
            free.handle.store(handle, Ordering::Release);
        }
    }

    pub fn remove(&self, handle: *mut c_void) {
        let _writing = self.writing.lock();
        if let Some(slot) = self.find(handle, handle) {
            slot.value.store(null_mut(), Ordering::Relaxed);
            slot.handle.store(null_mut(), Ordering::Relaxed);
        }
    }
}
