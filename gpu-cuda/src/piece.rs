//! Operations as the kernels take them: blocks of one length, and what to do with each element.

#![forbid(unsafe_code)]

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    layout::{BlockList, Strip},
    memory::{Action, Operand, Operation},
    reduce::{Element, Op, Reduction},
};

use crate::kernels::{Grid, Kernel, THREADS_PER_BLOCK};

/// The kernels' operations are those of [`Op`], by their codes, and these two.
const COMPARE_SWAP: u8 = Op::ALL.len() as u8;
const COPY: u8 = COMPARE_SWAP + 1;

/// The bytes that a thread copies or adds at a time, where they are aligned.
const VECTOR: usize = 16;
/// The most bytes in a piece, which keeps the kernels' indices to 32 bits.
const MAX_LEN: usize = 1 << 30;
/// A run of more bytes leaves its last odd ones to a piece of their own, so that the rest is vectors.
const LONG: usize = 1 << 16;

/// A piece with a list has up to so many blocks. Fewer than the least are as fast in a piece each.
const LONGEST_LIST: usize = 8192;
const SHORTEST_LIST: usize = 8;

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
        let blocks = Blocks::first(target.skip(done), len - done, true);
        if (blocks.start | blocks.steps() | blocks.len) & (unit - 1) != 0 {
            return false;
        }
        done += blocks.len * blocks.count;
    }
    true
}

/// `count` blocks of `len` bytes. They are `stride` bytes apart, or as far as the entries of a `list` are.
#[derive(Clone, Copy)]
struct Blocks<'a> {
    start: usize,
    stride: isize,
    list: Option<&'a [isize]>,
    len: usize,
    count: usize,
}

impl<'a> Blocks<'a> {
    /// Those at the start of the next `len > 0` bytes.
    #[inline]
    fn first(operand: Operand<'a>, len: usize, may_list: bool) -> Self {
        let Operand::Scattered { buffer, position } = operand else {
            return Self { start: operand.address().addr(), stride: 0, list: None, len, count: 1 };
        };
        let (cursor, address) = (buffer.at(position), |offset| buffer.address(offset).addr());
        match cursor.list(len).filter(|list| may_list && list.offsets.len() >= SHORTEST_LIST) {
            Some(BlockList { base, offsets, len }) => {
                let (start, count) =
                    (address(base.wrapping_add(offsets[0])), offsets.len().min(LONGEST_LIST));
                Self { start, stride: 0, list: Some(&offsets[..count]), len, count }
            }
            None => {
                let Strip { offset, len, count, stride } = cursor.strip(len);
                Self { start: address(offset), stride, list: None, len, count }.take(count)
            }
        }
    }

    /// The same, or else the first block cut into blocks of `len` bytes.
    #[inline]
    fn cut(self, len: usize) -> Self {
        match self.len == len {
            true => self,
            false => Self { stride: len as isize, list: None, len, count: self.len / len, ..self },
        }
    }

    /// The first so many.
    #[inline]
    fn take(self, count: usize) -> Self {
        match count {
            1 => Self { stride: 0, list: None, count, ..self },
            _ => Self { list: self.list.map(|list| &list[..count]), count, ..self },
        }
    }

    /// All the bits of the distances between them.
    #[inline]
    fn steps(self) -> usize {
        let of = |list: &[isize]| list.iter().fold(0, |all, at| all | at.wrapping_sub(list[0]));
        self.list.map_or(self.stride, of) as usize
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
    /// A bit for each operand whose stride is the address of a list of its blocks' distances from the first.
    listed: u8,
    /// The rest is for the host alone. This is a code.
    element: u8,
    /// Of the addresses of all blocks of the target, and of the origin.
    low_bits: [u8; 2],
}

impl Piece {
    pub(crate) fn empty() -> Self {
        Self { width: 1, ..Self::zeroed() }
    }

    /// What [`Self::cut`] makes of a short put or get of consecutive bytes, in a tenth of the instructions.
    #[inline]
    pub(crate) fn short_copy(operation: &Operation<'_>, target: Operand<'_>) -> Option<Self> {
        let (to, from) = match (operation.action, operation.origin, operation.result, target) {
            (Action::Put, Operand::Run(origin), _, Operand::Run(target)) => (target, origin),
            (Action::Get, _, Operand::Run(result), Operand::Run(target)) => (result, target),
            _ => return None,
        };
        let (starts, len) = ([to.addr(), from.addr(), 0], operation.len);
        (1..=LONG).contains(&len).then(|| Self::new(Arithmetic::COPY, starts, [0; 3], len, 1))
    }

