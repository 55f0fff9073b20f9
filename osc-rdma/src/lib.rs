//! The window engine of rsrdma, and the trait that its transports implement.

pub mod btl;
pub mod layout;
pub mod memory;
pub mod range_lock;
pub mod reduce;
mod sync;
pub mod transfer;
