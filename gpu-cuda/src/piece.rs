//! Operations as the kernels take them: evenly spaced blocks, and what to do with each element.

#![forbid(unsafe_code)]

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    layout::Strip,
    memory::{Action, Operand, Operation},
    reduce::{Element, Op},
};

/// The kernels' operations are those of [`Op`], by their codes, and these two.
const COMPARE_SWAP: u8 = Op::ALL.len() as u8;
const COPY: u8 = COMPARE_SWAP + 1;

/// The bytes that a thread copies at a time, where they are aligned.
const VECTOR: usize = 16;
/// The most bytes in a piece, which keeps the kernels' indices to 32 bits.
const MAX_LEN: usize = 1 << 30;
const THREADS_PER_BLOCK: u32 = 256;
/// About two for each place on a large GPU. More would only lengthen the count of those that are finished.
const MAX_BLOCKS: u32 = 2048;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned,
    Signed,
    Real,
    Complex,
    IntInt,
    FloatInt,
    FloatFloat,
}

/// What the kernels do with each element of `size` bytes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Arithmetic {
    op: u8,
    kind: Kind,
    size: usize,
}

impl Arithmetic {
    pub(crate) const COPY: Self = Self { op: COPY, kind: Kind::Unsigned, size: 1 };

    /// `None` if the kernels lack it. Its elements may be parts of the action's.
    pub(crate) fn of(action: Action) -> Option<Self> {
        use Element::*;
        let (op, element) = match action {
            Action::Put | Action::Get => return Some(Self::COPY),
            Action::CompareSwap(element) => (COMPARE_SWAP, element),
            Action::Accumulate(reduction) | Action::GetAccumulate(reduction) => {
                let element = match (reduction.op(), reduction.element().unwrap_or(Byte)) {
                    (Op::Replace | Op::NoOp, element) if !is_word(element.size()) => Byte,
                    (Op::Sum, ComplexF64) => F64,
                    (_, element) => element,
                };
                (reduction.op().code(), element)
            }
        };
        let kind = match element {
            _ if !is_word(element.size()) => return None,
            I8 | I16 | I32 | I64 => Kind::Signed,
            F16 | F32 | F64 => Kind::Real,
            ComplexF16 | ComplexF32 => Kind::Complex,
            PairI32I32 => Kind::IntInt,
            PairF32I32 => Kind::FloatInt,
            PairF32F32 => Kind::FloatFloat,
            _ => Kind::Unsigned,
        };
        Some(Self { op, kind, size: element.size() })
    }

    /// Whether its order does not change a single bit, if it is atomic and fetches nothing.
    pub(crate) fn commutes(self) -> bool {
        matches!(self.kind, Kind::Unsigned | Kind::Signed) && self.op <= Op::BitXor.code()
    }
}

/// Whether a GPU has atomics of this size, or can make them of larger ones.
fn is_word(size: usize) -> bool {
    matches!(size, 1 | 2 | 4 | 8)
}

/// Whether the kernels apply `action` to `len` bytes of `target` in one atomic step for each element.
pub(crate) fn is_atomic(action: Action, target: Operand<'_>, len: usize) -> bool {
    let (unit, mut done) = (action.unit(), 0);
    if !is_word(unit) {
        return false;
    }
    while done < len && unit > 1 {
        let blocks = Blocks::first(target.skip(done), len - done);
        if (blocks.start | blocks.stride as usize | blocks.len) & (unit - 1) != 0 {
            return false;
        }
        done += blocks.len * blocks.count;
    }
    true
}

/// `count` blocks of `len` bytes, `stride` bytes apart.
#[derive(Clone, Copy)]
struct Blocks {
    start: usize,
    stride: isize,
    len: usize,
    count: usize,
}

impl Blocks {
    /// Those at the start of the next `len > 0` bytes.
    #[inline]
    fn first(operand: Operand<'_>, len: usize) -> Self {
        match operand {
            Operand::Run(start) => Self { start: start.addr(), stride: 0, len, count: 1 },
            Operand::Scattered { buffer, position } => {
                let Strip { offset, len, count, stride } = buffer.at(position).strip(len);
                let stride = if count == 1 { 0 } else { stride };
                Self { start: buffer.address(offset).addr(), stride, len, count }
            }
        }
    }

    /// The same, or else the first block cut into blocks of `len` bytes.
    #[inline]
    fn cut(self, len: usize) -> Self {
        match self.len == len {
            true => self,
            false => Self { stride: len as isize, len, count: self.len / len, ..self },
        }
    }
}

/// `struct piece` of `kernel/apply.c`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(crate) struct Piece {
    /// Of the target, the origin and the result.
    starts: [usize; 3],
    strides: [isize; 3],
    len: u32,
    count: u32,
    op: u8,
    kind: u8,
    size: u8,
    width: u8,
    padding: u32,
}

