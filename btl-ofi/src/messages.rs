//! Messages, from and into pooled buffers.

use std::slice;

use osc_rdma::{
    btl::{BtlError, Event, PeerId, Token},
    memory::Span,
};

use crate::{
    bulk::{Bulk, PADDING},
    fabric::{Fault, Request},
    pool::Pool,
    queue::{Operation, Owner, Queue, Route},
    registry::{Operand, Registry},
};

/// The longest message that takes a short buffer.
const SHORT: usize = 4 << 10;

/// The most bytes in send buffers: short ones, and long ones.
const BUDGETS: [usize; 2] = [2 << 20, 8 << 20];

/// One peer may hold one part in this many of a budget, so a peer that does not poll cannot take it all.
const SHARES: usize = 4;

/// The posted receive buffers.
pub struct Inbox {
    /// Keeps the buffers, all of which are always in use.
    _pool: Pool,
    /// The buffer whose message the engine is reading.
    lent: Option<Operand>,
}

impl Inbox {
    /// Posts `count` buffers of `size` bytes. The inbox must outlive the queue's endpoints.
    pub fn open(
        queue: &mut Queue,
        registry: &mut Registry,
        size: usize,
        count: usize,
    ) -> Result<Self, BtlError> {
        let mut pool = Pool::new(size, registry, queue.rails())?;
        let buffers: Result<Vec<_>, _> =
            (0..count).map(|_| pool.take(registry, queue.rails())).collect();
        buffers?.into_iter().for_each(|buffer| Self::post(queue, registry, buffer));
        Ok(Self { _pool: pool, lent: None })
    }

    fn post(queue: &mut Queue, registry: &Registry, buffer: Operand) {
        let operation = Operation {
            route: Route { peer: None, rail: 0 },
            request: Request::Receive,
            local: registry.on_rail(buffer, 0),
            owner: Owner::Inbox(buffer),
        };
        // SAFETY: the buffer is the pool's, and the engine has done with its last message.
        unsafe { queue.submit(operation) };
    }

    /// Posts the buffer of the last message again.
    pub fn reclaim(&mut self, queue: &mut Queue, registry: &Registry) {
        if let Some(buffer) = self.lent.take() {
            Self::post(queue, registry, buffer);
        }
    }

    /// Handles the end of a receive. [`reclaim`](Self::reclaim) comes between any two calls.
    pub fn received(
        &mut self,
        buffer: Operand,
        outcome: Result<usize, Fault>,
        bulk: Option<&mut Bulk>,
    ) -> Option<Event> {
        self.lent = Some(buffer);
        match outcome {
            // No peer sends an empty or an overlong message, so those are a stranger's, or the warm-up.
            Ok(0) | Err(Fault { truncated: true, .. }) => None,
            Ok(..=PADDING) => {
                // SAFETY: the receive has ended, and has filled this byte.
                bulk?.handle_notice(unsafe { buffer.span.start().read() });
                None
            }
            Ok(len) => buffer.span.slice(0, len - PADDING).map(Event::Message),
            Err(fault) => Some(Event::Failed(
                None,
                BtlError::Failed(format!("a receive failed: {}", fault.text)),
            )),
        }
    }
}

/// The send buffers of one size, and who holds them.
struct Class {
    pool: Pool,
    limit: usize,
    in_use: usize,
    by_peer: Vec<u16>,
}

/// The buffers that messages are sent from.
pub struct Outbox {
    classes: [Class; 2],
    max_inject: usize,
    /// The buffer that the engine is filling, and the message's length with its padding.
    reserved: Option<(Operand, usize)>,
    refusals: u64,
}

impl Outbox {
    /// An outbox that injects up to `max_inject` bytes. It must outlive the queue's endpoints.
    pub fn new(
        queue: &Queue,
        registry: &mut Registry,
        max_message: usize,
        max_inject: usize,
    ) -> Result<Self, BtlError> {
        let mut class = |size: usize, budget: usize| {
            let limit = (budget / size.max(SHORT)).max(SHARES);
            Pool::new(size, registry, queue.rails()).map(|pool| Class {
                pool,
                limit,
                in_use: 0,
                by_peer: Vec::new(),
            })
        };
        let classes = [class(SHORT.min(max_message), BUDGETS[0])?, class(max_message, BUDGETS[1])?];
        Ok(Self { classes, max_inject, reserved: None, refusals: 0 })
    }

