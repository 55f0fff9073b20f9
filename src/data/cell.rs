//! An element that other processes may be writing.

use std::{
    cell::UnsafeCell,
    fmt, slice,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use bytemuck::Pod;

/// An element of a window, in place, which other ranks may read and write at any time.
///
/// Loads and stores are relaxed and atomic per aligned word, so a value that races with a write may be
/// torn. [`Epoch::part`](crate::Epoch::part) gives these, and [`Epoch::sync`](crate::Epoch::sync)
/// orders them.
#[repr(transparent)]
pub struct SharedCell<T>(UnsafeCell<T>);

// SAFETY: every access is atomic, and of one size for a given `T`.
unsafe impl<T: Pod> Sync for SharedCell<T> {}

/// Evaluates `$body` with `$words` as the cell's bytes, in the widest atomics that are aligned.
macro_rules! in_words {
    ($cell:expr, |$words:ident| $body:expr) => {
        in_words!($cell, $words, $body, AtomicU64, AtomicU32, AtomicU16, AtomicU8)
    };
    ($cell:expr, $words:ident, $body:expr, $($atomic:ty),*) => {
        $(if align_of::<T>() >= align_of::<$atomic>() {
            let len = size_of::<T>() / size_of::<$atomic>();
            // SAFETY: the cell is aligned for these words, is a whole number of them, and has no padding.
            let $words: &[$atomic] = unsafe { slice::from_raw_parts($cell.0.get().cast(), len) };
            $body
        } else)* {
            unreachable!("every type is aligned for bytes")
        }
    };
}

impl<T: Pod> SharedCell<T> {
    /// Loads the value.
    #[inline]
    pub fn get(&self) -> T {
        let mut value = [T::zeroed()];
        in_words!(self, |words| {
            for (to, word) in bytemuck::cast_slice_mut(&mut value).iter_mut().zip(words) {
                *to = word.load(Relaxed);
            }
        });
        value[0]
    }

    /// Stores a value.
    #[inline]
    pub fn set(&self, value: T) {
        in_words!(self, |words| {
            for (from, word) in bytemuck::cast_slice(&[value]).iter().zip(words) {
                word.store(*from, Relaxed);
            }
        });
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedCell<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<T: Pod + PartialEq + fmt::Debug>(value: T) {
        let cells = [(); 3].map(|()| SharedCell(UnsafeCell::new(T::zeroed())));
        cells[1].set(value);
        assert_eq!(cells.each_ref().map(SharedCell::get), [T::zeroed(), value, T::zeroed()]);
    }

    #[test]
    fn every_alignment_keeps_its_value_and_its_neighbours() {
        round_trip([1_u8, 2, 3]);
        round_trip([-1_i16, 2, -3]);
        round_trip([1.5_f32, 2.5, 3.5]);
        round_trip(-0.1_f64);
        round_trip(u128::MAX - 5);
    }
}
