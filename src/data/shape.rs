//! MPI's description of a set of elements: a count and a datatype.
//!
//! Counts are C `int`s before MPI-4, so longer runs become derived datatypes.

#![forbid(unsafe_code)]

use std::{any::TypeId, ffi::c_int, mem::ManuallyDrop};

use bytemuck::Pod;
use mpi::{
    datatype::{DatatypeRef, SystemDatatype, UserDatatype},
    traits::{AsRaw, Equivalence},
};
use mpi_sys::{MPI_Aint, MPI_Datatype};

use crate::sys::out_of_line;

/// How many items make one piece of a run that is too long for an `int`.
const PIECE: usize = 1 << 30;

/// One side of a transfer, without its address.
pub struct Shape {
    /// The number of elements.
    pub len: usize,
    pub count: c_int,
    pub datatype: MPI_Datatype,
    /// A datatype made for one call. MPI lets it be freed as soon as that returns.
    temporary: ManuallyDrop<Option<UserDatatype>>,
}

/// Frees by value: taking the field's address would put every shape in memory.
impl Drop for Shape {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(datatype) = self.temporary.take() {
            out_of_line(move || drop(datatype));
        }
    }
}

impl Shape {
    /// `len` elements side by side, which must fit an address space.
    #[inline(always)]
    pub fn contiguous<T: Pod>(len: usize) -> Self {
        let (scalar, per_element) = scalar::<T>();
        match c_int::try_from(len * per_element) {
            Ok(count) => Self::lent(len, count, scalar.as_raw()),
            Err(_) => Self::temporary(len, out_of_line(move || run::<T>(len))),
        }
    }

    /// The `len` elements of `datatype`, which must outlive the shape.
    #[inline(always)]
    pub fn of(len: usize, datatype: &UserDatatype) -> Self {
        Self::lent(len, 1, datatype.as_raw())
    }

    /// The `len` elements of `datatype`.
    #[inline(always)]
    pub fn temporary(len: usize, datatype: UserDatatype) -> Self {
        Self {
            len,
            count: 1,
            datatype: datatype.as_raw(),
            temporary: ManuallyDrop::new(Some(datatype)),
        }
    }

    #[inline(always)]
    pub fn is_temporary(&self) -> bool {
        self.temporary.is_some()
    }

    /// The same again, which `self` must outlive.
    #[inline(always)]
    pub fn again(&self) -> Self {
        Self::lent(self.len, self.count, self.datatype)
    }

    #[inline(always)]
    fn lent(len: usize, count: c_int, datatype: MPI_Datatype) -> Self {
        Self { len, count, datatype, temporary: ManuallyDrop::new(None) }
    }
}

/// The predefined datatype that `T` is made of, and how many make one: a number is itself, and
/// anything else is bytes. The comparisons fold away when optimised.
#[inline(always)]
fn scalar<T: Pod>() -> (SystemDatatype, usize) {
    macro_rules! numbers {
        ($($number:ty),*) => {$(
            if TypeId::of::<T>() == TypeId::of::<$number>() {
                return (<$number>::equivalent_datatype(), 1);
            }
        )*};
    }
    numbers!(f64, f32, i64, u64, i32, u32, isize, usize, i16, u16, i8);
    #[cfg(feature = "complex")]
    numbers!(num_complex::Complex32, num_complex::Complex64);
    (u8::equivalent_datatype(), size_of::<T>())
}

/// A loop nest over elements: each axis is a count and a stride in elements, the outermost first.
/// All that it reaches must fit an address space.
pub fn nest<T: Pod>(axes: impl DoubleEndedIterator<Item = (usize, isize)>) -> UserDatatype {
    let mut axes = axes.rev().filter(|&(count, _)| count != 1).peekable();
    let mut len = 1;
    while let Some((count, _)) = axes.next_if(|&(_, stride)| stride == len as isize) {
        len *= count;
    }
    axes.fold(run::<T>(len), |inner, (count, stride)| {
        repeat(count, stride * size_of::<T>() as isize, (&inner).into())
    })
}

/// The elements at `indices`, of which there are no more than an `int` counts.
pub fn indexed<T: Pod>(indices: &[usize]) -> UserDatatype {
    let (scalar, per_element) = scalar::<T>();
    let bytes: Vec<_> = indices.iter().map(|index| (index * size_of::<T>()) as MPI_Aint).collect();
    UserDatatype::heterogeneous_indexed_block(per_element as c_int, &bytes, &scalar)
}

fn run<T: Pod>(len: usize) -> UserDatatype {
    let (scalar, per_element) = scalar::<T>();
    let stride = (size_of::<T>() / per_element) as isize;
    in_pieces(len * per_element, stride, |count| UserDatatype::contiguous(count, &scalar))
}

fn repeat(count: usize, stride: isize, item: DatatypeRef<'_>) -> UserDatatype {
    in_pieces(count, stride, |count| {
        UserDatatype::heterogeneous_vector(count, 1, stride as MPI_Aint, &item)
    })
}

/// `count` items that lie `stride` bytes apart, given a way to describe a few.
fn in_pieces(count: usize, stride: isize, few: impl Fn(c_int) -> UserDatatype) -> UserDatatype {
    if let Ok(count) = c_int::try_from(count) {
        return few(count);
    }
    let (pieces, piece_stride) = (count / PIECE, stride * PIECE as isize);
    let most = repeat(pieces, piece_stride, (&few(PIECE as c_int)).into());
    let rest = few((count % PIECE) as c_int);
    let rest_at = pieces as isize * piece_stride;
    UserDatatype::structured(&[1, 1], &[0, rest_at as MPI_Aint], &[most, rest])
}
