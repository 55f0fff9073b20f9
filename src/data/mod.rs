//! What an operation moves: buffers, layouts, their MPI datatypes, and reductions.

#[cfg(feature = "ndarray")]
mod array;
mod buffer;
mod cell;
#[cfg(feature = "cuda")]
pub mod gpu;
mod layout;
pub mod op;
pub mod shape;

pub(crate) use self::{
    buffer::{Copied, Origin, Raw},
    shape::Shape,
};
pub use self::{
    buffer::{Sink, Source},
    cell::SharedCell,
    layout::{Layout, Placed, Selection, View},
};
