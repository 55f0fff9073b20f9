//! Copies between layouts.

use super::{Stage, pair_off};
use crate::{
    layout::{Buffer, Cursor, Strip, Visitor},
    moves::{Spaced, copy_contiguous, copy_each, copy_spaced},
};

/// Copies `len` bytes of data. Gaps and padding are not touched.
///
/// # Safety
/// Both buffers must have `len` bytes of data from their cursors on, `from`'s readable and `to`'s
/// writable.
#[inline]
pub unsafe fn copy(to: Cursor, from: Cursor, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match (to.contiguous(), from.contiguous()) {
            (Some(to), Some(from)) => copy_contiguous(to, from, len),
            (Some(to), None) => pack(to, from, len),
            (None, Some(from)) => unpack(to, from, len),
            (None, None) => copy_scattered(to, from, len),
        }
    }
}

/// As [`copy`], to contiguous memory.
pub(super) unsafe fn pack(to: *mut u8, from: Cursor, len: usize) {
    from.walk(len, &mut Copier::<true> { base: from.buffer().address(0), packed: to });
}

/// As [`copy`], from contiguous memory.
pub(super) unsafe fn unpack(to: Cursor, from: *const u8, len: usize) {
    to.walk(len, &mut Copier::<false> { base: to.buffer().address(0), packed: from.cast_mut() });
}

unsafe fn copy_scattered(mut to: Cursor, mut from: Cursor, mut len: usize) {
    let mut stage = Stage::new();
    while len > 0 {
        // SAFETY: each step stays within the `len` bytes that the caller vouches for, and the stage.
        let moved = unsafe {
            if let Some((a, b)) = pair_off(to, from, len) {
                copy_spaced(spaced(to.buffer(), a), spaced(from.buffer(), b), a.count, a.len);
                a.count * a.len
            } else {
                let piece = len.min(Stage::LEN);
                pack(stage.start(), from, piece);
                unpack(to, stage.start(), piece);
                piece
            }
        };
        (to, from, len) = (to.advanced(moved), from.advanced(moved), len - moved);
    }
}

pub(super) fn spaced(buffer: Buffer, strip: Strip) -> Spaced {
    Spaced { start: buffer.address(strip.offset), stride: strip.stride }
}

/// Copies the blocks that it is shown to a packed stream, or from it. Only [`pack`] and [`unpack`] make
/// one, and their callers vouch for the memory.
#[derive(Clone, Copy)]
struct Copier<const PACKS: bool> {
    base: *mut u8,
    packed: *mut u8,
}

impl<const PACKS: bool> Copier<PACKS> {
    /// The destination and the source.
    #[inline(always)]
    fn places(self, offset: isize, done: usize) -> (*mut u8, *mut u8) {
        let address = self.base.addr().wrapping_add_signed(offset);
        let block = std::ptr::with_exposed_provenance_mut(address);
        let packed = self.packed.wrapping_add(done);
        if PACKS { (packed, block) } else { (block, packed) }
    }
}

impl<const PACKS: bool> Visitor for Copier<PACKS> {
    #[inline(always)]
    fn block(&mut self, offset: isize, len: usize, done: usize) {
        let (to, from) = self.places(offset, done);
        // SAFETY: see the type.
        unsafe { copy_contiguous(to, from, len) }
    }

    #[inline]
    fn strip(&mut self, Strip { offset, len, count, stride }: Strip, done: usize) {
        let (to, from) = self.places(offset, done);
        let (to, from) = match PACKS {
            true => (Spaced::packed(to, len), Spaced { start: from, stride }),
            false => (Spaced { start: to, stride }, Spaced::packed(from, len)),
        };
        // SAFETY: see the type.
        unsafe { copy_spaced(to, from, count, len) }
    }

    fn indexed(&mut self, base: isize, offsets: &[isize], len: usize, done: usize) {
        let this = *self;
        let places =
            |index: usize| this.places(base.wrapping_add(offsets[index]), done + index * len);
        // SAFETY: see the type.
        unsafe { copy_each(offsets.len(), len, places) }
    }
}
