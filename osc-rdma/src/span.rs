//! Ranges of this process's address space.

use std::{any::Any, fmt, ops::Range};

/// A range of this process's address space. Peers may be writing it, so it is never a reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is two numbers; whoever reads or writes through it answers for that access.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// The span of no bytes.
    pub const EMPTY: Self = Self::new(std::ptr::null_mut(), 0);

    /// The `len` bytes from `start`.
    pub const fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The address of the first byte.
    pub const fn start(self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    pub const fn len(self) -> usize {
        self.len
    }

    /// Loads a byte from each of its pages.
    ///
    /// # Safety
    /// It must be readable.
    pub(crate) unsafe fn touch_pages(self) {
        const SMALLEST_PAGE: usize = 4096;
        for offset in (0..self.len()).step_by(SMALLEST_PAGE).chain(self.len().checked_sub(1)) {
            // SAFETY: the caller's promise.
            unsafe { self.start().add(offset).cast::<std::mem::MaybeUninit<u8>>().read_volatile() };
        }
    }

    /// Whether there are no bytes.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Its addresses, as a dynamic window names them.
    pub(crate) fn addresses(self) -> Range<u64> {
        let start = self.start.addr() as u64;
        start..start + self.len as u64
    }

    /// Whether all of `other` lies inside.
    pub fn contains(self, other: Self) -> bool {
        self.slice(other.start.addr().wrapping_sub(self.start.addr()), other.len).is_some()
    }

    /// The `len` bytes from `offset`, if all of them lie inside.
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len)
            .then(|| Self::new(self.start.wrapping_add(offset), len))
    }
}

/// Memory that is given back when this value is dropped.
pub struct Allocation {
    span: Span,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Allocation {
    /// Ties `span` to the value whose `Drop` frees it.
    ///
    /// # Safety
    /// `span` must be readable and writable for as long as `owner` lives.
    pub unsafe fn new(span: Span, owner: impl Any + Send + Sync) -> Self {
        Self { span, _owner: Box::new(owner) }
    }

    /// Where the memory is.
    pub fn span(&self) -> Span {
        self.span
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.span.fmt(f)
    }
}
