//! The floating-point formats that Rust has no type for.

use half::bf16;
use rustc_apfloat::Float;
pub(super) use rustc_apfloat::ieee::Quad;
#[cfg(target_arch = "x86_64")]
pub(super) use x87::LongDouble;

use super::arithmetic::{Number, Packed};

#[cfg(not(target_arch = "x86_64"))]
pub(super) type LongDouble = Quad;

macro_rules! number {
    ($type:ty, |$a:ident, $b:ident| $plus:expr, $minus:expr, $times:expr) => {
        impl Number for $type {
            number!(plus, $a, $b, $plus);
            number!(minus, $a, $b, $minus);
            number!(times, $a, $b, $times);
        }
    };
    ($name:ident, $a:ident, $b:ident, $body:expr) => {
        #[inline]
        fn $name(self, $b: Self) -> Self {
            let $a = self;
            $body
        }
    };
}

number!(Quad, |a, b| (a + b).value, (a - b).value, (a * b).value);

impl Packed for Quad {
    const SIZE: usize = 16;

    unsafe fn read(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_bits(unsafe { u128::read(from) })
    }

    unsafe fn write(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.to_bits().write(to) }
    }
}

/// A binary16 value, held as an `f32`, which is wide enough that rounding twice does no harm. Unlike a
/// library's, these conversions compile to vector code at every level.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Half(f32);

number!(Half, |a, b| Self(a.0 + b.0), Self(a.0 - b.0), Self(a.0 * b.0));

impl Half {
    /// How many more fraction bits an `f32` has.
    const SHIFT: u32 = 13;
    /// The difference of the exponents' biases, in an `f32`'s exponent field.
    const REBIAS: u32 = (127 - 15) << 23;
    const INFINITY: u32 = 0x7c00;
    const MIN_NORMAL: u32 = 0x0400;

    #[inline]
    fn from_bits(bits: u16) -> Self {
        let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
        let wide = match magnitude {
            Self::INFINITY.. => magnitude << Self::SHIFT | f32::INFINITY.to_bits(),
            Self::MIN_NORMAL.. => (magnitude << Self::SHIFT) + Self::REBIAS,
            _ => (magnitude as f32 / (1 << 24) as f32).to_bits(),
        };
        Self(f32::from_bits(sign | wide))
    }

    /// Rounds to nearest, ties to even.
    #[inline]
    fn to_bits(self) -> u16 {
        let (sign, wide) = (self.0.to_bits() >> 16 & 0x8000, self.0.abs().to_bits());
        let magnitude = if self.0.is_nan() {
            Self::INFINITY | 0x0200
        } else if wide >= (Self::MIN_NORMAL << Self::SHIFT) + Self::REBIAS {
            let rounding = (1 << (Self::SHIFT - 1)) - 1 + (wide >> Self::SHIFT & 1);
            ((wide - Self::REBIAS + rounding) >> Self::SHIFT).min(Self::INFINITY)
        } else {
            // Next to 0.5, an `f32`'s last bit is worth that of a subnormal, so the sum does the rounding.
            (self.0.abs() + 0.5).to_bits() - 0.5f32.to_bits()
        };
        (sign | magnitude) as u16
    }
}

impl Packed for Half {
    const SIZE: usize = 2;

    #[inline]
    unsafe fn read(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_bits(unsafe { u16::read(from) })
    }

    #[inline]
    unsafe fn write(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.to_bits().write(to) }
    }
}

/// A bfloat16 value, held as an `f32` too.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct BFloat(f32);

number!(BFloat, |a, b| Self(a.0 + b.0), Self(a.0 - b.0), Self(a.0 * b.0));

impl Packed for BFloat {
    const SIZE: usize = 2;

    #[inline]
    unsafe fn read(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self(bf16::from_bits(unsafe { u16::read(from) }).to_f32())
    }

    #[inline]
    unsafe fn write(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { bf16::from_f32(self.0).to_bits().write(to) }
    }
}

