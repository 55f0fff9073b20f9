//! Turns MPI's datatype and operation handles into the engine's values.

mod array;
mod compile;
mod contents;
mod error;
mod lookup;
mod predefined;
mod remembered;
#[cfg(test)]
mod tests;

pub use self::{
    lookup::{Uncached, is_known, known_layout, known_op, layout, op},
    remembered::forget_all,
};
