//! Memory: its kinds, the regions that a window exposes, and applying an operation to them.
//!
//! Host memory is worked on by the CPU, at once. Device memory is worked on by a [`Stream`], later.
//! Nothing here sends a message.

mod attached;
pub(crate) mod device;
mod known_host;
mod listed_regions;
mod look_ahead;
mod mapped_regions;
pub(crate) mod process_locks;
pub(crate) mod region;
mod shared;

pub use self::{
    device::{Device, DeviceShare, Issuer, MemoryKind, OnDevice, Stream},
    known_host::KnownHost,
    region::apply,
    shared::{OnRemap, RemapWatch, Share, SharedMemory},
};
pub(crate) use self::{
    listed_regions::ListedRegions, look_ahead::LookAhead, mapped_regions::MappedRegions,
};
pub use crate::{
    error::DeviceError,
    operation::{Action, CheckedRows, Operand, Operation},
    span::{Allocation, Span},
};
