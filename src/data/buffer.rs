//! The origin's side of a transfer.

#![forbid(unsafe_code)]

use std::{ffi::c_void, mem::ManuallyDrop, slice};

use bytemuck::Pod;

use super::Shape;
use crate::{Result, window::Handle};

/// Local elements that an operation reads.
///
/// These are references to a `T`, `[T]`, `[T; N]`, `Vec<T>` or `Box<[T]>`, a [`View`](crate::View) of
/// one, and with the feature `ndarray` an `ArrayView` or `ArrayViewMut` of any strides, in row-major order.
///
/// A number or an array may also be passed by value. The epoch then keeps a copy, so it need not outlive
/// the scope.
///
/// ```
/// # fn demo(window: &mut rsrdma::Window<u32>) -> rsrdma::Result<()> {
/// let many = vec![1, 2, 3, 4];
/// window.fence(|epoch| {
///     epoch.put(many[0] + 6, 1, 0)?;
///     epoch.put(&many, 1, 1)?;
///     epoch.put(&many[2..], 1, 5)
/// })
/// # }
/// ```
pub trait Source<T>: Readable<T> {
    /// Never called. Unless a bound has a method on `&mut self`, Clippy tells users to drop the `&` before
    /// a number or an array, which would turn a borrow into a copy.
    #[doc(hidden)]
    fn borrows_are_not_needless(&mut self) {}
}
impl<T, B: Readable<T>> Source<T> for B {}

/// Local elements that an operation writes: the mutable kinds of [`Source`].
///
/// ```
/// # fn demo(window: &mut rsrdma::Window<u32>) -> rsrdma::Result<()> {
/// let (mut one, mut many) = (0, [0; 4]);
/// window.fence(|epoch| {
///     epoch.get(&mut one, 1, 0)?;
///     epoch.get(&mut many, 1, 1)
/// })
/// # }
/// ```
pub trait Sink<T>: Writable<T> {}
impl<T, B: Writable<T>> Sink<T> for B {}

/// A buffer as MPI takes it.
pub struct Raw {
    pub address: *mut c_void,
    pub shape: Shape,
    pub is_contiguous: bool,
}

impl Raw {
    #[inline(always)]
    pub fn contiguous<T: Pod>(elements: *const [T]) -> Self {
        Self {
            address: elements.cast_mut().cast(),
            shape: Shape::contiguous::<T>(elements.len()),
            is_contiguous: true,
        }
    }

    /// Runs `call` and drops the buffer. The usual case gets a copy of `call` with nothing to free after it.
    #[inline(always)]
    pub fn lend<R>(self, call: impl FnOnce(&Self) -> R) -> R {
        if self.shape.is_temporary() { call(&self) } else { call(&ManuallyDrop::new(self)) }
    }
}

/// The elements of a [`Source`].
pub enum Origin<'a, T> {
    /// They stay put when the source moves or drops.
    Borrowed(Raw),
    /// They go with the source, so the epoch has to copy them.
    ByValue(&'a [T]),
}

/// Sealed.
///
/// The handle, which no user has, shows that this thread may call MPI.
pub trait Readable<T> {
    fn for_reading(&self, _: &Handle<'_>) -> Result<Origin<'_, T>>;
}

/// Sealed. As [`Readable`], but the elements are always borrowed, uniquely, and none is named twice.
pub trait Writable<T> {
    fn for_writing(&mut self, _: &Handle<'_>) -> Result<Raw>;
}

/// Sealed. A reference to elements that lie side by side.
pub trait Contiguous<T> {
    fn slice(&self) -> &[T];
}

/// Sealed. Unlike with `AsRef`, no user code can choose the slice.
pub trait Elements<T> {
    fn elements(&self) -> &[T];
    fn elements_mut(&mut self) -> &mut [T];
}

impl<T> Elements<T> for T {
    fn elements(&self) -> &[T] {
        slice::from_ref(self)
    }

    fn elements_mut(&mut self) -> &mut [T] {
        slice::from_mut(self)
    }
}

macro_rules! slices {
    ($([$($generics:tt)*] $container:ty),*) => {$(
        impl<$($generics)*> Elements<T> for $container {
            fn elements(&self) -> &[T] {
                self
            }

            fn elements_mut(&mut self) -> &mut [T] {
                self
            }
        }
    )*};
}
slices!([T] [T], [T, const N: usize] [T; N], [T] Vec<T>, [T] Box<[T]>);

macro_rules! references {
    ($($reference:ty),*) => {$(
        impl<T: Pod, E: Elements<T> + ?Sized> Readable<T> for $reference {
            #[inline(always)]
            fn for_reading(&self, _: &Handle<'_>) -> Result<Origin<'_, T>> {
                Ok(Origin::Borrowed(Raw::contiguous(E::elements(self))))
            }
        }

        impl<T: Pod, E: Elements<T> + ?Sized> Contiguous<T> for $reference {
            #[inline(always)]
            fn slice(&self) -> &[T] {
                E::elements(self)
            }
        }
    )*};
}
references!(&E, &mut E);

/// Elements that the epoch copies, although they are borrowed.
pub struct Copied<'a, T>(pub &'a [T]);

macro_rules! values {
    ($([$($generics:tt)*] $element:ty, $source:ty, $elements:expr;)*) => {$(
        impl<$($generics)*> Readable<$element> for $source {
            #[inline(always)]
            fn for_reading(&self, _: &Handle<'_>) -> Result<Origin<'_, $element>> {
                let elements: fn(&Self) -> &[$element] = $elements;
                Ok(Origin::ByValue(elements(self)))
            }
        }
    )*};
    ($($number:ty),*) => { values! { $([] $number, $number, slice::from_ref;)* } };
}
values! {
    [T: Pod, const N: usize] T, [T; N], |array| array;
    [T: Pod] T, Copied<'_, T>, |copied| copied.0;
}
values!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f32, f64);
#[cfg(feature = "complex")]
values!(num_complex::Complex32, num_complex::Complex64);

impl<T: Pod, E: Elements<T> + ?Sized> Writable<T> for &mut E {
    #[inline(always)]
    fn for_writing(&mut self, _: &Handle<'_>) -> Result<Raw> {
        Ok(Raw::contiguous(&raw mut *E::elements_mut(self)))
    }
}