#[cfg(target_arch = "x86_64")]
mod x87 {
    use std::{arch::asm, cmp::Ordering};

    use super::{Number, Packed};

    /// 80 bits that lie in 16 bytes, whose rest is left alone.
    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct LongDouble {
        significand: u64,
        sign_and_exponent: u16,
    }

    /// Runs instructions with `$b` on top of the register stack and `$a` below. They pop both.
    macro_rules! with_operands {
        ($a:expr, $b:expr, $($instruction:literal),*; $($operand:tt)*) => {
            // SAFETY: only the operands are touched, and the register stack is left empty.
            unsafe {
                asm!("fld tbyte ptr [{a}]", "fld tbyte ptr [{b}]", $($instruction,)*
                    a = in(reg) $a, b = in(reg) $b, $($operand)*
                    out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                    out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _, options(nostack))
            }
        };
    }

    macro_rules! compute {
        ($a:ident, $b:ident, $instruction:literal) => {{
            let mut result = $a;
            with_operands!(&raw mut result, &raw const $b, $instruction, "fstp tbyte ptr [{a}]";);
            result
        }};
    }

    number!(
        LongDouble,
        |a, b| compute!(a, b, "faddp"),
        compute!(a, b, "fsubp"),
        compute!(a, b, "fmulp")
    );

    impl PartialOrd for LongDouble {
        #[inline]
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            let (less, greater, unordered): (u8, u8, u8);
            with_operands!(self, other, "fucomip st, st(1)", "fstp st(0)", "seta {l}", "setb {g}", "setp {u}";
                l = out(reg_byte) less, g = out(reg_byte) greater, u = out(reg_byte) unordered,);
            (unordered == 0).then(|| greater.cmp(&less))
        }
    }

    impl PartialEq for LongDouble {
        #[inline]
        fn eq(&self, other: &Self) -> bool {
            self.partial_cmp(other) == Some(Ordering::Equal)
        }
    }

    impl Packed for LongDouble {
        const SIZE: usize = 16;

        #[inline]
        unsafe fn read(from: *const u8) -> Self {
            // SAFETY: the caller's promise.
            let (significand, sign_and_exponent) = unsafe { Packed::read(from) };
            Self { significand, sign_and_exponent }
        }

        #[inline]
        unsafe fn write(self, to: *mut u8) {
            // SAFETY: the caller's promise.
            unsafe { (self.significand, self.sign_and_exponent).write(to) }
        }
    }
}

#[cfg(test)]
mod tests {
    use rustc_apfloat::ieee;

    use super::*;

    /// Combines every 16-bit pattern with some other, as `Ours` and as `Soft`.
    fn check_against<Ours: Number, Soft: Float>() {
        for a in 0..=u16::MAX {
            let b = a.wrapping_mul(40_503).rotate_left(3);
            // SAFETY: both types have two bytes.
            let [x, y] = [a, b].map(|bits| unsafe { Ours::read(bits.to_ne_bytes().as_ptr()) });
            let [p, q] = [a, b].map(|bits| Soft::from_bits(bits.into()));
            for (ours, soft) in [(x, p), (x.plus(y), (p + q).value), (x.times(y), (p * q).value)] {
                let mut bytes = [0; 2];
                // SAFETY: as above.
                unsafe { ours.write(bytes.as_mut_ptr()) };
                let ours = Soft::from_bits(u16::from_ne_bytes(bytes).into());
                assert!(ours.bitwise_eq(soft) || ours.is_nan() && soft.is_nan(), "{a:#x}, {b:#x}");
            }
        }
    }

    #[test]
    fn every_half_adds_and_multiplies_as_in_soft_float() {
        check_against::<Half, ieee::Half>();
    }

    #[test]
    fn every_bfloat_adds_and_multiplies_as_in_soft_float() {
        check_against::<BFloat, ieee::BFloat>();
    }
}
