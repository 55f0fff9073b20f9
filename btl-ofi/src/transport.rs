//! The open transport: the [`Btl`] that the engine drives.

use std::{os::fd::BorrowedFd, sync::Arc};

use osc_rdma::{
    btl::{
        Armed, Atomic, AtomicKind, Btl, BtlError, Capabilities, DeviceKey, DevicePages, DeviceRdma,
        Event, Offload, PeerId, Posted, Registration, RemoteSlice, Token, WaitObject, Wakeup,
    },
    memory::Span,
    reduce::Element,
};

use crate::{
    MemoryHooks,
    address::Address,
    bulk::{Bulk, PADDING},
    device_buffers::DeviceBuffers,
    fabric::{Info, Modes, Monitor, Rail},
    keys::KeyLayout,
    messages::{Inbox, Outbox},
    queue::{Ended, Owner, Queue},
    quirks::{Delivery, Quirks, Rdma, Wait},
    registry::Registry,
    releases::Releases,
    transfers::{Direction, MAX_ATOMIC, OFFLOAD, Shape, Transfers},
    wait::FdWait,
};

/// Some providers count an operation's bytes in 32 bits, whatever limit they state.
const MAX_PIECE: usize = 1 << 30;

/// How to open a transport.
pub struct Plan {
    /// The rails, best first: at least one, and all of one provider.
    pub rails: Vec<Info>,
    /// How to treat that provider.
    pub quirks: Quirks,
    /// The rails were asked for atomics.
    pub atomics: bool,
    /// Whether writes and reads count as needing no CPU at the target, if the user has said.
    pub offload: Option<bool>,
    /// Whether the rails were asked for `FI_HMEM`, or why not.
    pub hmem: Result<(), BtlError>,
    /// The provider has to promise that no transfer calls CUDA.
    pub bars_cuda: bool,
    /// The most operations to hand to a rail at a time.
    pub queue_size: usize,
    /// What keeps registration caches right.
    pub memory_hooks: Option<&'static dyn MemoryHooks>,
    /// The provider has to lock its own buffers at once.
    pub warms_up: bool,
    /// The registrations of origin buffers are to be kept.
    pub caches_origins: bool,
    /// So are those of buffers in device memory, for a moment.
    pub caches_device_buffers: bool,
}

/// The fields are dropped in order, after the endpoints have closed: registrations, then their
/// domains, then the buffers and the monitor.
pub struct Transport {
    registry: Registry,
    queue: Queue,
    inbox: Inbox,
    outbox: Outbox,
    transfers: Transfers,
    _monitor: Monitor,
    wait_object: Arc<FdWait>,
    address: Address,
    published: Vec<u8>,
    /// Such as `tcp on eth0`, for messages.
    description: String,
    capabilities: Capabilities,
    atomics: bool,
    orders_atomics: bool,
    /// Why the NIC does not reach device memory.
    no_device: Option<BtlError>,
    /// This process, once it is a peer.
    itself: Option<PeerId>,
    last_polls: usize,
    /// Whether the last poll found an event.
    had_event: bool,
    /// The second event of an operation that has two.
    later_event: Option<Event>,
    gathers: bool,
}

