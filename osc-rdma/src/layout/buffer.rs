//! Memory with a layout, and positions in its packed stream.

use super::{Layout, Strip, Visitor, walk::BlockList};

/// `count` instances of a layout: MPI's buffer, count and datatype.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    /// What the layout's offsets are relative to. It is null for `MPI_BOTTOM`.
    pub base: *mut u8,
    /// The number of instances.
    pub count: usize,
    /// Where the data of each lies.
    pub layout: &'a Layout,
}

/// A position in a buffer's packed stream.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a> {
    buffer: Buffer<'a>,
    position: usize,
}

impl<'a> Buffer<'a> {
    /// The `len` bytes from `start`.
    #[inline]
    pub fn bytes(start: *const u8, len: usize) -> Self {
        Self { base: start.cast_mut(), count: len, layout: Layout::bytes() }
    }

    /// The place after `position` bytes of data.
    #[inline]
    pub fn at(self, position: usize) -> Cursor<'a> {
        Cursor { buffer: self, position }
    }

    /// The address `offset` bytes from the base. The data need not be in the base's allocation.
    #[inline]
    pub fn address(self, offset: isize) -> *mut u8 {
        let base = self.base.expose_provenance();
        std::ptr::with_exposed_provenance_mut(base.wrapping_add_signed(offset))
    }
}

impl<'a> Cursor<'a> {
    /// The place `len` bytes of data further on.
    #[inline]
    pub fn advanced(self, len: usize) -> Self {
        self.buffer.at(self.position + len)
    }

    #[inline]
    pub(crate) fn buffer(self) -> Buffer<'a> {
        self.buffer
    }

    /// This place's address, if the whole buffer is contiguous.
    #[inline]
    pub(crate) fn contiguous(self) -> Option<*mut u8> {
        let Buffer { count, layout, .. } = self.buffer;
        (count <= layout.contiguous_count)
            .then(|| self.buffer.address(layout.data.offset).wrapping_add(self.position))
    }

    /// This place's address, if the whole buffer is a C array of pairs with padding.
    #[inline]
    pub(crate) fn padded_pairs(self) -> Option<*mut u8> {
        let layout = self.buffer.layout;
        let pair = layout.element.filter(|element| element.size() != element.extent())?;
        let (body, _, stride) = layout.data.shape.as_loop(layout.extent);
        let is_array =
            stride == pair.extent() as isize && body.is_like(&Layout::of(pair).data.shape);
        let before = self.position / pair.size() * pair.extent();
        is_array.then(|| self.buffer.address(layout.data.offset).wrapping_add(before))
    }

    /// The evenly spaced blocks that start here, within the next `len > 0` bytes of data.
    #[inline]
    pub fn strip(self, len: usize) -> Strip {
        self.buffer.layout.strip(self.position, len)
    }

    /// The whole blocks that start here within the next `len` bytes, if the datatype lists their offsets.
    #[inline]
    pub fn list(self, len: usize) -> Option<BlockList<'a>> {
        self.buffer.layout.list(self.position, len)
    }

    /// Shows `visitor` the next `len` bytes of data, in order.
    #[inline]
    pub(crate) fn walk(self, len: usize, visitor: &mut impl Visitor) {
        self.buffer.layout.walk(self.position, len, visitor);
    }
}
