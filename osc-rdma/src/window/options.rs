//! What a rank brings to a new window.

use crate::span::Span;

/// The memory that a rank gives to a new window.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Memory {
    /// The caller's own, as in `MPI_Win_create`.
    Given(Span),
    /// New zeros, aligned to a power of two.
    Allocate { len: usize, align: usize },
    /// As `Allocate`, which other ranks may ask for, in device memory.
    AllocateOnDevice { len: usize, align: usize },
    /// New zeros that all ranks map. The parts follow each other if any rank wants them to.
    Shared { len: usize, align: usize, contiguous: bool },
    /// Whatever is attached later.
    Dynamic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flavor {
    Created,
    Allocated,
    Shared,
    Dynamic,
}

impl Memory {
    pub(super) fn flavor(self) -> Flavor {
        match self {
            Self::Given(_) => Flavor::Created,
            Self::Allocate { .. } | Self::AllocateOnDevice { .. } => Flavor::Allocated,
            Self::Shared { .. } => Flavor::Shared,
            Self::Dynamic => Flavor::Dynamic,
        }
    }
}

/// What is to carry puts and gets of all sizes, where there is a choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Preference {
    Message,
    Rdma,
}

/// What the user promises or asks of a window.
#[derive(Clone, Copy, Debug)]
pub struct Hints {
    /// No passive-target epoch will be used.
    pub no_locks: bool,
    /// Accumulates cover one element each, so the NIC may serve them if all ranks say so.
    pub single_intrinsic: bool,
    /// Neither this rank's memory nor its buffers will be a device's, so no address need be looked up.
    pub host_only: bool,
    /// Overrides the sizes at which RDMA is used.
    pub preference: Option<Preference>,
    /// The most regions that may be attached at once.
    pub max_attach: usize,
    /// What [`Runtime::describe_call`](crate::Runtime::describe_call) knows the window by.
    pub label: usize,
}

impl Default for Hints {
    fn default() -> Self {
        Self {
            no_locks: false,
            single_intrinsic: false,
            host_only: false,
            preference: None,
            max_attach: usize::MAX,
            label: 0,
        }
    }
}
