//! Element types, operations, and the shapes that an access takes at the target.

use std::ffi::c_int;
use std::fmt::Debug;

use rsrdma_abi::{self as abi, Datatype};

use crate::mpi::{count, mpi};

/// A number that MPI has a name for.
pub trait Element: Copy + Default + PartialEq + Debug {
    fn datatype() -> Datatype;
}

macro_rules! elements {
    ($($rust:ty => $name:ident),*) => {$(
        impl Element for $rust {
            fn datatype() -> Datatype {
                mpi().handles.$name
            }
        }
    )*};
}

elements!(f32 => float, f64 => double, i16 => int16, i32 => int32, u64 => uint64);

/// The predefined operations that the cases use.
#[derive(Clone, Copy)]
pub enum Op {
    Sum,
    Max,
    BitXor,
    Replace,
    Keep,
}

impl Op {
    pub fn handle(self) -> abi::Op {
        let handles = &mpi().handles;
        match self {
            Self::Sum => handles.sum,
            Self::Max => handles.max,
            Self::BitXor => handles.bxor,
            Self::Replace => handles.replace,
            Self::Keep => handles.no_op,
        }
    }
}

/// Blocks of `block` elements that start `stride` elements apart. The origin's side is always dense.
#[derive(Clone, Copy)]
pub struct Shape {
    blocks: usize,
    block: usize,
    stride: usize,
}

impl Shape {
    /// As many adjacent `T` as cover `bytes`.
    pub fn dense<T>(bytes: usize) -> Self {
        let block = bytes.div_ceil(size_of::<T>());
        Self { blocks: 1, block, stride: block }
    }

    /// As many blocks of `T` as cover `bytes`.
    pub fn strided<T>(bytes: usize, block: usize, stride: usize) -> Self {
        assert!(block <= stride, "blocks may not overlap");
        Self { blocks: bytes.div_ceil(block * size_of::<T>()), block, stride }
    }

    /// The number of elements that move.
    pub fn elements(self) -> usize {
        self.blocks * self.block
    }

    /// The number of elements from the first block to the end of the last gap.
    pub fn extent(self) -> usize {
        self.blocks * self.stride
    }

    /// Where the origin's element `index` is at the target.
    pub fn target_index(self, index: usize) -> usize {
        index / self.block * self.stride + index % self.block
    }

    /// Which of the origin's elements is at the target's `index`, if any.
    pub fn origin_index(self, index: usize) -> Option<usize> {
        let (block, within) =
            if self.blocks == 1 { (0, index) } else { (index / self.stride, index % self.stride) };
        (block < self.blocks && within < self.block).then(|| block * self.block + within)
    }
}

/// A shape as MPI takes it.
pub struct Described {
    pub count: i32,
    pub datatype: Datatype,
    derived: bool,
}

impl Described {
    pub fn new<T: Element>(Shape { blocks, block, stride }: Shape) -> Self {
        let mut datatype = T::datatype();
        if blocks == 1 {
            return Self { count: count(block), datatype, derived: false };
        }
        // SAFETY: both calls write only the handle.
        unsafe {
            (mpi().calls.type_vector)(
                count(blocks),
                count(block),
                count(stride),
                T::datatype(),
                &mut datatype,
            );
            (mpi().calls.type_commit)(&mut datatype);
        }
        Self { count: 1, datatype, derived: true }
    }
}

impl Drop for Described {
    fn drop(&mut self) {
        if self.derived {
            // SAFETY: the handle is ours.
            unsafe { (mpi().calls.type_free)(&mut self.datatype) };
        }
    }
}

/// A committed datatype of `u64`, made for one call.
pub struct Derived {
    pub handle: Datatype,
    /// The number of words that it selects.
    pub words: usize,
    /// The number of words that it selects them from.
    pub extent: usize,
}

impl Derived {
    /// The words at `indices`, which ascend.
    pub fn indexed(indices: &[c_int]) -> Self {
        let extent = indices.last().map_or(0, |&last| last as usize + 1);
        // SAFETY: the call reads the slice and writes the handle.
        Self::committed(indices.len(), extent, |word, handle| unsafe {
            (mpi().calls.type_create_indexed_block)(
                count(indices.len()),
                1,
                indices.as_ptr(),
                word,
                handle,
            )
        })
    }

    /// A square of `side` words each way, from `corner` of a matrix of `matrix_side` words each way.
    pub fn patch(matrix_side: usize, side: usize, corner: [usize; 2]) -> Self {
        let arguments = [[matrix_side; 2], [side; 2], corner].map(|pair| pair.map(count));
        let [sizes, sides, starts] = arguments.each_ref().map(|pair| pair.as_ptr());
        // SAFETY: the call reads two numbers from each array and writes the handle.
        Self::committed(side.pow(2), matrix_side.pow(2), |word, handle| unsafe {
            (mpi().calls.type_create_subarray)(
                2,
                sizes,
                sides,
                starts,
                mpi().constants.order_c,
                word,
                handle,
            )
        })
    }

    fn committed(
        words: usize,
        extent: usize,
        construct: impl FnOnce(Datatype, *mut Datatype) -> c_int,
    ) -> Self {
        let mut handle = u64::datatype();
        construct(u64::datatype(), &mut handle);
        // SAFETY: the handle is that of the new type.
        unsafe { (mpi().calls.type_commit)(&mut handle) };
        Self { handle, words, extent }
    }
}

impl Drop for Derived {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and MPI keeps the type for operations that are under way.
        unsafe { (mpi().calls.type_free)(&mut self.handle) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_map_both_ways_and_skip_gaps() {
        let shape = Shape::strided::<f32>(16, 2, 3);
        let sources: Vec<_> = (0..7).map(|index| shape.origin_index(index)).collect();
        assert_eq!(sources, [Some(0), Some(1), None, Some(2), Some(3), None, None]);
        assert_eq!([0, 1, 2, 3].map(|index| shape.target_index(index)), [0, 1, 3, 4]);
        assert_eq!([1, 2].map(|index| Shape::dense::<f32>(8).origin_index(index)), [Some(1), None]);
    }
}
