//! One access at a time, one element at a time, in the plainest arithmetic.

use std::ops::Range;

use osc_rdma::reduce::{Element, Op};

use super::{Access, Verb};

/// The elements that programs use. Which bits mean what is the kernels' business, and tested there.
pub(super) const ELEMENTS: [Element; 6] = [
    Element::U8,
    Element::U32,
    Element::U64,
    Element::U128,
    Element::PairI16I32,
    Element::PairI64I32,
];

/// The commutative operations on `element`.
pub(super) fn operations(element: Element) -> &'static [Op] {
    match element.is_comparable() {
        true => &[Op::Sum, Op::Prod, Op::Max, Op::BitXor, Op::BitAnd, Op::LogicalXor],
        false => &[Op::MinLoc, Op::MaxLoc],
    }
}

/// The bytes of an element's value, and of its location if it is a pair.
fn fields(element: Element) -> [Range<usize>; 2] {
    match element {
        Element::PairI16I32 => [0..2, 4..8],
        Element::PairI64I32 => [0..8, 8..12],
        _ => [0..element.size(), 0..0],
    }
}

/// Each field is kept in the high bytes, so that it compares and wraps as it does in its own width.
type Value = [u128; 2];

fn load(element: Element, memory: &[u8], slot: usize) -> Value {
    fields(element).map(|field| {
        let mut bytes = [0; 16];
        bytes[16 - field.len()..].copy_from_slice(&memory[slot * element.extent()..][field]);
        u128::from_le_bytes(bytes)
    })
}

fn store(element: Element, memory: &mut [u8], slot: usize, value: Value) {
    for (field, value) in fields(element).into_iter().zip(value) {
        let bytes = &value.to_le_bytes()[16 - field.len()..];
        memory[slot * element.extent()..][field].copy_from_slice(bytes);
    }
}

fn combine(op: Op, element: Element, old: Value, new: Value) -> Value {
    let ([a, i], [b, j], unused_bits) = (old, new, 128 - 8 * element.size());
    let scalar = |value| [value, 0];
    match op {
        Op::NoOp => old,
        Op::Replace => new,
        Op::Sum => scalar(a.wrapping_add(b)),
        Op::Prod => scalar(a.wrapping_mul(b >> unused_bits)),
        Op::Max => scalar(a.max(b)),
        Op::BitXor => scalar(a ^ b),
        Op::BitAnd => scalar(a & b),
        Op::LogicalXor => scalar(u128::from((a != 0) != (b != 0)) << unused_bits),
        Op::MinLoc | Op::MaxLoc if a == b => [a, (i as i128).min(j as i128) as u128],
        Op::MinLoc | Op::MaxLoc if ((a as i128) < b as i128) == (op == Op::MinLoc) => old,
        Op::MinLoc | Op::MaxLoc => new,
        _ => unreachable!("programs do not use {op:?}"),
    }
}

/// Applies `access` to the memory that its target datatype lies in, and notes what it must fetch.
pub(super) fn apply(access: &mut Access, memory: &mut [u8]) {
    let Access { verb, target, origin, compare, result, expected, .. } = access;
    let element = target.element;
    for (index, &slot) in target.slots.iter().enumerate() {
        let old = load(element, memory, slot);
        let operand = load(element, &origin.memory, origin.datatype.slots[index]);
        let (op, fetches) = match *verb {
            Verb::Put => (Op::Replace, false),
            Verb::Get => (Op::NoOp, true),
            Verb::Accumulate(op) => (op, false),
            Verb::GetAccumulate(op) => (op, true),
            Verb::CompareSwap => {
                (if old == load(element, compare, 0) { Op::Replace } else { Op::NoOp }, true)
            }
        };
        store(element, memory, slot, combine(op, element, old, operand));
        if fetches {
            store(element, expected, result.datatype.slots[index], old);
        }
    }
}