    /// Appends the pieces of an operation. `None` if a datatype has blocks that end within an element.
    ///
    /// Blocks at listed offsets share a piece if `keep` gives the address of a copy, and else take one each.
    #[inline]
    pub(crate) fn cut(
        Operation { action, origin, compare, result, len }: Operation<'_>,
        arithmetic: Arithmetic,
        target: Operand<'_>,
        pieces: &mut Vec<Self>,
        mut keep: impl FnMut(&[isize]) -> Option<usize>,
    ) -> Option<()> {
        let operands = match action {
            Action::Get => [Some(result), Some(target), None],
            _ => [
                Some(target),
                action.writes().then_some(origin),
                action.fetches().then_some(result),
            ],
        };
        let (mut done, mut may_list) = (0, true);
        while done < len {
            let left = (len - done).min(MAX_LEN);
            let left = if left > LONG && !matches!(target, Operand::Scattered { .. }) {
                left - left % VECTOR
            } else {
                left
            };
            let firsts =
                operands.map(|operand| Some(Blocks::first(operand?.skip(done), left, may_list)));
            let len = firsts.iter().flatten().map(|blocks| blocks.len).min()?;
            let blocks = firsts.map(|blocks| Some(blocks?.cut(len)));
            let count = blocks.iter().flatten().map(|blocks| blocks.count).min()?;
            if len & (arithmetic.element.size() - 1) != 0 {
                return None;
            }
            let blocks = blocks.map(|blocks| Some(blocks?.take(count)));
            let starts = blocks.map(|blocks| blocks.map_or(0, |blocks| blocks.start));
            let steps = blocks.map(|blocks| blocks.map_or(0, Blocks::steps));
            let mut piece = Self::new(arithmetic, starts, steps, len, count);
            if arithmetic.op == COMPARE_SWAP {
                piece.strides[1] = compare.addr().wrapping_sub(starts[1]) as isize;
            }
            let kept = (0..3).try_for_each(|operand| {
                if let Some(list) = blocks[operand].and_then(|blocks| blocks.list) {
                    piece.strides[operand] = keep(list)? as isize;
                    piece.listed |= 1 << operand;
                }
                Some(())
            });
            match kept {
                Some(()) => pieces.push(piece),
                None => may_list = false,
            }
            done += kept.map_or(0, |()| len * count);
        }
        Some(())
    }

    /// `steps` are its strides, or for a list all the bits of its entries.
    #[inline]
    fn new(
        Arithmetic { op, family, element }: Arithmetic,
        starts: [usize; 3],
        steps: [usize; 3],
        len: usize,
        count: usize,
    ) -> Self {
        let (size, low_bits) = (element.size(), [0, 1].map(|n| (starts[n] | steps[n]) as u8));
        let alignment = |n: usize| 1 << (usize::from(low_bits[n]) | len).trailing_zeros();
        let common = VECTOR.min(alignment(0)).min(alignment(1));
        let adds_floats = (op, element, starts[2]) == (Op::Sum.code(), Element::F32, 0);
        let width = match op {
            COPY => common,
            _ if adds_floats && common == VECTOR => VECTOR,
            _ => size.max(alignment(0).min(4)),
        };
        Self {
            starts,
            strides: steps.map(usize::cast_signed),
            len: len as u32,
            count: count as u32,
            op,
            family: family as u8,
            size: size as u8,
            width: width as u8,
            listed: 0,
            element: element.code(),
            low_bits,
        }
    }

    /// Takes a [short copy](Self::short_copy) as its next block if that keeps its spacing, and returns whether it has.
    #[inline]
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        let spacing = |n: usize| next.starts[n].wrapping_sub(self.starts[n]) as isize;
        let (count, spacing) = (self.count as isize, [spacing(0), spacing(1), 0]);
        let fits = (self.op, self.len, self.width, self.listed) == (COPY, next.len, next.width, 0)
            && (count == 1 || self.strides.map(|stride| stride.wrapping_mul(count)) == spacing)
            && !self.is_large();
        if fits {
            self.strides = if count == 1 { spacing } else { self.strides };
            self.count += 1;
        }
        fits
    }

    /// Whether it has lists.
    pub(crate) fn is_listed(&self) -> bool {
        self.listed != 0
    }

    /// One of its blocks. `read` gives an entry of a list.
    pub(crate) fn block(&self, number: usize, read: impl Fn(usize, usize) -> isize) -> Self {
        let starts = [0, 1, 2].map(|n| {
            self.starts[n].wrapping_add_signed(match self.listed >> n & 1 {
                0 => self.strides[n].wrapping_mul(number as isize),
                _ => read(self.strides[n] as usize, number),
            })
        });
        Self { starts, count: 1, listed: 0, ..*self }
    }

    /// How many blocks it has.
    pub(crate) fn count(&self) -> usize {
        self.count as usize
    }

    /// Addresses that include all of its target.
    pub(crate) fn bounds(&self) -> (usize, usize) {
        if self.listed & 1 != 0 {
            return (0, usize::MAX);
        }
        let first = self.starts[0];
        let last = first.wrapping_add_signed(self.strides[0] * (self.count as isize - 1));
        (first.min(last), first.max(last) + self.len as usize)
    }

    /// Whether each element of its target is aligned, so that the kernels update it atomically.
    pub(crate) fn is_aligned(&self) -> bool {
        self.low_bits[0] & (self.size - 1) == 0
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

    /// Its runs of up to `most` bytes, a power of two. It must have no lists.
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
            [piece] if usize::from(piece.width) == VECTOR => match piece.op {
                COPY => Kernel::CopyVectors,
                _ => Kernel::AddVectors,
            },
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