impl Transport {
    /// Opens the rails and posts the receive buffers.
    pub fn open(plan: Plan) -> Result<Self, BtlError> {
        let Plan {
            rails: mut infos,
            quirks,
            atomics,
            offload,
            hmem,
            bars_cuda,
            queue_size,
            memory_hooks,
            warms_up,
            caches_origins,
            caches_device_buffers,
        } = plan;
        let first = infos[0].clone();
        let modes = first.modes();
        infos.retain(|info| info.modes() == modes);
        infos.truncate(KeyLayout::new(modes).max_rails());
        let interfaces: Vec<_> = infos.iter().map(|info| info.interface().name).collect();
        let description = format!("{} on {}", first.provider(), interfaces.join(","));

        let max_piece = infos.iter().map(Info::max_operation).fold(MAX_PIECE, usize::min);
        let receives = quirks.receives.min(first.receive_depth()).min(queue_size).max(1);
        let monitor = Monitor::import(first.library(), memory_hooks);
        let rails = infos.iter().map(|info| {
            let rail = Rail::open(info, &quirks, receives, bars_cuda)?;
            if warms_up { rail.warmed_up() } else { Ok(rail) }
        });
        let mut queue = Queue::new(rails.collect::<Result<_, _>>()?, queue_size);
        let releases = memory_hooks.filter(|_| caches_origins).and_then(Releases::watch);
        if quirks.lacks_cache {
            let state = if releases.is_some() { "on" } else { "off" };
            tracing::info!("rsrdma's registration cache is {state}");
        }
        let local = modes.local || quirks.pins_operands;
        let device_buffers = DeviceBuffers::new(caches_device_buffers);
        let mut registry = Registry::new(Modes { local, ..modes }, releases, device_buffers);

        let has_nic_rdma = match quirks.rdma {
            Rdma::Software => false,
            Rdma::Hardware => true,
            Rdma::Efa => queue.rails().iter().all(Rail::has_efa_rdma),
        };
        let is_offloaded = offload.unwrap_or(has_nic_rdma);
        let no_device = match hmem {
            _ if is_offloaded => hmem.err(),
            _ => Some(BtlError::Unsupported(format!("{} has no RDMA by a NIC", first.provider()))),
        };
        let descriptors = (quirks.wait != Wait::Never)
            .then(|| queue.rails().iter().map(Rail::wait_descriptor).collect::<Option<_>>());
        let wait_object = Arc::new(FdWait::new(descriptors.flatten().unwrap_or_default())?);
        if wait_object.wakeup() == Wakeup::Never {
            queue.bulk = Some(Bulk::new(&mut registry, queue.rails(), !has_nic_rdma)?);
        }
        let buffer_len = (quirks.capabilities.max_message + PADDING).min(max_piece);
        let capabilities =
            Capabilities { max_message: buffer_len - PADDING, ..quirks.capabilities };

        let address = Address::new(
            (first.provider(), registry.keys(), modes.virtual_addresses, buffer_len),
            quirks.host_only || first.interface().is_loopback(),
            queue.rails().iter().map(Rail::name).collect::<Result<_, _>>()?,
        );
        // `ofi_rxm` can be set to spread RDMA over several connections.
        let reads_may_pass = infos.iter().any(|info| info.ordered_reads() < max_piece);
        let delivery = match quirks.delivery {
            Delivery::OrderedRead if reads_may_pass => Delivery::LaterRead,
            delivery => delivery,
        };
        let transfers = Transfers::new(
            &queue,
            &mut registry,
            max_piece,
            delivery,
            is_offloaded,
            quirks.rotates_reads && first.max_ranges() > 1,
        )?;
        let max_inject = if quirks.injects { first.max_inject() } else { 0 };
        let outbox = Outbox::new(&queue, &mut registry, buffer_len, max_inject)?;
        // Nothing may fail after this, since only `drop` takes the buffers back from the provider.
        let inbox = Inbox::open(&mut queue, &mut registry, buffer_len, receives)?;
        let orders_atomics =
            atomics && !quirks.reorders_atomics && first.ordered_atomics() >= MAX_ATOMIC;
        tracing::info!(
            "opened {description} (registration: {modes}; RDMA in {}; {} atomics; \
             the progress thread {})",
            if is_offloaded { "hardware" } else { "software" },
            if orders_atomics {
                "ordered"
            } else if atomics {
                "unordered"
            } else {
                "no"
            },
            if wait_object.wakeup() == Wakeup::Traffic { "sleeps" } else { "polls" },
        );
        let gathers = quirks.gathers && !local && queue.bulk.is_none() && first.max_ranges() > 2;
        let published = address.to_bytes();
        Ok(Self {
            registry,
            queue,
            inbox,
            outbox,
            transfers,
            _monitor: monitor,
            wait_object,
            address,
            published,
            description,
            capabilities,
            atomics,
            orders_atomics,
            no_device,
            itself: None,
            last_polls: quirks.last_polls,
            had_event: false,
            later_event: None,
            gathers,
        })
    }

    fn handle(&mut self, (operation, outcome): Ended) -> Option<Event> {
        let outcome = outcome.map_err(|mut fault| {
            fault.text = format!("{} (libfabric, {})", fault.text, self.description);
            fault
        });
        let Some(operation) = operation else {
            return outcome.err().map(|fault| Event::Failed(None, BtlError::Failed(fault.text)));
        };
        match operation.owner {
            Owner::Inbox(buffer) => self.inbox.received(buffer, outcome, self.queue.bulk.as_mut()),
            Owner::Nobody => None,
            Owner::Outbox(to, buffer, token) => {
                // A failure comes first, so that nobody takes the transfer for a success.
                self.later_event = token.map(|token| Event::Transferred(token, Ok(())));
                self.outbox.sent(to, buffer, outcome).or_else(|| self.later_event.take())
            }
            Owner::Transfer(index) => {
                let (queue, registry) = (&mut self.queue, &mut self.registry);
                self.transfers.piece_ended(queue, registry, index, operation, outcome)
            }
        }
    }

