//! An operation that the proxy makes when a stream's kernel tells it to.

use std::sync::{Arc, Mutex};

use osc_rdma::{
    Call, CallOptions, HeldBuffer, Result, Target, Window,
    layout::{Buffer, Layout},
    memory::{OnDevice, Span},
    reduce::Op,
};
use slab::Slab;

/// By the keys that their kernels give, and with whether each is part of a graph and so may be made again.
pub(super) type StreamCalls = Mutex<Slab<(Arc<dyn Deferred>, bool)>>;

pub(super) trait Deferred: Send + Sync {
    /// The bytes that it moves.
    fn len(&self) -> usize;

    /// Starts it, on a copy of its data in host memory if there is a `payload`.
    ///
    /// # Safety
    /// That, or else its buffer, must be valid until it is locally complete.
    unsafe fn issue(&self, window: &Window, payload: Option<*mut u8>) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Put,
    Get,
    Accumulate(Op),
}

/// It outlives the call that described it, and so has its own datatypes.
pub(super) struct StreamCall {
    direction: Direction,
    buffer: (Span, usize, Layout),
    target: (usize, isize, usize, Layout),
    counter: Option<usize>,
    /// Where the buffer is, if that was looked up.
    pub(super) is_on_device: Option<bool>,
    /// How far from the buffer's base the data of a payload starts.
    pub(super) payload_offset: usize,
    /// The proxy cannot register the buffer itself.
    pub(super) registration: Option<HeldBuffer>,
}

impl StreamCall {
    pub(super) fn new(
        direction: Direction,
        Buffer { base, count, layout }: Buffer<'_>,
        target: Target<'_>,
        counter: Option<usize>,
    ) -> Self {
        let buffer = (Span::new(base, 0), count, layout.clone());
        let target = (target.rank, target.displacement, target.count, target.layout.clone());
        let (is_on_device, payload_offset, registration) = Default::default();
        Self { direction, buffer, target, counter, is_on_device, payload_offset, registration }
    }
}

impl Deferred for StreamCall {
    fn len(&self) -> usize {
        self.target.2.saturating_mul(self.target.3.size())
    }

    unsafe fn issue(&self, window: &Window, payload: Option<*mut u8>) -> Result<()> {
        let ((base, count, layout), (rank, displacement, instances, target_layout)) =
            (&self.buffer, &self.target);
        let base = payload.map_or(base.start(), |data| data.wrapping_sub(self.payload_offset));
        let buffer = Buffer { base, count: *count, layout };
        let call = match self.direction {
            Direction::Put => Call::Put { origin: buffer },
            Direction::Get => Call::Get { result: buffer },
            Direction::Accumulate(op) => Call::Accumulate { origin: buffer, op },
        };
        let on_device = self.is_on_device.map(|is_on_device| match self.direction {
            _ if !is_on_device || payload.is_some() => OnDevice::NONE,
            Direction::Get => OnDevice { result: true, ..OnDevice::NONE },
            _ => OnDevice { origin: true, ..OnDevice::NONE },
        });
        let target = Target {
            rank: *rank,
            displacement: *displacement,
            count: *instances,
            layout: target_layout,
        };
        let options = CallOptions { notify: self.counter, is_request: true, on_device };
        // SAFETY: the caller's promise.
        unsafe { window.issue(call, target, options) }
    }
}
