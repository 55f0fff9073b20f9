//! An interface: one open BTL of a worker.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use super::{batches::Batches, credit::Budget};
use crate::{
    btl::{Btl, BtlError, Capabilities, Offload, Wakeup},
    error::Error,
    statistics::PathStatistics,
};

/// A batch leaves at this fraction of the longest message, so that origin and target work at once.
const BATCHES_PER_MESSAGE: usize = 8;

/// An interface's index in its worker's order of opening.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InterfaceId(pub(super) u8);

/// Some interfaces of one worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct InterfaceSet(u32);

impl InterfaceSet {
    pub(crate) const NONE: Self = Self(0);

    #[inline]
    pub(crate) fn with(self, interface: InterfaceId) -> Self {
        Self(self.0 | 1 << interface.0)
    }

    #[inline]
    pub(super) fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl Iterator for InterfaceSet {
    type Item = InterfaceId;

    #[inline]
    fn next(&mut self) -> Option<InterfaceId> {
        let lowest = (!self.is_empty()).then(|| InterfaceId(self.0.trailing_zeros() as u8));
        self.0 &= self.0.wrapping_sub(1);
        lowest
    }
}

impl FromIterator<InterfaceId> for InterfaceSet {
    #[inline]
    fn from_iter<I: IntoIterator<Item = InterfaceId>>(interfaces: I) -> Self {
        interfaces.into_iter().fold(Self::NONE, Self::with)
    }
}

/// The interfaces of one worker.
#[derive(Default)]
pub(crate) struct Interfaces(pub(super) Vec<Interface>);

impl Index<InterfaceId> for Interfaces {
    type Output = Interface;

    #[inline]
    fn index(&self, id: InterfaceId) -> &Interface {
        &self.0[usize::from(id.0)]
    }
}

impl IndexMut<InterfaceId> for Interfaces {
    #[inline]
    fn index_mut(&mut self, id: InterfaceId) -> &mut Interface {
        &mut self.0[usize::from(id.0)]
    }
}

pub(crate) struct Interface {
    pub(crate) id: InterfaceId,
    pub(crate) btl: Box<dyn Btl>,
    pub(crate) capabilities: Capabilities,
    pub(crate) offload: Option<Offload>,
    pub(crate) gathers: bool,
    pub(super) batches: Batches,
    pub(super) budget: Arc<Budget>,
    /// Whether peers are woken by a doorbell. Sending then costs no system call.
    pub(crate) has_doorbells: bool,
    pub(crate) counts: PathStatistics,
}

impl Interface {
    pub(super) fn new(
        id: InterfaceId,
        name: &'static str,
        btl: Box<dyn Btl>,
        budget: Arc<Budget>,
    ) -> Self {
        let capabilities = btl.capabilities();
        assert!(
            capabilities.max_message >= Capabilities::MIN_MESSAGE && capabilities.rdma_step > 0,
            "{name} breaks the BTL contract: {capabilities:?}"
        );
        Self {
            id,
            capabilities,
            offload: btl.offload(),
            gathers: btl.gathers(),
            // A record that is shorter than a batch joins one that is not full.
            batches: Batches::new(2 * (capabilities.max_message / BATCHES_PER_MESSAGE)),
            budget,
            has_doorbells: btl.wait_object().wakeup() == Wakeup::Doorbell,
            counts: PathStatistics::new(name),
            btl,
        }
    }

    /// The size at which a batch leaves.
    pub(super) fn batch_len(&self) -> usize {
        self.capabilities.max_message / BATCHES_PER_MESSAGE
    }

    /// The most credit that one endpoint can use.
    pub(super) fn most_credit(&self) -> usize {
        self.capabilities.max_in_flight.max(2 * self.capabilities.max_message)
    }

    pub(crate) fn error(&self, cause: BtlError) -> Error {
        Error::Transport { btl: self.counts.name, cause }
    }
}