    /// # Safety
    /// As for [`Transfers::copy`].
    unsafe fn copy(
        &mut self,
        kind: (Direction, Shape),
        memory: &[Span],
        targets: &[RemoteSlice],
        token: Token,
    ) -> Result<Posted, BtlError> {
        let Self { transfers, queue, registry, .. } = self;
        // SAFETY: the caller's promise.
        unsafe { transfers.copy(queue, registry, kind, memory, targets, token) }?;
        Ok(Posted::Pending)
    }

    /// The next event among the operations that are known to be over.
    fn next_event(&mut self) -> Option<Event> {
        if self.later_event.is_some() {
            return self.later_event.take();
        }
        loop {
            self.inbox.reclaim(&mut self.queue, &self.registry);
            let ended = self.queue.next_ended()?;
            if let Some(event) = self.handle(ended) {
                return Some(event);
            }
        }
    }
}

// SAFETY: a message's buffer is posted again only by the next `poll` or `arm`. A transfer's event comes
// after the completion of its last piece, and `drop` closes the endpoints.
unsafe impl Btl for Transport {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn address(&self) -> &[u8] {
        &self.published
    }

    fn add_peer(&mut self, address: &[u8]) -> Result<PeerId, BtlError> {
        let peer = (self.address.peer(address).map_err(|why| BtlError::Unsupported(why.into())))
            .and_then(|peer| self.queue.add_peer(&peer.names))
            .map_err(|error| {
                in_context(format_args!("{} cannot reach a peer", self.description), error)
            })?;
        self.outbox.add_peer();
        self.itself = self.itself.or((address == self.published).then_some(peer));
        Ok(peer)
    }

    unsafe fn register(&mut self, memory: Span) -> Result<Registration, BtlError> {
        // SAFETY: the contracts are the same.
        unsafe { self.registry.register(self.queue.rails(), memory) }
    }

    fn deregister(&mut self, registration: Registration) {
        self.registry.deregister(registration);
    }

    fn reserve(&mut self, to: PeerId, len: usize) -> Result<Option<&mut [u8]>, BtlError> {
        self.outbox.reserve(&self.queue, &mut self.registry, to, len)
    }

    fn send(&mut self, to: PeerId) -> Result<(), BtlError> {
        // SAFETY: it has no tail.
        unsafe { self.outbox.send(&mut self.queue, &self.registry, to, None) }
    }

    fn gathers(&self) -> bool {
        self.gathers
    }

    unsafe fn send_with(&mut self, to: PeerId, tail: Span, token: Token) -> Result<(), BtlError> {
        // SAFETY: the caller's promise, and a transport that gathers registers no operands.
        unsafe { self.outbox.send(&mut self.queue, &self.registry, to, Some((tail, token))) }
    }

    unsafe fn write(
        &mut self,
        from: Span,
        to: RemoteSlice,
        token: Token,
    ) -> Result<Posted, BtlError> {
        // SAFETY: the contracts are the same.
        unsafe { self.copy((Direction::Write, Shape::Contiguous), &[from], &[to], token) }
    }

    unsafe fn read(
        &mut self,
        from: RemoteSlice,
        to: Span,
        token: Token,
    ) -> Result<Posted, BtlError> {
        // SAFETY: the contracts are the same.
        unsafe { self.copy((Direction::Read, Shape::Contiguous), &[to], &[from], token) }
    }

    fn offload(&self) -> Option<Offload> {
        self.transfers.is_offloaded().then_some(OFFLOAD)
    }

    unsafe fn write_vector(
        &mut self,
        from: &[Span],
        to: &[RemoteSlice],
        token: Token,
    ) -> Result<Posted, BtlError> {
        // SAFETY: a vector is copied at once.
        unsafe { self.copy((Direction::Write, Shape::Vector), from, to, token) }
    }

    unsafe fn read_vector(
        &mut self,
        from: &[RemoteSlice],
        to: &[Span],
        token: Token,
    ) -> Result<Posted, BtlError> {
        // SAFETY: the contracts are the same.
        unsafe { self.copy((Direction::Read, Shape::Vector), to, from, token) }
    }

    fn device_rdma(&mut self) -> Result<&mut dyn DeviceRdma, BtlError> {
        self.no_device.clone().map_or(Ok(self), Err)
    }

