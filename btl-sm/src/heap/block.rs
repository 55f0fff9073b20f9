//! Where a block lies in the addresses that it takes.
//!
//! A guard comes before each block, and ends in zeros. glibc reads them as the size of a block that is wrongly
//! passed to `free` or `realloc`, and ends the program. A block of a page or more has whole pages to itself and
//! another for its guard, so what the program does to its pages touches no other block.

use std::{ops::Range, ptr};

use super::{
    Sharing,
    cache::{MAX_BLOCK, MIN_BLOCK, block_size},
    lease::Time,
    pages::PAGE,
};

/// What a request takes from an arena.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// With the guard.
    pub size: usize,
    /// Also the length of the guard.
    pub align: usize,
}

impl Shape {
    pub fn new(len: usize, align: usize) -> Option<Self> {
        // Copies also run best between buffers that start alike in their pages.
        let unit = if len >= *PAGE { *PAGE } else { MIN_BLOCK };
        let align = Some(align).filter(|align| align.is_power_of_two())?.max(unit);
        let size = block_size(len)?.checked_next_multiple_of(unit)?.checked_add(align)?;
        Some(Self { size, align })
    }
}

pub(super) struct Block {
    /// With the guard.
    pub extent: Range<usize>,
    pub start: usize,
    pub sharing: Sharing,
    /// When it was allocated, if children can lease it.
    pub born: Time,
}

impl Block {
    /// Its pages, if it has them to itself.
    pub fn pages(&self) -> Option<Range<usize>> {
        let is_paged = (self.start | self.extent.end) & (*PAGE - 1) == 0;
        is_paged.then_some(self.start..self.extent.end)
    }

    /// `is_clean` says that the extent is known to hold zeros.
    ///
    /// # Safety
    /// The extent must have just been taken.
    pub unsafe fn write_guard(&self, is_clean: bool) {
        // A page would add much to a small block. Next to a large one, a hole would prevent a huge page.
        if is_clean && self.pages().is_some_and(|pages| pages.len() <= MAX_BLOCK) {
            return;
        }
        let header = ptr::with_exposed_provenance_mut::<[usize; 2]>(self.start);
        // SAFETY: the guard is the caller's, and longer than this.
        unsafe { header.sub(1).write([0; 2]) };
    }
}
