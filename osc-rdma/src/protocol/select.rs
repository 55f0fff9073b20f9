//! Which protocol carries an operation. [`select`] is the one place that says so.
//!
//! The one shortcut round it is an operation on host buffers whose target is mapped, as a whole or in a region
//! of a dynamic window: the origin applies that without a lock.

use crate::{
    operation::{Action, Operand, Outgoing},
    peers::{PeerKind, RdmaRules},
};

/// Without a NIC, each transfer is a system call. Below this size several operations are faster in one message,
/// even where a lone one is not.
pub(crate) const WORTH_SHARING: usize = 8 << 10;

/// So many system calls take about as long as waking a neighbour's progress thread.
pub(crate) const CALLS_PER_WAKE_UP: u8 = 8;

/// The first line that fits wins.
#[inline(always)]
pub(crate) fn select(peer: &PeerKind, key: Key) -> Protocol {
    use {Buffers::*, Operation::*, Protocol::*};
    match (key.operation, key.buffers) {
        (Put | Get | Accumulate, Host | Device) if peer.is_device_mapped => DeviceMapped,
        (Put | Get, Device) if takes_device_buffers(peer, key) => Rdma,
        (_, Device) | (OwnersAccumulate, Host) => Staged,
        (NicAccumulate, _) => NicAtomic,
        _ if peer.is_mapped => Mapped,
        (Get, Host) if key.is_indexed && !peer.is_on_device => {
            by_rdma(peer, key).unwrap_or(Indexed)
        }
        (_, Host) if key.is_indexed && !peer.is_on_device => Indexed,
        // A notification has to follow its data without a round trip.
        (Put | Get, Host) if !key.is_notified => by_rdma(peer, key).unwrap_or(Message),
        _ => Message,
    }
}

/// Staging takes a kernel at either end, so here RDMA pays even for a notified operation.
#[cold]
fn takes_device_buffers(peer: &PeerKind, key: Key) -> bool {
    peer.rdma.is_some_and(|rdma| rdma.takes_device_buffers)
        && !key.lacks_device_key
        && by_rdma(peer, key) == Some(Protocol::Rdma)
}

/// The protocol for a put or get, if RDMA pays.
#[inline(always)]
fn by_rdma(peer: &PeerKind, key: Key) -> Option<Protocol> {
    // Without a NIC, revoking a key that another host keeps would need that host's CPU.
    let has_keys = |rdma: &&RdmaRules| !peer.is_dynamic || peer.is_neighbour || rdma.is_offloaded;
    let rdma = peer.rdma.as_ref().filter(has_keys)?;
    if !key.is_contiguous {
        let pays = rdma.is_offloaded && rdma.blocks.contains(key.size);
        return pays.then_some(Protocol::RdmaVector);
    }
    let sizes = if key.operation == Operation::Put { &rdma.put } else { &rdma.get };
    let pays = match key.target {
        TargetState::Away => true,
        TargetState::Responsive => false,
        TargetState::LongAway if rdma.bypass.contains(key.size) => true,
        TargetState::LongAway | TargetState::Busy
            if !rdma.is_offloaded && key.size < WORTH_SHARING =>
        {
            false
        }
        _ => sizes.contains(key.size),
    };
    pays.then_some(Protocol::Rdma)
}

/// What carries the rest of an operation that a protocol declines. `Mapped` does so once the target's program has
/// replaced its pages. RDMA does if there is no key, the BTL refuses, or the operation may be a flag for data that
/// is under way in messages. `Indexed` does for a row that is longer than a fragment. Device buffers are staged for it.
pub(crate) const FALLBACK: Protocol = Protocol::Message;

/// A way to carry an operation out. Each has its file in `protocols/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::CheckedBitPattern)]
#[repr(u8)]
pub(crate) enum Protocol {
    Mapped,
    DeviceMapped,
    /// It copies the buffers, and selects again for the copies.
    Staged,
    NicAtomic,
    Rdma,
    RdmaVector,
    Indexed,
    Message,
}

impl Protocol {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::DeviceMapped => "device-mapped",
            Self::Staged => "staged",
            Self::NicAtomic => "nic-atomic",
            Self::Rdma => "rdma",
            Self::RdmaVector => "rdma-vector",
            Self::Indexed => "indexed",
            Self::Message => "message",
        }
    }

    /// Whether this rank's GPU takes part.
    #[inline]
    pub(crate) fn uses_device(self) -> bool {
        matches!(self, Self::DeviceMapped | Self::Staged)
    }
}

/// All that the choice depends on, beside the kind of peer.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(crate) operation: Operation,
    /// Whether it is one run of bytes at both ends.
    pub(crate) is_contiguous: bool,
    /// Whether its blocks are the rows of an indexed call.
    pub(crate) is_indexed: bool,
    pub(crate) is_notified: bool,
    pub(crate) buffers: Buffers,
    /// Whether its buffer on a device is not registered with the BTL.
    pub(crate) lacks_device_key: bool,
    pub(crate) target: TargetState,
    /// Its bytes if it is contiguous, and else those of the mean block at the target.
    pub(crate) size: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Put,
    Get,
    /// Any accumulate, fetching or not, that is none of the next two.
    Accumulate,
    /// One on an element that the window has given to the NIC.
    NicAccumulate,
    /// One on mapped device memory, for which this rank's device has no atomic.
    OwnersAccumulate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Buffers {
    Host,
    /// At least one is in device memory.
    Device,
    /// Copies in host memory, which last for one chunk.
    Copies,
}

/// What is going on at the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TargetState {
    Idle,
    /// It has had another operation since the last flush.
    Busy,
    /// It is a neighbour that polls, and has lately taken such copies faster by messages, as one that shares a cache does.
    Responsive,
    /// It is a neighbour that computes, so a message would first have to wake its progress thread.
    Away,
    /// The same, after [`CALLS_PER_WAKE_UP`] such operations since the last flush.
    LongAway,
}

impl Key {
    /// For host buffers and an idle target.
    #[inline(always)]
    pub(crate) fn of(outgoing: &Outgoing<'_>, is_for_the_nic: bool) -> Self {
        let Outgoing { operation, target, notify } = outgoing;
        let is_contiguous = target.shape.is_none()
            && matches!((operation.origin, operation.result), (Operand::Run(_), Operand::Run(_)));
        // The origin's blocks do not count, since the BTL packs them.
        let block = || target.shape.map_or(isize::MAX as usize, |(layout, _)| layout.mean_block());
        Self {
            operation: match operation.action {
                Action::Put => Operation::Put,
                Action::Get => Operation::Get,
                _ if is_for_the_nic => Operation::NicAccumulate,
                _ => Operation::Accumulate,
            },
            is_contiguous,
            is_indexed: false,
            is_notified: notify.is_some(),
            buffers: Buffers::Host,
            lacks_device_key: false,
            target: TargetState::Idle,
            size: if is_contiguous { operation.len } else { block() },
        }
    }

    #[inline(always)]
    pub(crate) fn is_large_copy(self) -> bool {
        self.size >= WORTH_SHARING && self.is_plain_copy() && self.buffers == Buffers::Host
    }

    #[inline(always)]
    pub(crate) fn is_plain_copy(self) -> bool {
        matches!(self.operation, Operation::Put | Operation::Get)
            && self.is_contiguous
            && !self.is_notified
    }
}
