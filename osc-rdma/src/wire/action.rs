//! An action as three bytes: its tag, which is also that of a fragment's record, its operation and its element.

use crate::{
    operation::Action,
    reduce::{Element, Op, Reduction},
};

pub(super) const PUT: u8 = 19;
pub(super) const GET: u8 = 20;
pub(super) const ACCUMULATE: u8 = 21;
pub(super) const GET_ACCUMULATE: u8 = 22;
pub(super) const COMPARE_SWAP: u8 = 23;

/// Stands for an absent operation or element.
const NONE: u8 = 0xff;

#[inline(always)]
pub(super) fn encode(action: Action) -> [u8; 3] {
    let codes = |reduction: Reduction| {
        (reduction.op().code(), reduction.element().map_or(NONE, Element::code))
    };
    let (tag, (op, element)) = match action {
        Action::Put => (PUT, (NONE, NONE)),
        Action::Get => (GET, (NONE, NONE)),
        Action::Accumulate(reduction) => (ACCUMULATE, codes(reduction)),
        Action::GetAccumulate(reduction) => (GET_ACCUMULATE, codes(reduction)),
        Action::CompareSwap(element) => (COMPARE_SWAP, (NONE, element.code())),
    };
    [tag, op, element]
}

#[inline(always)]
pub(super) fn decode([tag, op, element]: [u8; 3]) -> Option<Action> {
    let element = if element == NONE { None } else { Some(Element::from_code(element)?) };
    let reduction = || Reduction::new(Op::from_code(op)?, element);
    Some(match tag {
        PUT => Action::Put,
        GET => Action::Get,
        ACCUMULATE => Action::Accumulate(reduction()?),
        GET_ACCUMULATE => Action::GetAccumulate(reduction()?),
        COMPARE_SWAP => Action::CompareSwap(element.filter(|element| element.is_comparable())?),
        _ => return None,
    })
}
