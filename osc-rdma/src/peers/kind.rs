//! The properties of a peer that the choice of a protocol depends on.

use crate::sizes::Sizes;

/// Most peers of a window have the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PeerKind {
    pub(crate) is_mapped: bool,
    /// Whether its memory is a device's, and whether this rank's device can reach that.
    pub(crate) is_on_device: bool,
    pub(crate) is_device_mapped: bool,
    /// Whether the BTL of this host reaches it.
    pub(crate) is_neighbour: bool,
    /// Whether its memory is attached later, so that no key for it is known here.
    pub(crate) is_dynamic: bool,
    /// When to use its BTL's RDMA, if that can reach its memory.
    pub(crate) rdma: Option<RdmaRules>,
    pub(crate) has_nic_atomics: bool,
    /// Whether buffers may be in device memory.
    pub(crate) has_device: bool,
}

impl PeerKind {
    /// Whether RDMA could spare it a wake-up.
    #[inline(always)]
    pub(crate) fn may_be_away(&self) -> bool {
        self.is_neighbour && !self.is_mapped && self.rdma.is_some()
    }

    /// Whether large copies are timed, by cross-memory attach and by messages.
    #[inline]
    pub(crate) fn is_raced(&self) -> bool {
        self.may_be_away()
            && !self.is_on_device
            && self.rdma.is_some_and(|rdma| rdma.races_messages)
    }
}

/// The sizes at which one window uses the RDMA of one BTL. See [`RdmaSizes`](crate::RdmaSizes).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RdmaRules {
    /// Whether a NIC carries it out, without the target's CPU.
    pub(crate) is_offloaded: bool,
    /// Whether that NIC takes this rank's buffers in device memory.
    pub(crate) takes_device_buffers: bool,
    /// Whether large copies go by messages while those prove faster.
    pub(crate) races_messages: bool,
    pub(crate) put: Sizes,
    pub(crate) get: Sizes,
    pub(crate) blocks: Sizes,
    pub(crate) bypass: Sizes,
}
