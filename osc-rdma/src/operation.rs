//! An operation and its operands, as every layer below the window sees them.

use std::{
    ops::{Deref, Range},
    ptr,
};

use crate::{
    cpu,
    layout::{Buffer, Cursor, Footprint, Layout},
    reduce::{Element, Op, Reduction},
    span::Span,
};

/// What an operation does to its target.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Action {
    Put,
    Get,
    Accumulate(Reduction),
    GetAccumulate(Reduction),
    CompareSwap(Element),
}

impl Action {
    /// Whether data comes back to the origin.
    #[inline]
    pub fn fetches(self) -> bool {
        !matches!(self, Self::Put | Self::Accumulate(_))
    }

    /// Whether the origin supplies data.
    #[inline]
    pub fn writes(self) -> bool {
        match self {
            Self::Get => false,
            Self::Accumulate(reduction) | Self::GetAccumulate(reduction) => {
                reduction.op() != Op::NoOp
            }
            Self::Put | Self::CompareSwap(_) => true,
        }
    }

    /// The bytes that the origin supplies for `len` bytes of the target, with the value to compare with.
    #[inline]
    pub(crate) fn operand_len(self, len: usize) -> usize {
        match self {
            Self::CompareSwap(_) => 2 * len,
            _ if self.writes() => len,
            _ => 0,
        }
    }

    /// The size of the pieces that must stay whole.
    #[inline]
    pub fn unit(self) -> usize {
        match self {
            Self::Put | Self::Get => 1,
            Self::Accumulate(reduction) | Self::GetAccumulate(reduction) => reduction.unit(),
            Self::CompareSwap(element) => element.size(),
        }
    }

    /// The element that it works on atomically, if any.
    pub(crate) fn element(self) -> Option<Element> {
        match self {
            Self::Put | Self::Get => None,
            Self::Accumulate(reduction) | Self::GetAccumulate(reduction) => reduction.element(),
            Self::CompareSwap(element) => Some(element),
        }
    }
}

/// Data in this process's address space, from some position on.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// Consecutive bytes.
    Run(*mut u8),
    /// The packed stream of a buffer, from `position` on.
    #[allow(missing_docs)]
    Scattered { buffer: Buffer<'a>, position: usize },
}

impl<'a> Operand<'a> {
    /// Stands in for an operand that the action does not use.
    pub(crate) const UNUSED: Self = Self::Run(ptr::null_mut());

    /// The data of a buffer with this footprint.
    #[inline]
    pub(crate) fn new(buffer: Buffer<'a>, footprint: Footprint) -> Self {
        if footprint.contiguous {
            Self::Run(buffer.base.wrapping_offset(footprint.low))
        } else {
            Self::Scattered { buffer, position: 0 }
        }
    }

    /// The address of the next byte, of which there must be one.
    #[inline]
    pub fn address(self) -> *mut u8 {
        match self {
            Self::Run(start) => start,
            Self::Scattered { buffer, position } => {
                buffer.address(buffer.at(position).strip(1).offset)
            }
        }
    }

    /// The data after the next `bytes`.
    #[inline]
    pub fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Run(start) => Self::Run(start.wrapping_add(bytes)),
            Self::Scattered { buffer, position } => {
                Self::Scattered { buffer, position: position + bytes }
            }
        }
    }

    /// The next `len` bytes, if they are consecutive.
    #[inline]
    pub(crate) fn run(self, len: usize) -> Option<Span> {
        match self {
            Self::Run(start) => Some(Span::new(start, len)),
            Self::Scattered { .. } => None,
        }
    }

    /// False if the next `len` bytes of the two are apart.
    #[inline(always)]
    pub(crate) fn may_overlap(self, other: Operand<'_>, len: usize) -> bool {
        if let (Self::Run(one), Operand::Run(other)) = (self, other) {
            return one.addr().abs_diff(other.addr()) < len;
        }
        let (one, other) = (self.bounds(len), other.bounds(len));
        one.start < other.end && other.start < one.end
    }

    /// Addresses that include those of the next `len` bytes.
    #[inline]
    fn bounds(self, len: usize) -> Range<u64> {
        let (start, shape) = match self {
            Self::Run(start) => (start, None),
            Self::Scattered { buffer, .. } => (buffer.base, Some((buffer.layout, buffer.count))),
        };
        TargetBuffer { offset: start.addr() as u64, shape }.bounds(len)
    }

    /// How many of the next `len > 0` bytes are in the same block as the first.
    pub(crate) fn block_len(self, len: usize) -> usize {
        self.cursor(len).strip(len).len
    }

    /// The position of the data, of which there are `len` bytes.
    pub fn cursor(self, len: usize) -> Cursor<'a> {
        match self {
            Self::Run(start) => Buffer::bytes(start, len).at(0),
            Self::Scattered { buffer, position } => buffer.at(position),
        }
    }

    /// Overwrites the next `len` bytes with those of `from`.
    ///
    /// # Safety
    /// Both operands must have `len` more bytes, writable here and readable there.
    #[inline(always)]
    pub(crate) unsafe fn copy_from(self, from: Operand<'_>, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self, from) {
                (Self::Run(to), Operand::Run(from)) => cpu::copy_contiguous(to, from, len),
                _ => cpu::copy(self.cursor(len), from.cursor(len), len),
            }
        }
    }
}

