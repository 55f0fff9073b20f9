//! The memory that is known to be the host's, so that an operation need not ask the device.

use std::{
    ptr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed},
    },
};

use super::Device;
use crate::operation::Operation;

/// A device maps its memory in aligned frames of at least this size, so one host address speaks for its frame.
const FRAME_BITS: u32 = 21;
const FRAMES: usize = 4096;
/// The last frame belongs to the kernel.
const NO_FRAME: usize = usize::MAX;

static ZERO: AtomicUsize = AtomicUsize::new(0);
static NOT_ZERO: AtomicUsize = AtomicUsize::new(1);

/// A device keeps one. It must be empty from before any operation involves the device, because operations on
/// what it covers overtake those.
///
/// Relaxed accesses will do: a thread that has a device address has synchronised with whatever made that.
pub struct KnownHost {
    /// Points to a static word. While that is zero, all memory is the host's.
    watched: AtomicPtr<AtomicUsize>,
    /// Otherwise these frames are. Each has one place.
    frames: [AtomicUsize; FRAMES],
}

impl Default for KnownHost {
    fn default() -> Self {
        Self::watching(&NOT_ZERO)
    }
}

impl KnownHost {
    /// That of a window's device. Without one, all memory is the host's.
    pub(crate) fn of(device: Option<&dyn Device>) -> Arc<Self> {
        static ALL: LazyLock<Arc<KnownHost>> = LazyLock::new(|| KnownHost::watching(&ZERO).into());
        device.map_or_else(|| ALL.clone(), |device| device.known_host().clone())
    }

    fn watching(word: &'static AtomicUsize) -> Self {
        let watched = AtomicPtr::new(ptr::from_ref(word).cast_mut());
        Self { watched, frames: [const { AtomicUsize::new(NO_FRAME) }; _] }
    }

    /// Takes all memory for the host's, for as long as `word` is zero.
    pub fn cover_all_while_zero(&self, word: &'static AtomicUsize) {
        self.watched.store(ptr::from_ref(word).cast_mut(), Relaxed);
    }

    /// Adds the memory around a host address, until that is [removed](Self::remove).
    pub fn add(&self, address: *const u8) {
        let frame = address.addr() >> FRAME_BITS;
        self.frames[frame % FRAMES].store(frame, Relaxed);
    }

    /// Forgets memory that is about to be unmapped. It neither allocates nor waits.
    pub fn remove(&self, start: *const u8, len: usize) {
        let frames = start.addr() >> FRAME_BITS..=start.addr().saturating_add(len) >> FRAME_BITS;
        for frame in frames.clone().take(FRAMES) {
            let place = &self.frames[frame % FRAMES];
            if frames.contains(&place.load(Relaxed)) {
                place.store(NO_FRAME, Relaxed);
            }
        }
    }

    /// Forgets all.
    pub fn clear(&self) {
        self.cover_all_while_zero(&NOT_ZERO);
        self.remove(ptr::null(), usize::MAX);
    }

    #[inline(always)]
    pub(crate) fn covers_all(&self) -> bool {
        // SAFETY: it is always from a static reference.
        unsafe { &*self.watched.load(Relaxed) }.load(Relaxed) == 0
    }

    /// Whether all buffers of an operation are known to be the host's.
    #[inline(always)]
    pub(crate) fn covers(&self, operation: Operation<'_>) -> bool {
        self.covers_all() || {
            let [origin, compare, result] = operation.buffers();
            self.has(origin) && self.has(compare) && self.has(result)
        }
    }

    #[inline(always)]
    fn has(&self, buffer: Option<*const u8>) -> bool {
        buffer.is_none_or(|address| {
            let frame = address.addr() >> FRAME_BITS;
            self.frames[frame % FRAMES].load(Relaxed) == frame
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const FRAME: usize = 1 << FRAME_BITS;

    #[test]
    fn unmapping_any_byte_of_a_frame_forgets_that_frame_alone() {
        let (known, at) = (KnownHost::default(), ptr::without_provenance::<u8>);
        let has = |address| known.has(Some(at(address)));
        (5..8).for_each(|frame| known.add(at(frame * FRAME + 100)));
        assert!(has(5 * FRAME) && has(8 * FRAME - 1) && !has(8 * FRAME) && !has(0));
        assert!(!has((FRAMES + 5) * FRAME), "it has the place of frame 5");
        known.remove(at((FRAMES + 5) * FRAME), 1);
        known.remove(at(7 * FRAME - 2), 1);
        assert_eq!([5, 6, 7].map(|frame| has(frame * FRAME)), [true, false, true]);
        known.clear();
        assert!(!has(5 * FRAME) && !has(7 * FRAME));
    }
}
