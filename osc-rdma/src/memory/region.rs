//! What a window exposes, the target's own check of each fragment, and applying it by the CPU.
//!
//! An origin that has mapped its target calls [`apply`] on its own buffers. A target calls it on the
//! bytes of a message. So every path takes the same locks and computes the same results.

use std::ptr::{self, NonNull};

use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::{attached::Attached, device::MemoryKind};
use crate::{
    cpu::{self, Guarded, Row, Rows},
    error::{AttachRefusal, Error, Result},
    layout::Layout,
    operation::{Action, Operand, Operation, TargetBuffer},
    range_lock::RangeLocks,
    reduce::Reduction,
    span::Span,
    wire::{Fragment, Partial, Refusal},
};

/// The memory that a rank exposes in a window.
pub(crate) struct Regions(Contents);

enum Contents {
    Fixed(Span, MemoryKind),
    /// Offsets are addresses. One operation stays within one kind of memory.
    Dynamic {
        host: Attached,
        device: Attached,
        max_attach: usize,
    },
}

/// The operations of one origin whose first fragment was refused, by offset and count, so that their
/// other fragments write nothing either.
#[derive(Default)]
pub(crate) struct RefusedOperations(ThinVec<(u64, u64, Refusal)>);

impl Regions {
    pub(crate) fn fixed(memory: Span, kind: MemoryKind) -> Self {
        Self(Contents::Fixed(memory, kind))
    }

    pub(crate) fn dynamic(max_attach: usize) -> Self {
        Self(Contents::Dynamic {
            host: Attached::default(),
            device: Attached::default(),
            max_attach,
        })
    }

    pub(crate) fn is_dynamic(&self) -> bool {
        matches!(self.0, Contents::Dynamic { .. })
    }

    pub(crate) fn has_attached_device_memory(&self) -> bool {
        matches!(&self.0, Contents::Dynamic { device, .. } if device.regions() > 0)
    }

    pub(crate) fn attach(&mut self, memory: Span, kind: MemoryKind) -> Result<()> {
        match &mut self.0 {
            Contents::Fixed(..) => Err(Error::NotDynamic),
            Contents::Dynamic { host, device, max_attach }
                if host.regions() + device.regions() >= *max_attach =>
            {
                let (start, len) = (memory.start().addr(), memory.len());
                Err(Error::CannotAttach { start, len, reason: AttachRefusal::TooMany })
            }
            Contents::Dynamic { host, .. } if kind == MemoryKind::Host => host.attach(memory),
            Contents::Dynamic { device, .. } => device.attach(memory),
        }
    }

    pub(crate) fn detach(&mut self, start: usize) -> Result<()> {
        match &mut self.0 {
            Contents::Fixed(..) => Err(Error::NotDynamic),
            Contents::Dynamic { host, device, .. } => {
                host.detach(start).or_else(|_| device.detach(start))
            }
        }
    }

    /// The region of a dynamic window that has the byte at `address`.
    pub(crate) fn attached_at(&self, address: u64) -> Option<(Span, MemoryKind)> {
        let Contents::Dynamic { host, device, .. } = &self.0 else { return None };
        [(host, MemoryKind::Host), (device, MemoryKind::Device)]
            .into_iter()
            .find_map(|(attached, kind)| Some((attached.around(address as usize)?, kind)))
    }