    fn atomic_limit(&self, kind: AtomicKind, element: Element) -> usize {
        if self.atomics { self.transfers.atomic_limit(&self.queue, kind, element) } else { 0 }
    }

    fn orders_atomics(&self) -> bool {
        self.orders_atomics
    }

    unsafe fn atomic(&mut self, atomic: Atomic<'_>, token: Token) -> Result<Posted, BtlError> {
        if !self.atomics {
            return Err(BtlError::Unsupported(format!("{} has no atomics", self.description)));
        }
        // SAFETY: the contracts are the same.
        unsafe { self.transfers.atomic(&mut self.queue, &mut self.registry, atomic, token) }?;
        Ok(Posted::Pending)
    }

    fn poll(&mut self) -> Option<Event> {
        let event = self.next_event().or_else(|| {
            self.registry.expire_device_buffers();
            self.queue.progress();
            self.next_event()
        });
        // Setting a timer can be slow, so it is done after the last event, when replies have been sent.
        if std::mem::replace(&mut self.had_event, event.is_some()) && event.is_none() {
            self.wait_object.extend_back_off();
        }
        event
    }

    fn is_drained(&self) -> bool {
        self.outbox.is_empty() && self.transfers.is_empty()
    }

    fn retries(&self) -> u64 {
        self.queue.retries() + self.outbox.refusals()
    }

    fn arm(&mut self) -> Armed {
        self.registry.forget_released();
        self.inbox.reclaim(&mut self.queue, &self.registry);
        if self.later_event.is_some()
            || self.queue.has_ended()
            || self.queue.bulk.as_ref().is_some_and(Bulk::needs_polling)
        {
            return Armed::No;
        }
        // A connection that cannot be accepted keeps the wait descriptor readable, and each sleep would
        // end at once. Timed polling serves the other peers until there is a descriptor for it.
        let lacks_descriptors = self.queue.rails_mut().iter_mut().any(Rail::lacks_descriptors);
        self.wait_object.ignore_traffic(lacks_descriptors);
        if lacks_descriptors {
            return Armed::Briefly;
        }
        let mut needs_polling = self.registry.expire_device_buffers() || self.queue.has_backlog();
        if self.wait_object.wakeup() == Wakeup::Traffic {
            for rail in self.queue.rails_mut() {
                match rail.try_wait() {
                    Some(true) => {}
                    Some(false) => return Armed::No,
                    None => needs_polling = true,
                }
            }
        }
        if needs_polling { Armed::Briefly } else { Armed::Yes }
    }

    fn wait_object(&self) -> Arc<dyn WaitObject> {
        self.wait_object.clone()
    }
}

impl DeviceRdma for Transport {
    unsafe fn register_window(
        &mut self,
        memory: Span,
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<Registration, BtlError> {
        // SAFETY: the contracts are the same.
        unsafe { self.registry.register_device(self.queue.rails(), memory, pages, dma_buf) }
    }

    fn register_buffer(
        &mut self,
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<DeviceKey, BtlError> {
        self.registry.register_device_buffer(self.queue.rails(), pages, dma_buf)
    }

    fn find_buffer(&mut self, pages: DevicePages) -> Option<Result<DeviceKey, BtlError>> {
        self.registry.find_device_buffer(pages)
    }

    unsafe fn transfer(
        &mut self,
        is_write: bool,
        local: (Span, &DeviceKey),
        remote: RemoteSlice,
        token: Token,
    ) -> Result<Posted, BtlError> {
        let Self { transfers, queue, registry, itself, .. } = self;
        let itself =
            itself.ok_or_else(|| BtlError::Unsupported("it is not its own peer".into()))?;
        let direction = if is_write { Direction::Write } else { Direction::Read };
        // SAFETY: the contracts are the same.
        unsafe {
            transfers.copy_device(queue, registry, (direction, itself), local, remote, token)
        };
        Ok(Posted::Pending)
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        for rail in self.queue.rails_mut() {
            (0..self.last_polls).for_each(|_| rail.poll(drop));
            // SAFETY: the rails are dropped next.
            unsafe { rail.shut_down() };
        }
    }
}

/// Says what was being done when an error happened, and keeps its kind.
fn in_context(context: std::fmt::Arguments<'_>, error: BtlError) -> BtlError {
    match error {
        BtlError::Unsupported(why) => BtlError::Unsupported(format!("{context}: {why}")),
        BtlError::Unregistered(why) => BtlError::Unregistered(format!("{context}: {why}")),
        BtlError::Failed(why) => BtlError::Failed(format!("{context}: {why}")),
    }
}
