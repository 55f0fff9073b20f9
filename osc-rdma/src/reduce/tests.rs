//! Every kernel, at every level that this CPU has, against arithmetic done one element at a time.

use std::sync::Mutex;

use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use super::{Element::*, *};

/// How the oracle reads a scalar.
#[derive(Clone, Copy, PartialEq)]
enum Scalar {
    Signed(usize),
    Unsigned(usize),
    /// Bytes, and the bits of exponent and fraction. x87 has one more bit between those two.
    Float(usize, u32, u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Number(Scalar),
    Complex(Scalar),
    Pair(Scalar, Scalar),
    Logical(usize),
    Bits,
}

fn class(element: Element) -> Class {
    use Scalar::*;
    let (half, single, double, quad) =
        (Float(2, 5, 10), Float(4, 8, 23), Float(8, 11, 52), Float(16, 15, 112));
    let long = if cfg!(target_arch = "x86_64") { Float(16, 15, 63) } else { quad };
    match element {
        I8 | I16 | I32 | I64 | I128 => Class::Number(Signed(element.size())),
        U8 | U16 | U32 | U64 | U128 => Class::Number(Unsigned(element.size())),
        F16 => Class::Number(half),
        BF16 => Class::Number(Float(2, 8, 7)),
        F32 => Class::Number(single),
        F64 => Class::Number(double),
        F128 => Class::Number(quad),
        LongDouble => Class::Number(long),
        ComplexF16 => Class::Complex(half),
        ComplexF32 => Class::Complex(single),
        ComplexF64 => Class::Complex(double),
        ComplexF128 => Class::Complex(quad),
        ComplexLongDouble => Class::Complex(long),
        Logical8 | Logical16 | Logical32 | Logical64 | Logical128 => Class::Logical(element.size()),
        Byte => Class::Bits,
        PairI16I32 | PairI32I32 | PairI64I32 => Class::Pair(Signed(element.size() - 4), Signed(4)),
        PairI64I64 => Class::Pair(Signed(8), Signed(8)),
        PairF32I32 => Class::Pair(single, Signed(4)),
        PairF64I32 => Class::Pair(double, Signed(4)),
        PairLongDoubleI32 => Class::Pair(long, Signed(4)),
        PairF32F32 => Class::Pair(single, single),
        PairF64F64 => Class::Pair(double, double),
    }
}

impl Scalar {
    /// Floats hold only small integers here, on which their arithmetic is exact.
    fn bytes(self, value: i128) -> Vec<u8> {
        let (len, bits) = match self {
            Self::Signed(len) | Self::Unsigned(len) => (len, value as u128),
            Self::Float(len, ..) if value == 0 => (len, 0),
            Self::Float(len, exponent, fraction) => {
                let (magnitude, width) =
                    (value.unsigned_abs(), fraction + u32::from(fraction == 63));
                let power = magnitude.ilog2();
                let biased = u128::from(power + (1 << (exponent - 1)) - 1);
                let significand = (magnitude << (fraction - power)) & ((1 << width) - 1);
                (len, (u128::from(value < 0) << exponent | biased) << width | significand)
            }
        };
        bits.to_le_bytes()[..len].to_vec()
    }

    /// Integers are often zero or equal, and often overflow. Floats are not zero, whose sign would matter.
    fn random(self, rng: &mut TestRng) -> i128 {
        let wide = i128::from(rng.next_u64()) << 64 | i128::from(rng.next_u64());
        match self {
            Self::Float(..) => [-7, -3, -1, 1, 2, 3, 12][rng.next_u32() as usize % 7],
            _ if rng.next_u32().is_multiple_of(2) => wide.rem_euclid(3),
            Self::Signed(len) => wide >> (128 - 8 * len),
            Self::Unsigned(len) => (wide as u128 >> (128 - 8 * len)) as i128,
        }
    }

