//! The window engine of rsrdma, and the trait that its transports implement.

pub mod btl;
pub mod memory;
pub mod reduce;
