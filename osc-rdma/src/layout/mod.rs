//! Datatypes, compiled to loop nests.
//!
//! The data of a buffer, taken in the order of its type map, is its *packed stream*. A [`Layout`] says
//! where in memory each position of that stream lies. Transfers name positions, so they can be cut
//! anywhere and resumed by another process.

mod buffer;
mod description;
mod join;
mod shape;
mod walk;

use std::sync::{
    Arc, LazyLock, OnceLock,
    atomic::{AtomicU64, Ordering},
};

pub use buffer::{Buffer, Cursor};
pub use join::Join;
use shape::{Part, Shape};
pub(crate) use walk::Visitor;
pub use walk::{BlockList, Blocks, Strip};

use crate::reduce::Element;

/// The deepest loop nest, after contiguous and regular levels are folded.
pub const MAX_DEPTH: usize = 64;

/// The longest description on the wire: about ten million irregular blocks.
pub const MAX_DESCRIPTION: usize = 64 << 20;

/// Why there is no layout, or no description of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum LayoutError {
    #[error("the datatype's size or bounds overflow an address")]
    Overflow,
    #[error("the datatype nests more than {MAX_DEPTH} irregular levels")]
    TooDeep,
    #[error("the datatype's description is longer than {MAX_DESCRIPTION} bytes")]
    TooLong,
    #[error("the datatype's description is malformed")]
    Malformed,
}

/// The memory that some instances of a layout touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The bytes of data.
    pub len: usize,
    /// The offset of the lowest byte touched.
    pub low: isize,
    /// The offset just past the highest byte touched.
    pub high: isize,
    /// Whether the data is exactly `low..high`, in order, and no element is a padded pair.
    pub contiguous: bool,
}

/// A compiled datatype. It is immutable and cheap to clone.
#[derive(Clone, Debug)]
pub struct Layout {
    id: u64,
    size: usize,
    /// Up to this many instances are contiguous, and do not overflow.
    contiguous_count: usize,
    extent: isize,
    element: Option<Element>,
    data: Part,
    description: OnceLock<Result<Arc<[u8]>, LayoutError>>,
}

static PREDEFINED: LazyLock<[Layout; Element::ALL.len()]> = LazyLock::new(|| {
    Element::ALL.map(|element| {
        let shape = match element {
            Element::PairI16I32 => Shape::list(vec![Part::run(0, 2), Part::run(4, 4)]),
            _ => Ok(Shape::Run(element.size())),
        };
        let data = Part { offset: 0, shape: shape.expect("an element is small") };
        Layout::new(data, element.extent() as isize, Some(element))
    })
});

impl Layout {
    fn new(data: Part, extent: isize, element: Option<Element>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let padded = element.is_some_and(|element| element.size() != element.extent());
        let contiguous_count = match data.shape {
            Shape::Run(size @ 1..) if !padded => {
                let fitting = (isize::MAX - data.offset.max(0)) as usize / size;
                if extent == size as isize { fitting } else { fitting.min(1) }
            }
            _ => 0,
        };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            size: data.shape.size(),
            contiguous_count,
            extent,
            element,
            data,
            description: OnceLock::new(),
        }
    }

    /// An element of a C array: a pair has its padding.
    #[inline]
    pub fn of(element: Element) -> &'static Self {
        &PREDEFINED[element as usize]
    }

    /// One byte.
    #[inline]
    pub fn bytes() -> &'static Self {
        Self::of(Element::Byte)
    }

    /// `count` instances, `stride` bytes apart. The extent is `count * stride`.
    pub fn repeat(&self, count: usize, stride: isize) -> Result<Self, LayoutError> {
        let extent = isize::try_from(count).map_err(|_| LayoutError::Overflow)?;
        // Only a second instance would use the extent, and its footprint then overflows too.
        self.strided(0, &[(count, stride)], extent.saturating_mul(stride))
    }

    /// `count` instances as in an array.
    pub fn array(&self, count: usize) -> Result<Self, LayoutError> {
        self.repeat(count, self.extent)
    }

    /// Instances in nested loops from `offset` on, with a count and a stride for each loop, the innermost first.
    #[inline]
    pub fn strided(
        &self,
        offset: isize,
        loops: &[(usize, isize)],
        extent: isize,
    ) -> Result<Self, LayoutError> {
        let mut shape = self.data.shape.clone();
        for &(count, stride) in loops {
            isize::try_from(count).map_err(|_| LayoutError::Overflow)?;
            shape = shape.repeated(count, stride)?;
        }
        Ok(Self::new(
            Part { offset: self.data.offset, shape }.shifted(offset)?,
            extent,
            self.element,
        ))
    }

    /// The same data, with `extent` bytes from one instance to the next.
    pub fn resized(&self, extent: isize) -> Self {
        Self::new(self.data.clone(), extent, self.element)
    }

    /// The same, `offset` bytes further on.
    pub fn shifted(&self, offset: isize) -> Result<Self, LayoutError> {
        self.strided(offset, &[], self.extent)
    }

    fn repeated(&self, count: usize, stride: isize) -> Result<Part, LayoutError> {
        Ok(Part { offset: self.data.offset, shape: self.data.shape.repeated(count, stride)? })
    }

    /// Not zero, and shared only with its clones for as long as the process lives.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The bytes of data in one instance.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes from one instance to the next.
    #[inline]
    pub fn extent(&self) -> isize {
        self.extent
    }

    /// What all of its data consists of, or `None` if that is mixed.
    #[inline]
    pub fn element(&self) -> Option<Element> {
        self.element
    }

    /// The memory that `count` instances touch, or `None` if a number overflows.
    #[inline]
    pub fn footprint(&self, count: usize) -> Option<Footprint> {
        if count.wrapping_sub(1) < self.contiguous_count {
            let (len, low) = (count * self.size, self.data.offset);
            return Some(Footprint { len, low, high: low + len as isize, contiguous: true });
        }
        self.scattered_footprint(count)
    }

    /// The bytes of `count > 0` instances, if they are contiguous from the buffer's own address.
    #[inline]
    pub(crate) fn run_len(&self, count: usize) -> Option<usize> {
        (count.wrapping_sub(1) < self.contiguous_count && self.data.offset == 0)
            .then(|| count * self.size)
    }

    fn scattered_footprint(&self, count: usize) -> Option<Footprint> {
        if count == 0 || self.size == 0 {
            return Some(Footprint { len: 0, low: 0, high: 0, contiguous: true });
        }
        let all = self.data.shape.summary().repeated(count, self.extent)?;
        let all = all.shifted(self.data.offset)?;
        Some(Footprint { len: all.size, low: all.low, high: all.high, contiguous: false })
    }

    /// The mean length of its blocks.
    pub(crate) fn mean_block(&self) -> usize {
        self.size / self.data.shape.summary().runs
    }

    /// Whether no block boundary cuts a packed stream of `unit`-byte elements within an element.
    pub(crate) fn keeps_whole(&self, unit: usize) -> bool {
        self.data.shape.summary().grain.is_multiple_of(unit)
    }
}