/// An [`Operand`] that outlives its call. The application may free a datatype as soon as that returns.
pub(crate) enum OwnedOperand {
    Run(Span),
    Scattered { base: Span, count: usize, layout: Layout, position: usize },
}

impl OwnedOperand {
    pub(crate) fn new(operand: Operand<'_>) -> Self {
        match operand {
            Operand::Run(start) => Self::Run(Span::new(start, 0)),
            Operand::Scattered { buffer: Buffer { base, count, layout }, position } => {
                Self::Scattered {
                    base: Span::new(base, 0),
                    count,
                    layout: layout.clone(),
                    position,
                }
            }
        }
    }

    pub(crate) fn get(&self) -> Operand<'_> {
        match *self {
            Self::Run(span) => Operand::Run(span.start()),
            Self::Scattered { base, count, ref layout, position } => Operand::Scattered {
                buffer: Buffer { base: base.start(), count, layout },
                position,
            },
        }
    }
}

/// The data of a target buffer, relative to the start of its window.
#[derive(Clone, Copy)]
pub(crate) struct TargetBuffer<'a> {
    /// May have wrapped: a datatype's own displacements can lead back into the window.
    pub(crate) offset: u64,
    /// The datatype and its count, unless the data is consecutive from `offset`.
    pub(crate) shape: Option<(&'a Layout, usize)>,
}

impl<'a> TargetBuffer<'a> {
    /// The offsets from the lowest to the highest byte of the buffer, which has at least `len` bytes of data.
    #[inline(always)]
    pub(crate) fn bounds(self, len: usize) -> Range<u64> {
        let footprint = self.shape.and_then(|(layout, count)| layout.footprint(count));
        let (low, high) = footprint.map_or((0, len as isize), |all| (all.low, all.high));
        self.offset.wrapping_add_signed(low as i64)..self.offset.wrapping_add_signed(high as i64)
    }

    /// The offset and the length of each block among `len` bytes of data from `position`.
    pub(crate) fn blocks(self, position: usize, len: usize) -> impl Iterator<Item = (u64, usize)> {
        let run = self.shape.is_none().then_some((position as isize, len));
        let blocks = self.shape.map(|(layout, count)| layout.blocks(count, position, len));
        let all = run.into_iter().chain(blocks.into_iter().flatten());
        all.map(move |(start, len)| (self.offset.wrapping_add_signed(start as i64), len))
    }

    /// The data, in a window whose offset zero is at `window_start`.
    #[inline]
    pub(crate) fn within(self, window_start: *mut u8) -> Operand<'a> {
        let base = ptr::with_exposed_provenance_mut(
            window_start.expose_provenance().wrapping_add(self.offset as usize),
        );
        match self.shape {
            None => Operand::Run(base),
            Some((layout, count)) => {
                Operand::Scattered { buffer: Buffer { base, count, layout }, position: 0 }
            }
        }
    }
}

/// An action with its operands, on `len` bytes of target data.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    /// What to do.
    pub action: Action,
    /// The data to write or to combine, if the action takes any.
    pub origin: Operand<'a>,
    /// The element that a compare-and-swap expects.
    pub compare: *const u8,
    /// Where the target's old data goes, if the action fetches.
    pub result: Operand<'a>,
    /// A multiple of the action's element, and for a compare-and-swap one element.
    pub len: usize,
}

impl<'a> Operation<'a> {
    /// An operation whose operands are packed: the origin's data, then the value to compare with.
    #[inline]
    pub fn packed(action: Action, operands: *const u8, result: *mut u8, len: usize) -> Self {
        let (origin, result) = (Operand::Run(operands.cast_mut()), Operand::Run(result));
        Self { action, origin, compare: operands.wrapping_add(len), result, len }
    }

    /// The part that covers `len` bytes from `position`.
    #[inline]
    pub fn slice(self, position: usize, len: usize) -> Self {
        Self { origin: self.origin.skip(position), result: self.result.skip(position), len, ..self }
    }

    /// Writes the operands as [`Self::packed`] takes them.
    ///
    /// # Safety
    /// They must be readable by the CPU, and `to` writable for the action's operand length.
    #[inline(always)]
    pub(crate) unsafe fn pack(self, to: *mut u8) {
        // SAFETY: `operand_len` covers both copies.
        unsafe {
            if self.action.writes() {
                Operand::Run(to).copy_from(self.origin, self.len);
            }
            if let Action::CompareSwap(_) = self.action {
                to.add(self.len).copy_from_nonoverlapping(self.compare, self.len);
            }
        }
    }

