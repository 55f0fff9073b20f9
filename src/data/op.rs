//! The operations of the accumulate calls. One that MPI does not define for a type does not compile.
//!
//! | Operations | Element types |
//! |---|---|
//! | [`Sum`], [`Product`], [`Replace`], [`NoOp`] | [`Number`] |
//! | [`Min`], [`Max`] | [`Real`] |
//! | [`BitAnd`], [`BitOr`], [`BitXor`], [`LogicalAnd`], [`LogicalOr`], [`LogicalXor`] | [`Integer`] |
//!
//! ```
//! # use rsrdma::{Window, op};
//! # fn demo(window: &mut Window<u64>) -> rsrdma::Result<()> {
//! window.lock_all(|epoch| epoch.accumulate(&0b100, 1, 0, op::BitOr))
//! # }
//! ```

use std::ops::Add;

use bytemuck::Pod;
use mpi_sys::MPI_Op;

use crate::sys;

mod sealed {
    pub trait Number {
        /// The sum as MPI makes it: integers wrap.
        fn plus(self, other: Self) -> Self;
    }

    /// Generic, or another crate could add an operation on a type of its own.
    pub trait Operation<T> {
        const READS_ORIGIN: bool = true;
        fn raw(self) -> super::MPI_Op;
    }
}

/// An element that MPI can compute with: a [`Real`], or with the feature `complex` a complex float.
pub trait Number: Pod + sealed::Number {}

/// An [`Integer`], `f32` or `f64`.
pub trait Real: Number {}

/// An integer of up to 64 bits.
pub trait Integer: Real {}

macro_rules! implement {
    ($($bound:path),+ => $types:tt, $plus:expr) => {
        implement!(@sealed $types, $plus);
        $(implement!(@each $bound, $types);)+
    };
    (@each $bound:path, [$($type:ty),*]) => { $(impl $bound for $type {})* };
    (@sealed [$($type:ty),*], $plus:expr) => {$(
        impl sealed::Number for $type {
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}
implement!(Number, Real, Integer => [i8, i16, i32, i64, isize, u8, u16, u32, u64, usize], Self::wrapping_add);
implement!(Number, Real => [f32, f64], Add::add);
#[cfg(feature = "complex")]
implement!(Number => [num_complex::Complex32, num_complex::Complex64], Add::add);

/// An operation that the fetching calls can apply to `T`: an [`Operation`], or [`NoOp`].
#[diagnostic::on_unimplemented(message = "MPI does not define `{Self}` on `{T}`")]
pub trait FetchOperation<T>: sealed::Operation<T> + Copy {}

/// An operation that changes a `T`.
#[diagnostic::on_unimplemented(message = "MPI cannot accumulate `{T}` with `{Self}`")]
pub trait Operation<T>: FetchOperation<T> {}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident: $bound:ident = $raw:path;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl<T: $bound> sealed::Operation<T> for $name {
            #[inline]
            #[allow(unused_unsafe, reason = "mpi-sys does not declare its constants safe")]
            fn raw(self) -> MPI_Op {
                // SAFETY: a C constant.
                unsafe { $raw }
            }
        }

        impl<T: $bound> FetchOperation<T> for $name {}
        impl<T: $bound> Operation<T> for $name {}
    )*};
}

operations! {
    /// Adds the origin's value to the target's.
    Sum: Number = mpi_sys::RSMPI_SUM;
    /// Multiplies the target's value by the origin's.
    Product: Number = mpi_sys::RSMPI_PROD;
    /// Stores the origin's value: a put that is atomic per element.
    Replace: Number = sys::REPLACE;
    /// Keeps the lesser value.
    Min: Real = mpi_sys::RSMPI_MIN;
    /// Keeps the greater value.
    Max: Real = mpi_sys::RSMPI_MAX;
    /// Keeps the bits that both values have.
    BitAnd: Integer = mpi_sys::RSMPI_BAND;
    /// Keeps the bits that either value has.
    BitOr: Integer = mpi_sys::RSMPI_BOR;
    /// Keeps the bits in which the values differ.
    BitXor: Integer = mpi_sys::RSMPI_BXOR;
    /// Stores 1 if neither value is 0, and otherwise 0.
    LogicalAnd: Integer = mpi_sys::RSMPI_LAND;
    /// Stores 0 if both values are 0, and otherwise 1.
    LogicalOr: Integer = mpi_sys::RSMPI_LOR;
    /// Stores 1 if exactly one value is 0, and otherwise 0.
    LogicalXor: Integer = mpi_sys::RSMPI_LXOR;
}

/// Changes nothing, and ignores the origin's buffer: a get that is atomic per element.
#[derive(Clone, Copy, Debug)]
pub struct NoOp;

impl<T: Number> sealed::Operation<T> for NoOp {
    const READS_ORIGIN: bool = false;

    #[inline]
    fn raw(self) -> MPI_Op {
        sys::NO_OP
    }
}

impl<T: Number> FetchOperation<T> for NoOp {}
