//! Elements that do not lie side by side, at the origin or at the target.

#![forbid(unsafe_code)]

use std::{ffi::c_int, fmt, marker::PhantomData, ops::Range};

use bytemuck::Pod;
use mpi::datatype::UserDatatype;

use super::{
    Origin, Raw, Shape,
    buffer::{Contiguous, Elements, Readable, Writable},
    shape,
};
use crate::{
    ErrorKind, Result, Window,
    flavor::Flavor,
    window::{Handle, Running},
};

/// A pattern of distinct elements, compiled once to an MPI datatype.
///
/// [`at`](Self::at) places it in a target's memory, and [`of`](Self::of) lays it over a local buffer.
/// The window that a constructor takes only shows that MPI is running: the layout serves any other of
/// the same element type.
///
/// ```
/// # use rsrdma::*;
/// # fn demo(window: &mut Window<f64>) -> Result<()> {
/// // Column 3 of a local 10 x 8 matrix becomes column 0 of rank 1's.
/// let matrix = vec![1.0; 10 * 8];
/// let column = Layout::strided(window, 10, 1, 8)?;
/// window.fence(|epoch| epoch.put(column.of(&matrix[3..]), 1, column.at(0)))
/// # }
/// ```
pub struct Layout<'mpi, T> {
    /// An empty layout needs none.
    datatype: Option<UserDatatype>,
    len: usize,
    /// The index at which the datatype begins.
    start: usize,
    /// One past the greatest index.
    span: usize,
    _running: Running<'mpi>,
    _element: PhantomData<fn(T) -> T>,
}

impl<'mpi, T: Pod> Layout<'mpi, T> {
    /// `count` blocks of `block` elements, each starting `stride` elements after the one before.
    ///
    /// ```
    /// # fn demo(window: &rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let pairs = rsrdma::Layout::strided(window, 3, 2, 10)?; // 0, 1, 10, 11, 20, 21
    /// assert_eq!((pairs.len(), pairs.span()), (6, 22));
    /// # Ok(()) }
    /// ```
    pub fn strided(
        window: &Window<'mpi, T, impl Flavor>,
        count: usize,
        block: usize,
        stride: usize,
    ) -> Result<Self> {
        if count > 1 && stride < block {
            return Err(
                ErrorKind::Layout(format!("blocks of {block} overlap at stride {stride}")).into()
            );
        }
        Self::grid(window.running(), 0, &[(count, stride), (block, 1)])
    }

    /// The box `ranges` of a row-major array whose axes have the lengths `shape`.
    ///
    /// ```
    /// # fn demo(window: &rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let face = rsrdma::Layout::subarray(window, [64, 64, 64], [1..63, 1..63, 63..64])?;
    /// assert_eq!(face.len(), 62 * 62);
    /// # Ok(()) }
    /// ```
    pub fn subarray<const N: usize>(
        window: &Window<'mpi, T, impl Flavor>,
        shape: [usize; N],
        ranges: [Range<usize>; N],
    ) -> Result<Self> {
        let (mut axes, mut start, mut stride) = ([(0, 0); N], 0, 1);
        for axis in (0..N).rev() {
            let (range, len) = (&ranges[axis], shape[axis]);
            if range.start > range.end || range.end > len {
                return Err(ErrorKind::Layout(format!(
                    "{range:?} leaves axis {axis} of length {len}"
                ))
                .into());
            }
            let outer_stride = Self::addressable(len.checked_mul(stride))?;
            axes[axis] = (range.len(), stride);
            start = (range.start * stride).saturating_add(start);
            stride = outer_stride;
        }
        Self::grid(window.running(), start, &axes)
    }