    /// The address of offset zero.
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        match self.0 {
            Contents::Fixed(span, _) => span.start(),
            Contents::Dynamic { .. } => ptr::null_mut(),
        }
    }

    /// The kind of the bytes `low..high` from `offset`, if all of them are exposed.
    #[inline]
    pub(crate) fn check(
        &self,
        offset: u64,
        low: isize,
        high: isize,
    ) -> Result<MemoryKind, Refusal> {
        let (start, end) =
            (offset.wrapping_add_signed(low as i64), offset.wrapping_add_signed(high as i64));
        let covers = |attached: &Attached| attached.covers(start as usize, end as usize);
        match &self.0 {
            _ if start > end => Err(Refusal::NotExposed { start, end }),
            Contents::Fixed(span, kind) if end <= span.len() as u64 => Ok(*kind),
            Contents::Dynamic { host, .. } if covers(host) => Ok(MemoryKind::Host),
            Contents::Dynamic { device, .. } if covers(device) => Ok(MemoryKind::Device),
            _ => Err(Refusal::NotExposed { start, end }),
        }
    }

    /// The target data of a fragment, if it is well-formed and all of its operation is exposed.
    #[inline(always)]
    pub(crate) fn locate<'a>(
        &self,
        fragment: &Fragment,
        layout: Option<&'a Layout>,
        refused: &mut RefusedOperations,
    ) -> Result<(Operand<'a>, MemoryKind), Refusal> {
        let Fragment { action, offset, .. } = *fragment;
        let (len, unit) = (fragment.len as usize, action.unit());
        let is_swap = matches!(action, Action::CompareSwap(_));
        if len != unit && (is_swap || len == 0 || !len.is_multiple_of(unit)) {
            return Err(Refusal::Malformed);
        }
        match fragment.part {
            None => {
                let kind = self.check(offset, 0, len as isize)?;
                Ok((TargetBuffer { offset, shape: None }.within(self.start()), kind))
            }
            Some(_) if is_swap => Err(Refusal::Malformed),
            Some(part) => self.locate_part((action, offset, len), part, layout, &mut refused.0),
        }
    }

    #[inline(never)]
    fn locate_part<'a>(
        &self,
        (action, offset, len): (Action, u64, usize),
        part: Partial,
        layout: Option<&'a Layout>,
        refused: &mut ThinVec<(u64, u64, Refusal)>,
    ) -> Result<(Operand<'a>, MemoryKind), Refusal> {
        let (count, position) = (part.count as usize, part.position as usize);
        let shape = layout.map(|layout| (layout, count));
        let matches_action = |layout: &Layout| {
            let lenient = layout.element().and_then(|element| element.as_unsigned());
            action.element().is_none() || [layout.element(), lenient].contains(&action.element())
        };
        let is_sound = layout.map_or(part.layout.is_none(), matches_action)
            && position.is_multiple_of(action.unit());
        let layout = layout.unwrap_or(Layout::bytes());
        let whole = layout
            .footprint(count)
            .filter(|whole| is_sound && len <= whole.len && position <= whole.len - len);
        let whole = whole.ok_or(Refusal::Malformed)?;
        let is_last = position + len == whole.len;

        let is_this = |&(at, of, _): &(u64, u64, Refusal)| (at, of) == (offset, part.count);
        if position > 0
            && let Some(index) = refused.iter().position(is_this)
        {
            return Err(if is_last { refused.swap_remove(index).2 } else { refused[index].2 });
        }
        // The gaps in a datatype need not be attached. The first fragment then has all blocks checked.
        let checked = self.check(offset, whole.low, whole.high).or_else(|refusal| {
            let Contents::Dynamic { host, device, .. } = &self.0 else { return Err(refusal) };
            // A datatype may repeat blocks almost without end. One without repeats has a bad byte among
            // its first few if it is longer than all that is attached, so the walk can stop there.
            let all = whole.len.min(host.bytes() + device.bytes() + 1).max(len);
            let blocks = layout.blocks(count, position, if position == 0 { all } else { len });
            let mut kinds =
                blocks.map(|(start, len)| self.check(offset, start, start + len as isize));
            let first = kinds.next().unwrap_or(Err(refusal))?;
            kinds.try_fold(
                first,
                |first, kind| if kind? == first { Ok(first) } else { Err(refusal) },
            )
        });
        match checked {
            _ if position > 0 => {}
            // An origin with less data than its target buffer never sends a last fragment.
            Ok(_) => refused.retain(|operation| !is_this(operation)),
            Err(_) if is_last => {}
            Err(refusal) => refused.push((offset, part.count, refusal)),
        }
        Ok((TargetBuffer { offset, shape }.within(self.start()).skip(position), checked?))
    }
}

