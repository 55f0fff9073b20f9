//! Which operations MPI allows on which elements, and the kernel for each.

use super::{
    Element, Op,
    arithmetic::*,
    floats::{BFloat, Half, LongDouble, Quad},
    kernel::{Kernel, Level, padded, portable},
};
use crate::moves::copy_contiguous;

/// `None` if MPI does not allow `op` on `element`.
pub(super) fn kernel(level: Level, op: Op, element: Option<Element>) -> Option<Kernel> {
    // Types that gain nothing from vectors are compiled once.
    macro_rules! pick {
        (vector, $combine:ty, $type:ty) => {
            Some(level.vector::<$combine, $type>())
        };
        (scalar, $combine:ty, $type:ty) => {
            Some(portable::<$combine, $type> as Kernel)
        };
    }
    macro_rules! only {
        ($how:ident, $($op:ident => $combine:ty, $type:ty;)*) => {
            match op {
                $(Op::$op => pick!($how, $combine, $type),)*
                _ => None,
            }
        };
    }
    macro_rules! bitwise {
        ($how:ident $bits:ty) => {
            only!($how, BitAnd => And, $bits; BitOr => Or, $bits; BitXor => Xor, $bits;)
        };
    }
    macro_rules! logical {
        ($how:ident $bits:ty) => {
            only!($how, LogicalAnd => Both, $bits; LogicalOr => Either, $bits; LogicalXor => OneOf, $bits;)
        };
    }
    // Only comparisons tell signed from unsigned, so the two share all other kernels.
    macro_rules! real {
        ($how:ident $ordered:ty, $type:ty) => {
            only!($how, Sum => Sum, $type; Prod => Prod, $type; Min => Min, $ordered; Max => Max, $ordered;)
        };
    }
    macro_rules! integer {
        ($how:ident $ordered:ty, $bits:ty) => {
            real!($how $ordered, $bits).or(logical!($how $bits)).or(bitwise!($how $bits))
        };
    }
    macro_rules! complex {
        ($how:ident $part:ty) => {
            only!($how, Sum => Sum, $part; Prod => ComplexProd, ($part, $part);)
        };
    }
    macro_rules! pair {
        ($pair:ty) => {
            only!(scalar, MinLoc => MinLoc, $pair; MaxLoc => MaxLoc, $pair;)
        };
    }

    match op {
        Op::Replace => return Some(copy_contiguous),
        Op::NoOp => return Some(|_, _, _| ()),
        _ => {}
    }
    match element? {
        Element::I8 => integer!(vector i8, u8),
        Element::I16 => integer!(vector i16, u16),
        Element::I32 => integer!(vector i32, u32),
        Element::I64 => integer!(vector i64, u64),
        Element::I128 => integer!(scalar i128, u128),
        Element::U8 => integer!(vector u8, u8),
        Element::U16 => integer!(vector u16, u16),
        Element::U32 => integer!(vector u32, u32),
        Element::U64 => integer!(vector u64, u64),
        Element::U128 => integer!(scalar u128, u128),
        Element::F16 => real!(vector Half, Half),
        Element::BF16 => real!(vector BFloat, BFloat),
        Element::F32 => real!(vector f32, f32),
        Element::F64 => real!(vector f64, f64),
        Element::F128 => real!(scalar Quad, Quad),
        Element::LongDouble => real!(scalar LongDouble, LongDouble),
        Element::ComplexF16 => complex!(vector Half),
        Element::ComplexF32 => complex!(vector f32),
        Element::ComplexF64 => complex!(vector f64),
        Element::ComplexF128 => complex!(scalar Quad),
        Element::ComplexLongDouble => complex!(scalar LongDouble),
        Element::Logical8 => logical!(vector u8),
        Element::Logical16 => logical!(vector u16),
        Element::Logical32 => logical!(vector u32),
        Element::Logical64 => logical!(vector u64),
        Element::Logical128 => logical!(scalar u128),
        Element::Byte => bitwise!(vector u8),
        Element::PairI16I32 => pair!((i16, i32)),
        Element::PairI32I32 => pair!((i32, i32)),
        Element::PairI64I32 => pair!((i64, i32)),
        Element::PairI64I64 => pair!((i64, i64)),
        Element::PairF32I32 => pair!((f32, i32)),
        Element::PairF64I32 => pair!((f64, i32)),
        Element::PairLongDoubleI32 => pair!((LongDouble, i32)),
        Element::PairF32F32 => pair!((f32, f32)),
        Element::PairF64F64 => pair!((f64, f64)),
    }
}

/// The kernel of `MINLOC` or `MAXLOC` whose target is a C array of pairs with padding.
pub(super) fn padded_kernel<const IS_ORIGIN_PADDED: bool>(
    op: Op,
    element: Element,
) -> Option<Kernel> {
    macro_rules! pair {
        ($value:ty) => {
            match op {
                Op::MinLoc => Some(padded::<MinLoc, $value, IS_ORIGIN_PADDED>),
                Op::MaxLoc => Some(padded::<MaxLoc, $value, IS_ORIGIN_PADDED>),
                _ => None,
            }
        };
    }
    match element {
        Element::PairI16I32 => pair!(i16),
        Element::PairI64I32 => pair!(i64),
        Element::PairF64I32 => pair!(f64),
        Element::PairLongDoubleI32 => pair!(LongDouble),
        _ => None,
    }
}
