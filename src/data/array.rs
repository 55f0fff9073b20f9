//! `ndarray`'s views as buffers.

#![forbid(unsafe_code)]

use bytemuck::Pod;
use ndarray::{ArrayBase, ArrayView, ArrayViewMut, Dimension, RawData};

use super::{
    Raw, Shape,
    buffer::{Readable, Writable},
    shape,
};
use crate::Result;

fn shape_of<T: Pod, D: Dimension>(array: &ArrayBase<impl RawData<Elem = T>, D>) -> Shape {
    if array.is_empty() || array.is_standard_layout() {
        return Shape::contiguous::<T>(array.len());
    }
    let axes = array.shape().iter().copied().zip(array.strides().iter().copied());
    Shape::temporary(array.len(), shape::nest::<T>(axes))
}

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<T: Pod, D: Dimension> Readable<T> for $view<'_, T, D> {
            fn for_reading(&self) -> Result<Raw> {
                Ok(Raw { address: self.as_ptr().cast_mut().cast(), shape: shape_of(self) })
            }
        }
    )*};
}
views!(ArrayView, ArrayViewMut);

impl<T: Pod, D: Dimension> Writable<T> for ArrayViewMut<'_, T, D> {
    fn for_writing(&mut self) -> Result<Raw> {
        Ok(Raw { shape: shape_of(self), address: self.as_mut_ptr().cast() })
    }
}