/// Carries out `operation` on `target` in host memory, under its owner's `locks`. The owner's address zero
/// would be at `owner_zero` in this process. The result may overlap the origin's data.
///
/// # Safety
/// `target` must have `len` bytes of window memory, and the operands must be host memory that is valid
/// for the action. For a compare-and-swap all of them must be runs.
#[inline(always)]
pub unsafe fn apply(
    operation: Operation<'_>,
    target: Operand<'_>,
    owner_zero: *mut u8,
    locks: &RangeLocks,
) {
    use Operand::Run;
    let Operation { action, origin, compare, result, len } = operation;
    let in_owner = |at: *mut u8| at.addr().wrapping_sub(owner_zero.addr());
    // SAFETY: each call gets the operands that its action uses, which the caller vouches for.
    unsafe {
        match (action, target, origin, result) {
            (Action::Put, ..) => target.copy_from(origin, len),
            (Action::Get, ..) => result.copy_from(target, len),
            (Action::Accumulate(reduction), Run(at), Run(origin), _) => {
                cpu::accumulate_contiguous(at, in_owner(at), locks, origin, None, len, reduction);
            }
            (Action::GetAccumulate(reduction), ..) if origin.may_overlap(result, len) => {
                fetch_over_origin(reduction, [origin, result], target, len, owner_zero, locks);
            }
            (Action::GetAccumulate(reduction), Run(at), Run(origin), Run(result)) => {
                let result = NonNull::new(result);
                cpu::accumulate_contiguous(at, in_owner(at), locks, origin, result, len, reduction);
            }
            (Action::Accumulate(reduction) | Action::GetAccumulate(reduction), ..) => {
                let target = Guarded { cursor: target.cursor(len), owner_zero, locks };
                let result = action.fetches().then(|| result.cursor(len));
                cpu::accumulate(target, origin.cursor(len), result, len, reduction);
            }
            (Action::CompareSwap(_), Run(at), Run(origin), Run(result)) => {
                cpu::compare_and_swap(at, in_owner(at), locks, origin, compare, result, len);
            }
            (Action::CompareSwap(_), ..) => unreachable!("a compare-and-swap works on one element"),
        }
    }
}

/// As [`apply`], for rows. The `owner` has the window at this address, and these locks.
///
/// # Safety
/// Each row must be valid in the window, and in the arrays that the action uses, which must not overlap.
pub(crate) unsafe fn apply_rows(
    action: Action,
    rows: Rows<impl Fn(usize) -> Row + Copy>,
    origin: *const u8,
    result: *mut u8,
    owner: (usize, &RangeLocks),
) {
    // SAFETY: the caller's promise.
    unsafe {
        match action {
            Action::Put => rows.put(origin),
            Action::Get => rows.get_into(result),
            Action::Accumulate(reduction) | Action::GetAccumulate(reduction) => {
                rows.accumulate(owner, origin, action.fetches().then_some(result), reduction)
            }
            Action::CompareSwap(_) => unreachable!("no indexed call compares"),
        }
    }
}

/// As [`apply`] for a get-accumulate, on a copy of the origin's data, which the result would overwrite.
#[cold]
#[inline(never)]
unsafe fn fetch_over_origin(
    reduction: Reduction,
    [origin, result]: [Operand<'_>; 2],
    target: Operand<'_>,
    len: usize,
    owner_zero: *mut u8,
    locks: &RangeLocks,
) {
    let action = Action::GetAccumulate(reduction);
    let mut copy = SmallVec::<[u8; 64]>::from_elem(0, action.operand_len(len));
    let target = Guarded { cursor: target.cursor(len), owner_zero, locks };
    // SAFETY: the caller's promise, and the copy has the action's operand length.
    unsafe {
        Operation { action, origin, compare: ptr::null(), result, len }.pack(copy.as_mut_ptr());
        let origin = Operand::Run(copy.as_mut_ptr()).cursor(len);
        cpu::accumulate(target, origin, Some(result.cursor(len)), len, reduction);
    }
}
