//! The offsets of pieces whose blocks are not evenly spaced. They lie in pinned memory, where kernels read them.

use std::sync::Arc;

use osc_rdma::memory::Allocation;

use crate::pinned::PinnedPool;

/// So many bytes of lists may a stream have under way, which leaves the pinned reserve to the data.
pub(crate) const MOST_BYTES: usize = 4 << 20;

/// Those that last until one batch is over.
#[derive(Default)]
pub(crate) struct Lists {
    all: Vec<Allocation>,
    bytes: usize,
}

impl Lists {
    /// Keeps the distance of each offset from the first, and gives their address. It never calls the driver.
    pub(crate) fn keep(&mut self, pinned: &Arc<PinnedPool>, offsets: &[isize]) -> Option<usize> {
        let room = pinned.allocate_registered(size_of_val(offsets))?;
        let start = room.span().start().cast::<isize>();
        for (index, offset) in offsets.iter().enumerate() {
            // SAFETY: the memory is new, aligned and long enough.
            unsafe { start.add(index).write(offset.wrapping_sub(offsets[0])) };
        }
        self.bytes += room.span().len();
        self.all.push(room);
        Some(start.expose_provenance())
    }

    pub(crate) fn append(&mut self, mut others: Self) {
        self.bytes += others.bytes;
        self.all.append(&mut others.all);
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

/// # Safety
/// `list` must be one that is still kept, with more entries than `index`.
pub(crate) unsafe fn read(list: usize, index: usize) -> isize {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<isize>(list).add(index).read() }
}
