//! Memory: its kinds, the regions that a window exposes, and applying an operation to them.
//!
//! Host memory is worked on by the CPU, at once. Device memory is worked on by a [`Stream`], later.
//! Nothing here knows of peers.

mod attached;
pub(crate) mod device;
mod known_host;
pub(crate) mod process_locks;
pub(crate) mod region;
mod shared;

pub use self::{
    device::{Device, DeviceShare, MemoryKind, OnDevice, Stream},
    known_host::KnownHost,
    region::apply,
    shared::{Exposure, OnRemap, Share, SharedMemory},
};
pub use crate::{
    error::DeviceError,
    operation::{Action, Operand, Operation},
    span::{Allocation, Span},
};
