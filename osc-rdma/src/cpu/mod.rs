//! Copies and accumulates by the CPU, between buffers of this address space in any layouts.
//!
//! Nothing here allocates. Where one side is contiguous, the other is walked once. Where neither is,
//! evenly spaced blocks are paired off directly, and the rest passes through a buffer on the stack.

mod accumulate;
mod copy;
mod guarded;
mod rows;

use std::mem::MaybeUninit;

pub use accumulate::{Guarded, accumulate, compare_and_swap};
pub use copy::copy;
pub use guarded::accumulate_contiguous;
pub(crate) use rows::{Row, Rows};

pub use crate::moves::copy_contiguous;

use crate::layout::{Cursor, Strip};

/// Room on the stack for a piece of a packed stream. It stays in the first-level cache.
#[repr(align(64))]
struct Stage(MaybeUninit<[u8; Stage::LEN]>);

impl Stage {
    const LEN: usize = 4096;

    #[inline]
    fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline]
    fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// Strips of equal count and block length at the start of both sides, if they are worth the two seeks.
fn pair_off(a: Cursor, b: Cursor, len: usize) -> Option<(Strip, Strip)> {
    const WORTHWHILE: usize = 128;
    let (a, b) = (a.strip(len), b.strip(len));
    let block = a.len.min(b.len);
    // The first of the longer blocks is cut up to match the shorter ones.
    let cut = |strip: Strip| match strip.len == block {
        true => strip,
        false => Strip { len: block, count: strip.len / block, stride: block as isize, ..strip },
    };
    let (a, b) = (cut(a), cut(b));
    let count = a.count.min(b.count);
    (count * block >= WORTHWHILE.min(len)).then_some((Strip { count, ..a }, Strip { count, ..b }))
}
