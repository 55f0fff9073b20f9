//! The innermost loops: copies of blocks, with the choice of instructions made once for all of them.

use std::mem::MaybeUninit;

/// Evenly spaced addresses.
#[derive(Clone, Copy)]
pub(crate) struct Spaced {
    pub start: *mut u8,
    pub stride: isize,
}

impl Spaced {
    /// Blocks of `len` bytes with nothing between them.
    #[inline(always)]
    pub fn packed(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), stride: len as isize }
    }

    #[inline(always)]
    pub fn nth(self, index: usize) -> *mut u8 {
        self.start.wrapping_offset(self.stride.wrapping_mul(index as isize))
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self { start: self.nth(count), ..self }
    }
}

/// Copies one `T`.
#[inline(always)]
unsafe fn exact<T>(to: *mut u8, from: *const u8, _len: usize) {
    // SAFETY: the caller passes a `T`'s worth of bytes.
    unsafe {
        to.cast::<MaybeUninit<T>>().write_unaligned(from.cast::<MaybeUninit<T>>().read_unaligned())
    }
}

/// Copies between one and two `T`s' worth of bytes, as a first and a last `T`.
#[inline(always)]
unsafe fn ends<T>(to: *mut u8, from: *const u8, len: usize) {
    let last = len - size_of::<T>();
    // SAFETY: both lie within `len` bytes. Both are read before either is written, so overlap is fine.
    unsafe {
        let head = from.cast::<MaybeUninit<T>>().read_unaligned();
        let tail = from.add(last).cast::<MaybeUninit<T>>().read_unaligned();
        to.cast::<MaybeUninit<T>>().write_unaligned(head);
        to.add(last).cast::<MaybeUninit<T>>().write_unaligned(tail);
    }
}

#[inline(always)]
unsafe fn long(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller passes `len` bytes.
    unsafe { if len <= SMALL_PIECE { to.copy_from(from, len) } else { in_pieces(to, from, len) } }
}

/// From a MiB on, `memmove` is a seventh faster in pieces of this size than in one call (glibc, AMD Zen).
const PIECE: usize = 128 << 10;

/// From this size to that of the L2 cache, glibc uses `rep movsb`. On AMD Zen that is eight times slower if the
/// destination lies just behind the source within a page, as a `malloc` block does behind a page-aligned window.
const SMALL_PIECE: usize = 2 << 10;
const JUST_BEHIND: std::ops::Range<usize> = 1..32;
const BEYOND_L2: usize = 2 << 20;

#[inline(never)]
unsafe fn in_pieces(to: *mut u8, from: *const u8, len: usize) {
    let overlap = to.addr().abs_diff(from.addr()) < len;
    let piece = match to.addr().wrapping_sub(from.addr()) % 4096 {
        _ if overlap => len,
        distance if JUST_BEHIND.contains(&distance) => {
            if len > BEYOND_L2 {
                len
            } else {
                SMALL_PIECE
            }
        }
        _ => PIECE,
    };
    let cached = || {
        for start in (0..len).step_by(piece) {
            // SAFETY: the caller passes `len` bytes. If the sides overlap, there is one piece.
            unsafe { to.add(start).copy_from(from.add(start), piece.min(len - start)) }
        }
    };
    #[cfg(target_arch = "x86_64")]
    if len >= crate::streaming::LEAST_LEN && !overlap {
        // SAFETY: the caller passes `len` bytes.
        return unsafe { crate::streaming::copy(to, from, len, cached) };
    }
    cached()
}

/// Evaluates `$body` with `$copy` bound to the best of the functions above for `$len` bytes.
macro_rules! with_copy_for {
    ($len:expr, |$copy:ident| $body:expr) => {
        with_copy_for!($len, $copy, $body;
            8 => exact::<u64>, 4 => exact::<u32>, 65.. => long, 33.. => ends::<[u128; 2]>,
            17.. => ends::<u128>, 16 => exact::<u128>, 9.. => ends::<u64>, 5.. => ends::<u32>,
            3 => ends::<u16>, 2 => exact::<u16>, 1 => exact::<u8>)
    };
    ($len:expr, $copy:ident, $body:expr; $($lens:pat => $function:expr),*) => {
        $(if matches!($len, $lens) {
            let $copy = $function;
            $body
        })else*
    };
}

/// Copies `len` bytes. The two sides may overlap, and 1, 2, 4 or 8 bytes take a single store.
///
/// # Safety
/// `from` must be readable, and `to` writable, for `len` bytes.
#[inline(always)]
pub unsafe fn copy_contiguous(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    with_copy_for!(len, |copy| unsafe { copy(to, from, len) });
}

/// Copies `count` blocks of `len` bytes; `places` gives each one's destination and source.
///
/// # Safety
/// As for [`copy_contiguous`], for each block.
#[inline(always)]
pub(crate) unsafe fn copy_each(
    count: usize,
    len: usize,
    places: impl Fn(usize) -> (*mut u8, *mut u8),
) {
    with_copy_for!(len, |copy| for index in 0..count {
        let (to, from) = places(index);
        // SAFETY: the caller's promise.
        unsafe { copy(to, from, len) }
    });
}

/// Copies `count` blocks of `len` bytes.
///
/// # Safety
/// As for [`copy_contiguous`], for each block.
pub(crate) unsafe fn copy_spaced(to: Spaced, from: Spaced, count: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy_each(count, len, |index| (to.nth(index), from.nth(index))) }
}
