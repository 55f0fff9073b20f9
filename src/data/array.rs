//! `ndarray`'s views as buffers.

#![forbid(unsafe_code)]

use std::ptr;

use bytemuck::Pod;
use ndarray::{ArrayBase, ArrayView, ArrayViewMut, Dimension, RawData};

use super::{
    Origin, Raw, Shape,
    buffer::{Readable, Writable},
    shape,
};
use crate::{Result, window::Handle};

/// `first` is the address of `array`'s first element, with the right to do what the operation does.
fn describe<T: Pod, D: Dimension>(
    first: *const T,
    array: &ArrayBase<impl RawData<Elem = T>, D>,
) -> Raw {
    if array.is_empty() || array.is_standard_layout() {
        return Raw::contiguous(ptr::slice_from_raw_parts(first, array.len()));
    }
    let axes = array.shape().iter().copied().zip(array.strides().iter().copied());
    let shape = Shape::temporary(array.len(), shape::nest::<T>(axes));
    Raw { address: first.cast_mut().cast(), shape, is_contiguous: false }
}

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<T: Pod, D: Dimension> Readable<T> for $view<'_, T, D> {
            fn for_reading(&self, _: &Handle<'_>) -> Result<Origin<'_, T>> {
                Ok(Origin::Borrowed(describe(self.as_ptr(), self)))
            }
        }
    )*};
}
views!(ArrayView, ArrayViewMut);

impl<T: Pod, D: Dimension> Writable<T> for ArrayViewMut<'_, T, D> {
    fn for_writing(&mut self, _: &Handle<'_>) -> Result<Raw> {
        Ok(describe(self.as_mut_ptr(), self))
    }
}