    /// Starts counting the buffers of one more peer.
    pub fn add_peer(&mut self) {
        self.classes.iter_mut().for_each(|class| class.by_peer.push(0));
    }

    fn class(&mut self, len: usize) -> &mut Class {
        &mut self.classes[usize::from(len > self.classes[0].pool.size())]
    }

    /// Lends the buffer for a message, unless the budget or the peer's share of it is spent.
    pub fn reserve(
        &mut self,
        queue: &Queue,
        registry: &mut Registry,
        to: PeerId,
        len: usize,
    ) -> Result<Option<&mut [u8]>, BtlError> {
        if let Some((abandoned, _)) = self.reserved.take() {
            self.class(abandoned.span.len()).pool.give(abandoned);
        }
        let padded = len + PADDING;
        let class = self.class(padded);
        if len == 0 || padded > class.pool.size() {
            return Err(BtlError::Unsupported(format!("a message cannot have {len} bytes")));
        }
        let held = usize::from(class.by_peer[to.0 as usize]);
        if class.in_use == class.limit || held == class.limit / SHARES {
            self.refusals += 1;
            return Ok(None);
        }
        let buffer = match class.pool.take(registry, queue.rails()) {
            // If the pool cannot grow, the caller retries when a buffer in flight has come back.
            Err(_) if class.in_use > 0 => return Ok(None),
            taken => taken?,
        };
        self.reserved = Some((buffer, padded));
        // SAFETY: the buffer holds `len` initialised bytes, and is lent to nobody else.
        Ok(Some(unsafe { slice::from_raw_parts_mut(buffer.span.start(), len) }))
    }

    /// Sends the message just reserved, with any tail.
    ///
    /// # Safety
    /// A tail must need no registration, and stay readable until the send has ended.
    pub unsafe fn send(
        &mut self,
        queue: &mut Queue,
        registry: &Registry,
        to: PeerId,
        tail: Option<(Span, Token)>,
    ) -> Result<(), BtlError> {
        let (buffer, len) = self
            .reserved
            .take()
            .ok_or_else(|| BtlError::Failed("no message is reserved".into()))?;
        let (route, message) = (Route { peer: Some(to), rail: 0 }, buffer.part(0, len));
        // SAFETY: as in `reserve`, whose loan has ended.
        let injected = tail.is_none()
            && len <= self.max_inject
            && queue.inject(route, unsafe { bytes(message.span) });
        let class = self.class(len);
        if injected {
            class.pool.give(buffer);
            return Ok(());
        }
        class.in_use += 1;
        class.by_peer[to.0 as usize] += 1;
        let (tail, token) = tail.unzip();
        let (local, owner) = (registry.on_rail(message, 0), Owner::Outbox(to, buffer, token));
        let request = tail.map_or(Request::Send, Request::SendWith);
        // SAFETY: the buffer goes back to the pool only in `sent`.
        unsafe { queue.submit(Operation { route, request, local, owner }) };
        Ok(())
    }

    /// Handles the end of a send.
    pub fn sent(
        &mut self,
        to: PeerId,
        buffer: Operand,
        outcome: Result<usize, Fault>,
    ) -> Option<Event> {
        let class = self.class(buffer.span.len());
        class.in_use -= 1;
        class.by_peer[to.0 as usize] -= 1;
        class.pool.give(buffer);
        let fault = outcome.err()?;
        Some(Event::Failed(Some(to), BtlError::Failed(format!("a send failed: {}", fault.text))))
    }

    /// Whether every send has ended.
    pub fn is_empty(&self) -> bool {
        self.classes.iter().all(|class| class.in_use == 0)
    }

    /// How often it had no buffer to lend.
    pub fn refusals(&self) -> u64 {
        self.refusals
    }
}

/// # Safety
/// The span must be initialised, and unchanged while the slice is used.
unsafe fn bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the caller vouches for it.
    unsafe { slice::from_raw_parts(span.start(), span.len()) }
}
