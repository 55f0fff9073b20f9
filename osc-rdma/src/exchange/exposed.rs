//! What a window exposes, and the checks that an access passes before it touches any of it.

use std::ptr;

use crate::{
    attached::Attached,
    layout::Layout,
    memory::Span,
    operation::{Action, Operand, Place},
    wire::{Access, Fault, Part},
};

/// The memory that a rank exposes in a window.
pub(crate) enum Exposed {
    Fixed(Span),
    /// Offsets are addresses.
    Dynamic(Attached),
}

impl Exposed {
    #[inline(always)]
    pub(super) fn start(&self) -> *mut u8 {
        match self {
            Self::Fixed(span) => span.start(),
            Self::Dynamic(_) => ptr::null_mut(),
        }
    }

    /// Fails unless all of the bytes `low..high` from `offset` are exposed.
    #[inline(always)]
    pub(super) fn check(&self, offset: u64, low: isize, high: isize) -> Result<(), Fault> {
        let (start, end) =
            (offset.wrapping_add_signed(low as i64), offset.wrapping_add_signed(high as i64));
        let is_exposed = start <= end
            && match self {
                Self::Fixed(span) => end <= span.len() as u64,
                Self::Dynamic(attached) => attached.covers(start as usize, end as usize),
            };
        if is_exposed { Ok(()) } else { Err(Fault::NotExposed { start, end }) }
    }
}

/// The operations of one origin whose first fragment was refused, by offset and count, so that their
/// other fragments write nothing either.
#[derive(Default)]
pub(super) struct Gate {
    refused: Vec<(u64, u64, Fault)>,
}

impl Gate {
    /// The target data of an access, if it is well-formed and all of its operation is exposed.
    #[inline(always)]
    pub(super) fn locate<'a>(
        &mut self,
        memory: &Exposed,
        access: &Access,
        layout: Option<&'a Layout>,
    ) -> Result<Operand<'a>, Fault> {
        let (len, unit) = (access.len as usize, access.action.unit());
        let is_swap = matches!(access.action, Action::CompareSwap(_));
        if len != unit && (is_swap || len == 0 || !len.is_multiple_of(unit)) {
            return Err(Fault::Malformed);
        }
        match access.part {
            None => {
                memory.check(access.offset, 0, len as isize)?;
                Ok(Place { offset: access.offset, shape: None }.within(memory.start()))
            }
            Some(_) if is_swap => Err(Fault::Malformed),
            Some(part) => {
                self.locate_part(memory, (access.action, access.offset, len), part, layout)
            }
        }
    }

    #[inline(never)]
    fn locate_part<'a>(
        &mut self,
        memory: &Exposed,
        (action, offset, len): (Action, u64, usize),
        part: Part,
        layout: Option<&'a Layout>,
    ) -> Result<Operand<'a>, Fault> {
        let (count, position) = (part.count as usize, part.position as usize);
        let shape = layout.map(|layout| (layout, count));
        let matches_action =
            |layout: &Layout| action.element().is_none() || action.element() == layout.element();
        let is_sound = layout.map_or(part.layout.is_none(), matches_action)
            && position.is_multiple_of(action.unit());
        let layout = layout.unwrap_or(Layout::bytes());
        let whole = layout
            .footprint(count)
            .filter(|whole| is_sound && len <= whole.len && position <= whole.len - len);
        let whole = whole.ok_or(Fault::Malformed)?;
        let is_last = position + len == whole.len;

        if position > 0
            && let Some(index) =
                self.refused.iter().position(|&(at, of, _)| (at, of) == (offset, part.count))
        {
            return Err(if is_last {
                self.refused.swap_remove(index).2
            } else {
                self.refused[index].2
            });
        }
        // The gaps in a datatype need not be attached. The first fragment then answers for all blocks.
        let checked = memory.check(offset, whole.low, whole.high).or_else(|fault| match memory {
            Exposed::Fixed(_) => Err(fault),
            Exposed::Dynamic(attached) => {
                // More data than is attached has a byte outside, or repeats itself, perhaps endlessly.
                let decisive = whole.len.min(attached.bytes() + 1).max(len);
                layout
                    .blocks(count, position, if position == 0 { decisive } else { len })
                    .try_for_each(|(start, len)| memory.check(offset, start, start + len as isize))
            }
        });
        match checked {
            _ if position > 0 => {}
            // An origin with less data than its target buffer never sends a last fragment.
            Ok(()) => self.refused.retain(|&(at, of, _)| (at, of) != (offset, part.count)),
            Err(_) if is_last => {}
            Err(fault) => self.refused.push((offset, part.count, fault)),
        }
        checked.map(|()| Place { offset, shape }.within(memory.start()).skip(position))
    }
}