impl Piece {
    /// Appends the pieces of an operation. `None` if a datatype has blocks that end within an element.
    #[inline]
    pub(crate) fn cut(
        Operation { action, origin, compare, result, len }: Operation<'_>,
        arithmetic: Arithmetic,
        target: Operand<'_>,
        pieces: &mut Vec<Self>,
    ) -> Option<()> {
        let operands = match action {
            Action::Get => [Some(result), Some(target), None],
            _ => [
                Some(target),
                action.writes().then_some(origin),
                action.fetches().then_some(result),
            ],
        };
        let mut done = 0;
        while done < len {
            // A long run leaves its last odd bytes to a piece of their own, so that the rest is vectors.
            let left = (len - done).min(MAX_LEN);
            let left = if left > 1 << 16 && !matches!(target, Operand::Scattered { .. }) {
                left - left % VECTOR
            } else {
                left
            };
            let firsts = operands.map(|operand| Some(Blocks::first(operand?.skip(done), left)));
            let len = firsts.iter().flatten().map(|blocks| blocks.len).min()?;
            let blocks = firsts.map(|blocks| Some(blocks?.cut(len)));
            let count = blocks.iter().flatten().map(|blocks| blocks.count).min()?;
            if len & (arithmetic.size - 1) != 0 {
                return None;
            }
            let starts = blocks.map(|blocks| blocks.map_or(0, |blocks| blocks.start));
            let mut strides =
                blocks.map(|blocks| blocks.filter(|_| count > 1).map_or(0, |blocks| blocks.stride));
            if arithmetic.op == COMPARE_SWAP {
                strides[1] = compare.addr().wrapping_sub(starts[1]) as isize;
            }
            pieces.push(Self::new(arithmetic, starts, strides, len, count));
            done += len * count;
        }
        Some(())
    }

    #[inline]
    fn new(
        Arithmetic { op, kind, size }: Arithmetic,
        starts: [usize; 3],
        strides: [isize; 3],
        len: usize,
        count: usize,
    ) -> Self {
        let alignment =
            |index: usize| 1 << (starts[index] | strides[index] as usize | len).trailing_zeros();
        let width = match op {
            COPY => VECTOR.min(alignment(0)).min(alignment(1)),
            _ => size.max(alignment(0).min(4)),
        };
        let (len, count, kind, size, width) =
            (len as u32, count as u32, kind as u8, size as u8, width as u8);
        Self { starts, strides, len, count, op, kind, size, width, padding: 0 }
    }

    /// The lowest address of its target, and the one just past the highest.
    pub(crate) fn bounds(&self) -> (usize, usize) {
        let first = self.starts[0];
        let last = first.wrapping_add_signed(self.strides[0] * (self.count as isize - 1));
        (first.min(last), first.max(last) + self.len as usize)
    }

    /// Whether each element of its target is aligned, so that the kernels update it atomically.
    pub(crate) fn is_aligned(&self) -> bool {
        (self.starts[0] | self.strides[0] as usize) & (usize::from(self.size) - 1) == 0
    }

    /// Its destination, source and length, if it copies one run of bytes.
    pub(crate) fn as_plain_copy(&self) -> Option<(usize, usize, usize)> {
        (self.op == COPY && self.count == 1).then_some((
            self.starts[0],
            self.starts[1],
            self.len as usize,
        ))
    }

    /// How many threads it has work for.
    fn threads(&self) -> u32 {
        (self.len >> self.width.trailing_zeros()) * self.count
    }

    /// Whether it takes longer than a launch does, so that it would gain nothing from sharing one.
    pub(crate) fn is_large(&self) -> bool {
        self.threads() >= 32 * THREADS_PER_BLOCK
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    Apply,
    Copy,
    Sum,
}

impl Kernel {
    pub(crate) const NAMES: [&CStr; 3] = [c"apply", c"copy", c"sum"];
}

/// How to launch some pieces: each gets `blocks` blocks of `threads` threads.
pub(crate) struct Grid {
    pub(crate) kernel: Kernel,
    pub(crate) blocks: u32,
    pub(crate) threads: u32,
}

impl Grid {
    pub(crate) fn new(pieces: &[Piece]) -> Self {
        const WARP: u32 = 32;
        let kernel = match pieces {
            [piece] if piece.op == COPY && usize::from(piece.width) == VECTOR => Kernel::Copy,
            [piece @ Piece { starts: [_, _, 0], size: 4.., .. }]
                if (piece.op, piece.kind) == (Op::Sum.code(), Kind::Real as u8)
                    && piece.is_aligned() =>
            {
                Kernel::Sum
            }
            _ => Kernel::Apply,
        };
        // Every warp reads its piece from the host's list, so small pieces get few.
        let mean = pieces.iter().map(Piece::threads).sum::<u32>().div_ceil(pieces.len() as u32);
        let threads = mean.next_multiple_of(WARP).min(THREADS_PER_BLOCK);
        Self { kernel, blocks: mean.div_ceil(threads).min(MAX_BLOCKS), threads }
    }
}