    /// The first address of the origin's data, of the value to compare with and of the result, where used.
    #[inline(always)]
    pub fn buffers(self) -> [Option<*const u8>; 3] {
        [
            self.action.writes().then(|| self.origin.address().cast_const()),
            matches!(self.action, Action::CompareSwap(_)).then_some(self.compare),
            self.action.fetches().then(|| self.result.address().cast_const()),
        ]
    }
}

/// An operation with its target buffer.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub(crate) operation: Operation<'a>,
    pub(crate) target: TargetBuffer<'a>,
    /// The target's counter to raise once the operation is applied.
    pub(crate) notify: Option<u8>,
}

impl Outgoing<'_> {
    /// The longest flag or counter that another rank is taken to poll.
    const FLAG_LEN: usize = 64;

    #[inline]
    pub(crate) fn is_short(&self) -> bool {
        self.operation.len <= Self::FLAG_LEN
    }

    /// Whether it may be how the program tells another rank that some data is there.
    #[inline]
    pub(crate) fn may_be_flag(&self) -> bool {
        self.notify.is_some() || self.is_short() && self.operation.action.writes()
    }

    /// Whether the program may count on its coming after writes to other targets.
    #[inline(always)]
    pub(crate) fn may_follow_writes(&self) -> bool {
        self.may_be_flag() || self.operation.action.fetches()
    }
}

/// An operation that has passed the window's check. No protocol can be started with anything else.
#[derive(Clone, Copy)]
pub(crate) struct Checked<'a>(Outgoing<'a>);

impl<'a> Checked<'a> {
    /// # Safety
    /// The target buffer must lie in the target's window, unless that is dynamic, and each operand must be valid
    /// for the operation until it is locally complete.
    #[inline]
    pub(crate) unsafe fn new(outgoing: Outgoing<'a>) -> Self {
        Self(outgoing)
    }
}

impl<'a> Deref for Checked<'a> {
    type Target = Outgoing<'a>;

    #[inline]
    fn deref(&self) -> &Outgoing<'a> {
        &self.0
    }
}

/// A [`Checked`] operation that outlives its call.
pub(crate) struct OwnedChecked {
    action: Action,
    origin: OwnedOperand,
    compare: Span,
    result: OwnedOperand,
    len: usize,
    offset: u64,
    shape: Option<(Layout, usize)>,
    notify: Option<u8>,
}

impl OwnedChecked {
    pub(crate) fn new(checked: &Checked<'_>) -> Self {
        let Outgoing { operation, target, notify } = checked.0;
        Self {
            action: operation.action,
            origin: OwnedOperand::new(operation.origin),
            compare: Span::new(operation.compare.cast_mut(), 0),
            result: OwnedOperand::new(operation.result),
            len: operation.len,
            offset: target.offset,
            shape: target.shape.map(|(layout, count)| (layout.clone(), count)),
            notify,
        }
    }

    pub(crate) fn get(&self) -> Checked<'_> {
        let Self { action, len, offset, notify, .. } = *self;
        let (origin, compare, result) =
            (self.origin.get(), self.compare.start(), self.result.get());
        let shape = self.shape.as_ref().map(|(layout, count)| (layout, *count));
        let operation = Operation { action, origin, compare, result, len };
        Checked(Outgoing { operation, target: TargetBuffer { offset, shape }, notify })
    }
}

/// An indexed call that has passed the window's check, but for its indices.
#[derive(Clone, Copy)]
pub struct CheckedRows<'a> {
    /// What it does to each row.
    pub action: Action,
    pub(crate) origin: *const u8,
    pub(crate) result: *mut u8,
    pub(crate) width: usize,
    pub(crate) layout: &'a Layout,
    /// That of one row.
    pub footprint: Footprint,
    /// The bytes from one row to the next.
    pub stride: usize,
    /// Whether rows can share an operation: each is one run from its start, and no result overwrites the origin.
    pub can_join: bool,
}

impl<'a> CheckedRows<'a> {
    /// The operation on the one row that is `position` bytes into the arrays.
    pub fn operation(&self, position: usize) -> Operation<'a> {
        let Self { action, width: count, layout, footprint, .. } = *self;
        let row = |array: *mut u8| {
            Operand::new(Buffer { base: array.wrapping_add(position), count, layout }, footprint)
        };
        let (origin, result) = (row(self.origin.cast_mut()), row(self.result));
        Operation { action, origin, compare: ptr::null(), result, len: footprint.len }
    }

    /// The row that is `offset` bytes into a window.
    pub(crate) fn target(&self, offset: usize) -> TargetBuffer<'a> {
        match self.footprint.contiguous {
            true => {
                TargetBuffer { offset: (offset + self.footprint.low as usize) as u64, shape: None }
            }
            false => TargetBuffer { offset: offset as u64, shape: Some((self.layout, self.width)) },
        }
    }
}
