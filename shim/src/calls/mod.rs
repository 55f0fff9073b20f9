//! MPI's calls on a window, with their signatures in C. A face instantiates them with its [`Binding`].
//!
//! Each checks all its arguments, since not every library does so first.
//!
//! # Safety
//! Each asks what MPI asks of its caller.

#![allow(
    clippy::missing_safety_doc,
    clippy::too_many_arguments,
    missing_docs,
    reason = "these are MPI's calls"
)]

mod arguments;
mod binding;
mod memory;
mod operations;
mod synchronisation;

pub(crate) use self::arguments::{AnyHandles, elements, layout, operation, peer};
pub use self::{
    arguments::answer_at,
    binding::{Binding, serve},
    memory::*,
    operations::*,
    synchronisation::*,
};