    /// The elements at `indices`, in that order. No index may occur twice.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let wanted = rsrdma::Layout::indexed(window, &[17, 2, 40])?;
    /// let mut gathered = [0.0; 3];
    /// window.lock_all(|epoch| epoch.get(&mut gathered, 1, wanted.at(0)))
    /// # }
    /// ```
    pub fn indexed(window: &Window<'mpi, T, impl Flavor>, indices: &[usize]) -> Result<Self> {
        let len = indices.len();
        if c_int::try_from(len.max(size_of::<T>())).is_err() {
            let size = size_of::<T>();
            return Err(ErrorKind::Layout(format!(
                "MPI cannot list {len} elements of {size} bytes"
            ))
            .into());
        }
        let mut sorted = indices.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(ErrorKind::Layout(format!("index {} occurs twice", pair[0])).into());
        }
        let span = Self::addressable(sorted.last().map_or(Some(0), |last| last.checked_add(1)))?;
        let datatype = (len > 0).then(|| shape::indexed::<T>(indices));
        Ok(Self::new(window.running(), datatype, len, 0..span))
    }

    /// A loop nest of counts and strides that does not overlap itself.
    fn grid(running: Running<'mpi>, start: usize, axes: &[(usize, usize)]) -> Result<Self> {
        if axes.iter().any(|&(count, _)| count == 0) {
            return Ok(Self::new(running, None, 0, 0..0));
        }
        let span = Self::addressable(axes.iter().try_fold(start + 1, |span, &(count, stride)| {
            span.checked_add((count - 1).checked_mul(stride)?)
        }))?;
        let len = axes.iter().map(|&(count, _)| count).product();
        let axes = axes.iter().map(|&(count, stride)| (count, stride as isize));
        Ok(Self::new(running, Some(shape::nest::<T>(axes)), len, start..span))
    }

    fn new(
        _running: Running<'mpi>,
        datatype: Option<UserDatatype>,
        len: usize,
        at: Range<usize>,
    ) -> Self {
        Self { datatype, len, start: at.start, span: at.end, _running, _element: PhantomData }
    }

    fn addressable(span: Option<usize>) -> Result<usize> {
        span.filter(|&span| std::alloc::Layout::array::<T>(span).is_ok())
            .ok_or_else(|| ErrorKind::Layout("it spans more than an address space".into()).into())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The length of the shortest array that holds every element.
    pub fn span(&self) -> usize {
        self.span
    }

    /// These elements of a target's memory, counted from `index`.
    pub fn at(&self, index: usize) -> Placed<'_, T> {
        Placed { layout: self, index }
    }

    /// These elements of `buffer`, which is a shared or mutable reference to a slice, array or vector.
    pub fn of<B: Contiguous<T>>(&self, buffer: B) -> View<'_, T, B> {
        View { layout: self, buffer }
    }

    #[inline(always)]
    fn shape(&self) -> Shape {
        match &self.datatype {
            Some(datatype) => Shape::of(self.len, datatype),
            None => Shape::contiguous::<T>(0),
        }
    }

    #[inline(always)]
    fn within(&self, whole: *const [T]) -> Result<Raw> {
        if self.span > whole.len() {
            return Err(ErrorKind::BufferTooShort { span: self.span, len: whole.len() }.into());
        }
        let address = whole.cast::<T>().wrapping_add(self.start).cast_mut().cast();
        Ok(Raw { address, shape: self.shape(), is_contiguous: false })
    }
}

impl<T> fmt::Debug for Layout<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, span, .. } = self;
        f.debug_struct("Layout").field("len", len).field("span", span).finish_non_exhaustive()
    }
}

/// Some elements of a local buffer, as a [`Source`](crate::Source) or [`Sink`](crate::Sink). Made by
/// [`Layout::of`].
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T, B> {
    layout: &'a Layout<'a, T>,
    buffer: B,
}

impl<T, B> View<'_, T, B> {
    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<T: Pod, B: Contiguous<T>> Readable<T> for View<'_, T, B> {
    #[inline(always)]
    fn for_reading(&self, _: &Handle<'_>) -> Result<Origin<'_, T>> {
        self.layout.within(self.buffer.slice()).map(Origin::Borrowed)
    }
}

impl<T: Pod, E: Elements<T> + ?Sized> Writable<T> for View<'_, T, &mut E> {
    #[inline(always)]
    fn for_writing(&mut self, _: &Handle<'_>) -> Result<Raw> {
        self.layout.within(&raw mut *E::elements_mut(self.buffer))
    }
}

/// Some elements of a target's memory, as a [`Selection`]. Made by [`Layout::at`].
#[derive(Clone, Copy, Debug)]
pub struct Placed<'a, T> {
    layout: &'a Layout<'a, T>,
    index: usize,
}

/// Which of the target's elements an operation touches.
///
/// A `usize` is the index of the first, and as many follow as the local buffer holds. A [`Placed`]
/// layout must have as many elements as the local buffer.
pub trait Selection<T>: Select<T> {}
impl<T, S: Select<T>> Selection<T> for S {}

/// Sealed.
pub trait Select<T> {
    /// The index and the number of elements that must exist from there, for a buffer of `len`.
    fn bounds(&self, len: usize) -> Result<(usize, usize)>;

    /// The index at which the shape begins, and the shape, which `local` must outlive. The bounds have
    /// been checked.
    fn shape(&self, local: &Raw) -> (usize, Shape);
}

impl<T: Pod> Select<T> for usize {
    #[inline(always)]
    fn bounds(&self, len: usize) -> Result<(usize, usize)> {
        Ok((*self, len))
    }

    #[inline(always)]
    fn shape(&self, local: &Raw) -> (usize, Shape) {
        let Raw { shape, is_contiguous, .. } = local;
        (*self, if *is_contiguous { shape.again() } else { Shape::contiguous::<T>(shape.len) })
    }
}

impl<T: Pod> Select<T> for Placed<'_, T> {
    #[inline(always)]
    fn bounds(&self, len: usize) -> Result<(usize, usize)> {
        if len != self.layout.len {
            return Err(ErrorKind::LengthMismatch { buffer: len, selected: self.layout.len }.into());
        }
        Ok((self.index, self.layout.span))
    }

    #[inline(always)]
    fn shape(&self, _: &Raw) -> (usize, Shape) {
        (self.index + self.layout.start, self.layout.shape())
    }
}
