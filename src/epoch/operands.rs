//! Copies of the operands that were passed by value, which MPI may read until their operations are complete.

#![forbid(unsafe_code)]

use std::{
    cell::RefCell,
    mem::{self, ManuallyDrop},
};

use bytemuck::Pod;

use crate::{Result, sys::out_of_line};

/// The size from which a block is used again, if its operations can be completed early.
const REUSE_BYTES: usize = 64 << 10;

/// The fewest elements in a block.
const FIRST_BLOCK: usize = 16;

/// Most epochs keep nothing, and then cost only a null pointer.
pub struct Operands<T>(ManuallyDrop<RefCell<Option<Box<Blocks<T>>>>>);

/// They are filled in turn. None grows, so no element moves.
struct Blocks<T> {
    current: Vec<T>,
    full: Vec<Vec<T>>,
}

/// Frees by value: taking the field's address would put every epoch in memory.
impl<T> Drop for Operands<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(blocks) = self.0.get_mut().take() {
            out_of_line(move || drop(blocks));
        }
    }
}

impl<T: Pod> Operands<T> {
    #[inline(always)]
    pub const fn new() -> Self {
        Self(ManuallyDrop::new(RefCell::new(None)))
    }

    /// Returns a copy of `values` that stays until `self` is dropped, or until a later call has `complete`
    /// say that MPI needs no earlier copy.
    #[inline]
    pub fn keep(
        &self,
        values: &[T],
        complete: impl FnOnce() -> Result<bool>,
    ) -> Result<*const [T]> {
        let mut blocks = self.0.borrow_mut();
        let empty = || Box::new(Blocks { current: Vec::new(), full: Vec::new() });
        let Blocks { current, full } = &mut **blocks.get_or_insert_with(empty);
        let lacks_room = |block: &Vec<T>| block.capacity() - block.len() < values.len();
        if lacks_room(current) && current.capacity() * size_of::<T>() >= REUSE_BYTES && complete()?
        {
            current.clear();
            full.clear();
        }
        if lacks_room(current) {
            let capacity = (2 * current.capacity()).max(values.len()).max(FIRST_BLOCK);
            let old = mem::replace(current, Vec::with_capacity(capacity));
            full.extend((!old.is_empty()).then_some(old));
        }
        // From `as_ptr`, since a reference to the elements would end MPI's right to read the earlier ones.
        let start = current.as_ptr().wrapping_add(current.len());
        current.extend_from_slice(values);
        Ok(std::ptr::slice_from_raw_parts(start, values.len()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The number of different addresses that so many operands get.
    fn addresses(operands: usize, can_complete: bool) -> usize {
        let kept = Operands::new();
        let keep = |value| kept.keep(&[value], || Ok(can_complete)).unwrap().addr();
        (0..operands).map(keep).collect::<BTreeSet<_>>().len()
    }

    #[test]
    fn memory_is_used_again_only_after_completion() {
        assert_eq!(addresses(100_000, false), 100_000);
        assert!(addresses(100_000, true) <= 2 * REUSE_BYTES / size_of::<usize>());
    }
}
