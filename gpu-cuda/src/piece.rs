//! Operations as the kernels take them: evenly spaced blocks, and what to do with each element.

#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    layout::Strip,
    memory::{Action, Operand, Operation},
    reduce::{Element, Op, Reduction},
};

use crate::kernels::{Grid, Kernel, THREADS_PER_BLOCK};

/// The kernels' operations are those of [`Op`], by their codes, and these two.
const COMPARE_SWAP: u8 = Op::ALL.len() as u8;
const COPY: u8 = COMPARE_SWAP + 1;

/// The bytes that a thread copies at a time, where they are aligned.
const VECTOR: usize = 16;
/// The most bytes in a piece, which keeps the kernels' indices to 32 bits.
const MAX_LEN: usize = 1 << 30;

/// `family` of `include/rsrdma_device.cuh`.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Unsigned,
    Signed,
    Real,
    BFloat,
    Complex,
    IntInt,
    FloatInt,
    FloatFloat,
}

/// What the kernels do with each element.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Arithmetic {
    op: u8,
    family: Family,
    element: Element,
}

impl Arithmetic {
    pub(crate) const COPY: Self =
        Self { op: COPY, family: Family::Unsigned, element: Element::Byte };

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
        let family = match element {
            _ if !is_word(element.size()) => return None,
            I8 | I16 | I32 | I64 => Family::Signed,
            F16 | F32 | F64 => Family::Real,
            BF16 => Family::BFloat,
            ComplexF16 | ComplexF32 => Family::Complex,
            PairI32I32 => Family::IntInt,
            PairF32I32 => Family::FloatInt,
            PairF32F32 => Family::FloatFloat,
            _ => Family::Unsigned,
        };
        Some(Self { op, family, element })
    }

    /// Whether its order does not change a single bit, if it is atomic and fetches nothing.
    pub(crate) fn commutes(self) -> bool {
        matches!(self.family, Family::Unsigned | Family::Signed) && self.op <= Op::BitXor.code()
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

/// `piece` of `include/rsrdma_device.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(crate) struct Piece {
    /// Of the target, the origin and the result.
    starts: [usize; 3],
    strides: [isize; 3],
    len: u32,
    count: u32,
    op: u8,
    family: u8,
    size: u8,
    width: u8,
    /// Its code, for the host alone.
    element: u32,
}

impl Piece {
    pub(crate) fn empty() -> Self {
        Self { width: 1, ..Self::zeroed() }
    }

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
            if len & (arithmetic.element.size() - 1) != 0 {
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
        Arithmetic { op, family, element }: Arithmetic,
        starts: [usize; 3],
        strides: [isize; 3],
        len: usize,
        count: usize,
    ) -> Self {
        let size = element.size();
        let alignment =
            |index: usize| 1 << (starts[index] | strides[index] as usize | len).trailing_zeros();
        let width = match op {
            COPY => VECTOR.min(alignment(0)).min(alignment(1)),
            _ => size.max(alignment(0).min(4)),
        };
        let (len, count, family, size, width) =
            (len as u32, count as u32, family as u8, size as u8, width as u8);
        Self {
            starts,
            strides,
            len,
            count,
            op,
            family,
            size,
            width,
            element: element.code().into(),
        }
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

    /// What the CPU would do for it. A copy is a put.
    pub(crate) fn action(&self) -> Action {
        let element = Element::ALL[self.element as usize];
        let reduction = |op| Reduction::new(op, Some(element)).expect("it was cut from an action");
        match Op::from_code(self.op) {
            Some(op) if self.starts[2] == 0 => Action::Accumulate(reduction(op)),
            Some(op) => Action::GetAccumulate(reduction(op)),
            None if self.op == COMPARE_SWAP => Action::CompareSwap(element),
            None => Action::Put,
        }
    }

    /// Its runs of up to `most` bytes, a power of two.
    pub(crate) fn runs(&self, most: usize) -> impl Iterator<Item = Run> {
        let Self { starts, strides, len, count, .. } = *self;
        let offsets = move |block| (0..len as usize).step_by(most).map(move |at| (block, at));
        (0..count as isize).flat_map(offsets).map(move |(block, offset)| {
            let [target, origin, result] =
                [0, 1, 2].map(|n| starts[n].wrapping_add_signed(block * strides[n]) + offset);
            let compare = origin.wrapping_add_signed(strides[1]);
            Run { target, origin, compare, result, len: most.min(len as usize - offset) }
        })
    }

    /// How many threads it has work for.
    pub(crate) fn units(&self) -> u32 {
        (self.len >> self.width.trailing_zeros()) * self.count
    }

    /// Whether it takes longer than a launch does, so that it would gain nothing from sharing one.
    pub(crate) fn is_large(&self) -> bool {
        self.units() >= 32 * THREADS_PER_BLOCK
    }

    /// The fastest kernel for some pieces.
    pub(crate) fn kernel(pieces: &[Self]) -> Kernel {
        match pieces {
            [piece] if piece.op == COPY && usize::from(piece.width) == VECTOR => {
                Kernel::CopyVectors
            }
            [piece @ Self { starts: [_, _, 0], size: 4.., .. }]
                if (piece.op, piece.family) == (Op::Sum.code(), Family::Real as u8)
                    && piece.is_aligned() =>
            {
                Kernel::AddReals
            }
            _ => Kernel::ApplyPieces,
        }
    }

    /// How many threads each of some pieces has work for, on average.
    pub(crate) fn mean_units(pieces: &[Self]) -> u32 {
        pieces.iter().map(Self::units).sum::<u32>().div_ceil(pieces.len() as u32)
    }

    /// A row of blocks for each piece. Every warp reads its piece from the host's list, so small pieces get few.
    pub(crate) fn grid(pieces: &[Self]) -> Grid {
        Grid { rows: pieces.len() as u32, ..Grid::covering(Self::mean_units(pieces)) }
    }
}

/// Consecutive bytes of a piece, with the addresses of those operands that its action uses.
pub(crate) struct Run {
    pub(crate) target: usize,
    pub(crate) origin: usize,
    pub(crate) compare: usize,
    pub(crate) result: usize,
    pub(crate) len: usize,
}
