//! What each operation does to one element.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

/// A value as it lies in a packed stream.
pub(super) trait Packed: Copy {
    const SIZE: usize;

    /// # Safety
    /// `from` must be readable for `SIZE` bytes.
    unsafe fn read(from: *const u8) -> Self;

    /// # Safety
    /// `to` must be writable for `SIZE` bytes.
    unsafe fn write(self, to: *mut u8);
}

/// A value with sums and products. Those of integers wrap.
pub(super) trait Number: Packed {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! native {
    ($($type:ty),*: $plus:ident $minus:ident $times:ident) => {$(
        impl Packed for $type {
            const SIZE: usize = size_of::<Self>();

            #[inline]
            unsafe fn read(from: *const u8) -> Self {
                // SAFETY: the caller's promise.
                unsafe { from.cast::<Self>().read_unaligned() }
            }

            #[inline]
            unsafe fn write(self, to: *mut u8) {
                // SAFETY: the caller's promise.
                unsafe { to.cast::<Self>().write_unaligned(self) }
            }
        }

        impl Number for $type {
            #[inline]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline]
            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

native!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128: wrapping_add wrapping_sub wrapping_mul);
native!(f32, f64: add sub mul);

/// A complex number, or a value and its location.
impl<A: Packed, B: Packed> Packed for (A, B) {
    const SIZE: usize = A::SIZE + B::SIZE;

    #[inline]
    unsafe fn read(from: *const u8) -> Self {
        // SAFETY: both parts lie within `SIZE` bytes.
        unsafe { (A::read(from), B::read(from.add(A::SIZE))) }
    }

    #[inline]
    unsafe fn write(self, to: *mut u8) {
        // SAFETY: as in `read`.
        unsafe {
            self.0.write(to);
            self.1.write(to.add(A::SIZE));
        }
    }
}

/// An operation, as a type, so that each kernel is compiled with its own inlined.
pub(super) trait Combine<T> {
    fn combine(target: T, origin: T) -> T;
}

macro_rules! operations {
    ($($name:ident[$($generics:tt)*]($target:tt, $origin:tt: $type:ty) $body:block)*) => {$(
        pub(super) struct $name;

        impl<$($generics)*> Combine<$type> for $name {
            #[inline(always)]
            fn combine($target: $type, $origin: $type) -> $type $body
        }
    )*};
}

#[inline]
fn truth<T: PartialEq + From<bool>>(value: T) -> bool {
    value != false.into()
}

// Where a NaN leaves two values unordered, the target's stays.
operations! {
    Sum[T: Number](a, b: T) { a.plus(b) }
    Prod[T: Number](a, b: T) { a.times(b) }
    ComplexProd[T: Number]((a, b), (c, d): (T, T)) {
        (a.times(c).minus(b.times(d)), a.times(d).plus(b.times(c)))
    }
    Min[T: PartialOrd](a, b: T) { if b < a { b } else { a } }
    Max[T: PartialOrd](a, b: T) { if b > a { b } else { a } }
    Both[T: PartialEq + From<bool>](a, b: T) { (truth(a) & truth(b)).into() }
    Either[T: PartialEq + From<bool>](a, b: T) { (truth(a) | truth(b)).into() }
    OneOf[T: PartialEq + From<bool>](a, b: T) { (truth(a) ^ truth(b)).into() }
    And[T: BitAnd<Output = T>](a, b: T) { a & b }
    Or[T: BitOr<Output = T>](a, b: T) { a | b }
    Xor[T: BitXor<Output = T>](a, b: T) { a ^ b }
    MinLoc[V: PartialOrd, L: PartialOrd](a, b: (V, L)) {
        if b.0 < a.0 || (b.0 == a.0 && b.1 < a.1) { b } else { a }
    }
    MaxLoc[V: PartialOrd, L: PartialOrd](a, b: (V, L)) {
        if b.0 > a.0 || (b.0 == a.0 && b.1 < a.1) { b } else { a }
    }
}
