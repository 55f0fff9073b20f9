//! One checked operation, and the one piece of code that applies it to window memory.
//!
//! An origin that has mapped its target calls [`apply`] on its own buffers. A target calls it on the
//! bytes of a message. So every path takes the same locks and computes the same results.

use std::ptr::{self, NonNull};

use crate::{
    Error, Result,
    layout::{Buffer, Cursor, Footprint, Layout},
    memory::Span,
    range_lock::RangeLocks,
    reduce::{Element, Op, Reduction},
    transfer::{self, Guarded},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Put,
    Get,
    Accumulate(Reduction),
    GetAccumulate(Reduction),
    /// Its operand is the new value followed by the one to compare with.
    CompareSwap(Element),
}

impl Action {
    /// Whether data comes back to the origin.
    #[inline(always)]
    pub(crate) fn fetches(self) -> bool {
        !matches!(self, Self::Put | Self::Accumulate(_))
    }

    #[inline(always)]
    pub(crate) fn writes(self) -> bool {
        match self {
            Self::Get => false,
            Self::Accumulate(reduction) | Self::GetAccumulate(reduction) => {
                reduction.op() != Op::NoOp
            }
            Self::Put | Self::CompareSwap(_) => true,
        }
    }

    /// The bytes that the origin supplies for `len` bytes of the target.
    #[inline(always)]
    pub(crate) fn operand_len(self, len: usize) -> usize {
        match self {
            Self::CompareSwap(_) => 2 * len,
            _ if self.writes() => len,
            _ => 0,
        }
    }

    /// The size of the pieces that must stay whole.
    #[inline(always)]
    pub(crate) fn unit(self) -> usize {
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
pub(crate) enum Operand<'a> {
    /// Consecutive bytes.
    Run(*mut u8),
    Scattered {
        buffer: Buffer<'a>,
        position: usize,
    },
}

impl<'a> Operand<'a> {
    /// Stands in for an operand that the action does not use.
    pub(crate) const UNUSED: Self = Self::Run(ptr::null_mut());

    /// The buffer's data, and how many bytes that is.
    #[inline(always)]
    pub(crate) fn of(buffer: Buffer<'a>) -> Result<(Self, usize)> {
        let footprint = footprint(buffer.layout, buffer.count)?;
        let operand = if footprint.contiguous {
            Self::Run(buffer.base.wrapping_offset(footprint.low))
        } else {
            Self::Scattered { buffer, position: 0 }
        };
        Ok((operand, footprint.len))
    }

    #[inline(always)]
    pub(crate) fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Run(start) => Self::Run(start.wrapping_add(bytes)),
            Self::Scattered { buffer, position } => {
                Self::Scattered { buffer, position: position + bytes }
            }
        }
    }

    /// The next `len` bytes, if they are consecutive.
    #[inline(always)]
    pub(crate) fn run(self, len: usize) -> Option<Span> {
        match self {
            Self::Run(start) => Some(Span::new(start, len)),
            Self::Scattered { .. } => None,
        }
    }

    fn cursor(self, len: usize) -> Cursor<'a> {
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
                (Self::Run(to), Operand::Run(from)) => transfer::copy_contiguous(to, from, len),
                _ => transfer::copy(self.cursor(len), from.cursor(len), len),
            }
        }
    }
}

#[inline(always)]
pub(crate) fn footprint(layout: &Layout, count: usize) -> Result<Footprint> {
    match layout.footprint(count) {
        Some(footprint) => Ok(footprint),
        None => Err(Error::CountOverflow { count }),
    }
}

/// The data of a target buffer, relative to the start of its window.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    /// May have wrapped: a datatype's own displacements can lead back into the window.
    pub(crate) offset: u64,
    /// The datatype and its count, unless the data is consecutive from `offset`.
    pub(crate) shape: Option<(&'a Layout, usize)>,
}

impl<'a> Place<'a> {
    /// The data, in a window whose offset zero is at `window_start`.
    #[inline(always)]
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
pub(crate) struct Operation<'a> {
    pub(crate) action: Action,
    pub(crate) origin: Operand<'a>,
    pub(crate) result: Operand<'a>,
    pub(crate) len: usize,
}

/// Carries out `operation` on `target`, which lies in the window that starts at `window_start`.
///
/// # Safety
/// `target` must have `len` bytes of window memory, `origin` the action's operand, and `result` room
/// for `len` bytes if the action fetches. `len` must be a multiple of the action's unit. For a
/// compare-and-swap it must be the unit, and all operands runs.
#[inline(always)]
pub(crate) unsafe fn apply(
    operation: Operation<'_>,
    target: Operand<'_>,
    window_start: *mut u8,
    locks: &RangeLocks,
) {
    use Operand::Run;
    let Operation { action, origin, result, len } = operation;
    let offset_of = |at: *mut u8| at.addr().wrapping_sub(window_start.addr());
    // SAFETY: each call gets the operands that the caller vouched for.
    unsafe {
        match (action, target, origin, result) {
            (Action::Put, ..) => target.copy_from(origin, len),
            (Action::Get, ..) => result.copy_from(target, len),
            (Action::Accumulate(reduction), Run(at), Run(origin), _) => {
                transfer::accumulate_contiguous(
                    at,
                    offset_of(at),
                    locks,
                    origin,
                    None,
                    len,
                    reduction,
                );
            }
            (Action::GetAccumulate(reduction), Run(at), Run(origin), Run(result)) => {
                transfer::accumulate_contiguous(
                    at,
                    offset_of(at),
                    locks,
                    origin,
                    NonNull::new(result),
                    len,
                    reduction,
                );
            }
            (Action::Accumulate(reduction) | Action::GetAccumulate(reduction), ..) => {
                let target = Guarded { cursor: target.cursor(len), window_start, locks };
                let result = action.fetches().then(|| result.cursor(len));
                transfer::accumulate(target, origin.cursor(len), result, len, reduction);
            }
            (Action::CompareSwap(_), Run(at), Run(origin), Run(result)) => {
                transfer::compare_and_swap(
                    at,
                    offset_of(at),
                    locks,
                    origin,
                    origin.add(len),
                    result,
                    len,
                );
            }
            (Action::CompareSwap(_), ..) => unreachable!("a compare-and-swap works on one element"),
        }
    }
}