    fn less(self, a: i128, b: i128) -> bool {
        if matches!(self, Self::Unsigned(_)) { (a as u128) < b as u128 } else { a < b }
    }
}

/// A target, an origin and their result, or `None` if MPI does not allow the operation.
fn example(op: Op, class: Class, rng: &mut TestRng) -> Option<[Vec<u8>; 3]> {
    let (first, second) = match class {
        Class::Number(scalar) => (scalar, None),
        Class::Complex(part) => (part, Some(part)),
        Class::Pair(value, location) => (value, Some(location)),
        Class::Logical(len) => (Scalar::Unsigned(len), None),
        Class::Bits => (Scalar::Unsigned(1), None),
    };
    let [(a, i), (b, j)] =
        [(); 2].map(|()| (first.random(rng), second.map_or(0, |s| s.random(rng))));
    let integer = matches!(class, Class::Number(Scalar::Signed(_) | Scalar::Unsigned(_)));
    let (logical, bitwise) =
        (integer || matches!(class, Class::Logical(_)), integer || class == Class::Bits);
    let result = match (op, class) {
        (Op::Replace, _) => (b, j),
        (Op::NoOp, _) => (a, i),
        (Op::Sum, Class::Number(_) | Class::Complex(_)) => (a.wrapping_add(b), i + j),
        (Op::Prod, Class::Number(_)) => (a.wrapping_mul(b), 0),
        (Op::Prod, Class::Complex(_)) => (a * b - i * j, a * j + i * b),
        (Op::MinLoc | Op::MaxLoc, Class::Pair(..)) if a == b => (a, i.min(j)),
        (Op::Min, Class::Number(_)) | (Op::MinLoc, Class::Pair(..)) if first.less(b, a) => (b, j),
        (Op::Max, Class::Number(_)) | (Op::MaxLoc, Class::Pair(..)) if first.less(a, b) => (b, j),
        (Op::Min | Op::Max, Class::Number(_)) | (Op::MinLoc | Op::MaxLoc, Class::Pair(..)) => {
            (a, i)
        }
        (Op::LogicalAnd, _) if logical => ((a != 0 && b != 0).into(), 0),
        (Op::LogicalOr, _) if logical => ((a != 0 || b != 0).into(), 0),
        (Op::LogicalXor, _) if logical => (((a != 0) != (b != 0)).into(), 0),
        (Op::BitAnd, _) if bitwise => (a & b, 0),
        (Op::BitOr, _) if bitwise => (a | b, 0),
        (Op::BitXor, _) if bitwise => (a ^ b, 0),
        _ => return None,
    };
    let pack = |(x, y)| [first.bytes(x), second.map_or(Vec::new(), |s| s.bytes(y))].concat();
    Some([(a, i), (b, j), result].map(pack))
}

fn check(level: Level, op: Op, element: Element, rng: &mut TestRng) {
    // A reduction's entry lives for ever. Listed here, it is no leak to a memory checker.
    static KEPT: Mutex<Vec<Reduction>> = Mutex::new(Vec::new());
    let reduction =
        Entry::new(level, op, Some(element)).map(|entry| Reduction(Box::leak(entry.into())));
    KEPT.lock().unwrap().extend(reduction);
    let legal = example(op, class(element), rng).is_some();
    assert_eq!(reduction.is_some(), legal, "{op:?} on {element:?}");
    let Some(reduction) = reduction else { return };
    // The longest passes through the unrolled loop, the narrower one after it, and the scalar tail.
    for count in [0, 1, 2, 3, 700 / element.size() + 1] {
        let skew = rng.next_u32() as usize % 64;
        let mut sides = [vec![0xaa; skew], vec![0xbb; 1], vec![0xaa; skew]];
        for _ in 0..count {
            let example = example(op, class(element), rng).unwrap();
            sides.iter_mut().zip(example).for_each(|(side, value)| side.extend(value));
        }
        let [mut target, origin, expected] = sides.map(|side| [side, vec![0xcc; 64]].concat());
        let len = count * reduction.unit();
        // SAFETY: both sides have `count` elements from there.
        unsafe { reduction.kernel()(target[skew..].as_mut_ptr(), origin[1..].as_ptr(), len) };
        assert_eq!(target, expected, "{op:?} on {count} of {element:?} with {level:?}");
    }
}

#[test]
fn every_kernel_agrees_with_the_oracle_and_exists_only_where_mpi_allows() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    for level in Level::available() {
        for element in Element::ALL {
            Op::ALL.into_iter().for_each(|op| check(level, op, element, &mut rng));
        }
    }
}

#[test]
fn a_mixed_type_can_only_be_replaced_or_read() {
    let legal = Op::ALL.into_iter().filter_map(|op| Reduction::new(op, None));
    let legal: Vec<_> = legal.map(|reduction| (reduction.op(), reduction.unit())).collect();
    assert_eq!(legal, [(Op::Replace, 1), (Op::NoOp, 1)]);
}

#[test]
fn codes_name_each_value_and_nothing_else() {
    assert!(Op::ALL.into_iter().all(|op| Op::from_code(op.code()) == Some(op)));
    assert!(Element::ALL.into_iter().all(|it| Element::from_code(it.code()) == Some(it)));
    assert_eq!(Op::from_code(Op::ALL.len() as u8), None);
    assert_eq!(Element::from_code(Element::ALL.len() as u8), None);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn long_double_keeps_all_its_precision_and_its_padding() {
    let long = |value| Scalar::Float(16, 15, 63).bytes(value);
    let (mut target, mut expected) = (long(1 << 63), long((1 << 63) + 1));
    target[10..].fill(0xee);
    expected[10..].fill(0xee);
    let sum = Reduction::new(Op::Sum, Some(LongDouble)).unwrap();
    // SAFETY: one element on both sides.
    unsafe { sum.kernel()(target.as_mut_ptr(), long(1).as_ptr(), 16) };
    assert_eq!(target, expected);
}
