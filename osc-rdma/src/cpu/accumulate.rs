//! Accumulates that are atomic per element, under the [`RangeLocks`] of the memory's owner.

use super::{
    Stage,
    copy::{copy, pack, spaced, unpack},
    guarded::{Operands, Updater},
    pair_off,
};
use crate::{
    layout::Cursor,
    range_lock::RangeLocks,
    reduce::{Op, Reduction},
};

/// A place in a window's memory, with the locks that guard it.
#[derive(Clone, Copy, Debug)]
pub struct Guarded<'a> {
    /// The place.
    pub cursor: Cursor<'a>,
    /// Where the owner's address zero would be here, by which all processes agree on each element's lock.
    pub owner_zero: *const u8,
    /// The owner's locks.
    pub locks: &'a RangeLocks,
}

/// Combines `len` bytes of `origin`'s data into `target`'s, and leaves the old values in `result`.
///
/// # Safety
/// `len` and the target's position must be multiples of the reduction's unit. Each buffer must have
/// `len` bytes of data from its cursor on: `target`'s and `result`'s writable, and `origin`'s readable.
/// For [`Op::NoOp`], `origin` may be anything. For any other it must not overlap `result`.
pub unsafe fn accumulate(
    target: Guarded,
    origin: Cursor,
    result: Option<Cursor>,
    len: usize,
    reduction: Reduction,
) {
    let mut updater = Updater::new(target.owner_zero, target.locks, reduction);
    // SAFETY: the caller's promise.
    if unsafe { accumulate_pairs(&mut updater, target.cursor, origin, result, len) }.is_some() {
        return;
    }
    let flat_origin = match reduction.op() {
        Op::NoOp => Some(std::ptr::null_mut()),
        _ => origin.contiguous(),
    };
    let scattered_result = result.filter(|result| result.contiguous().is_none());
    let flat_result = result.and_then(Cursor::contiguous);
    let (mut origin_stage, mut result_stage) = (Stage::new(), Stage::new());
    let unit = reduction.unit();
    let mut done = 0;
    while done < len {
        let (here, left) = (target.cursor.advanced(done), len - done);
        let result = flat_result.map(|result| result.wrapping_add(done));
        // SAFETY: each step stays within the `len` bytes that the caller vouches for, and the stages,
        // and covers whole elements.
        done += unsafe {
            if let (Some(origin), None) = (flat_origin, scattered_result) {
                updater.update(here, Operands { origin: origin.wrapping_add(done), result }, left);
                left
            } else if scattered_result.is_none()
                && let Some((to, from)) = pair_off(here, origin.advanced(done), left)
                && to.len.is_multiple_of(unit)
            {
                let (to, from, count, len) =
                    (spaced(here.buffer(), to), spaced(origin.buffer(), from), to.count, to.len);
                updater.update_spaced(to, from, result, count, len);
                count * len
            } else {
                let piece = left.min(Stage::LEN / unit * unit);
                let origin =
                    flat_origin.map(|origin| origin.wrapping_add(done)).unwrap_or_else(|| {
                        pack(origin_stage.start(), origin.advanced(done), piece);
                        origin_stage.start()
                    });
                let result = scattered_result.map(|_| result_stage.start()).or(result);
                updater.update(here, Operands { origin, result }, piece);
                if let Some(result) = scattered_result {
                    unpack(result.advanced(done), result_stage.start(), piece);
                }
                piece
            }
        };
    }
}

/// As [`accumulate`], for `MINLOC` and `MAXLOC` on C arrays of pairs with padding. For anything else it
/// does nothing, and gives `None`.
unsafe fn accumulate_pairs(
    updater: &mut Updater<'_>,
    target: Cursor,
    origin: Cursor,
    result: Option<Cursor>,
    len: usize,
) -> Option<()> {
    let (pairs, packed) = (target.padded_pairs()?, origin.contiguous());
    let kernel = updater.reduction.padded_kernel(packed.is_none())?;
    let element = updater.reduction.element()?;
    let (size, extent) = (element.size(), element.extent());
    let (operands, origin_extent) = match packed {
        Some(packed) => (packed, size),
        None => (origin.padded_pairs()?, extent),
    };
    let mut index = 0;
    while index * size < len {
        let (first, done) = (pairs.wrapping_add(index * extent), index * size);
        let count = updater.enter(first).div_ceil(extent).min((len - done) / size);
        // SAFETY: the caller's promise; all these elements start in the locked granule.
        unsafe {
            if let Some(result) = result {
                copy(result.advanced(done), target.advanced(done), count * size);
            }
            kernel(first, operands.add(index * origin_extent), count * size);
        }
        index += count;
    }
    Some(())
}

/// Replaces the element of `len` bytes at `target` by `origin`'s if it equals `compare`'s, and leaves
/// the old value in `result`. That may be the same memory as `origin` or `compare`.
///
/// # Safety
/// All four must be readable for `len` bytes, and `target` and `result` writable.
///
/// # Panics
/// If `len` is not the size of a [comparable](crate::reduce::Element::is_comparable) element.
#[inline(always)]
pub unsafe fn compare_and_swap(
    target: *mut u8,
    owner_address: usize,
    locks: &RangeLocks,
    origin: *const u8,
    compare: *const u8,
    result: *mut u8,
    len: usize,
) {
    macro_rules! swap {
        ($type:ty) => {
            // SAFETY: the caller's promise; the type has `len` bytes.
            unsafe {
                let target = target.cast::<$type>();
                let guard = locks.lock_bytes(owner_address, len);
                let old = target.read_unaligned();
                if old == compare.cast::<$type>().read_unaligned() {
                    target.write_unaligned(origin.cast::<$type>().read_unaligned());
                }
                drop(guard);
                result.cast::<$type>().write_unaligned(old);
            }
        };
    }
    match len {
        8 => swap!(u64),
        4 => swap!(u32),
        2 => swap!(u16),
        1 => swap!(u8),
        16 => swap!(u128),
        _ => panic!("no comparable element has {len} bytes"),
    }
}
