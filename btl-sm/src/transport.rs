//! The BTL: a ring for messages, and cross-memory attach for transfers.

use std::{
    collections::VecDeque,
    ptr::NonNull,
    slice,
    sync::{
        Arc,
        atomic::{
            AtomicU32,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    btl::{
        Armed, Btl, BtlError, Capabilities, Driver, Event, Key, Offers, PeerId, Posted, Reach,
        Registration, RemoteSlice, Token, WaitObject, Wakeup,
    },
    memory::{Allocation, Share, SharedMemory, Span},
};

use crate::{
    Heap, Sharing,
    cma::{self, Probe, ProbeTarget, Process},
    doorbell::Doorbell,
    ring::{CELL, Claim, MAX_MESSAGE, Receiver, Ring, Sender},
    silence::Silence,
};

/// Names the layout of [`Mailbox`] and [`Address`], so that only builds that agree on it connect.
const OFFER: &str = "ring-5";

/// A ring of 256 KiB keeps both ends busy, and fits beside the data in a core's own cache.
const SLOTS: usize = 512;

/// From this size on, one copy by the kernel beats two through the ring, by 2x unless the cores share a cache.
const RDMA_THRESHOLD: usize = 8 << 10;

/// The kernel copies this much in about 40 microseconds, during which the caller serves no peer.
const RDMA_STEP: usize = 256 << 10;

/// A rank that waits in MPI polls at least this often.
const POLL_PATIENCE: Duration = Duration::from_micros(3);

/// How many known peers are checked for having closed whenever one is added. With more than one, closed
/// peers stay a small share of all, while adding a peer costs the same however many there are.
const CHECKS_PER_NEW_PEER: usize = 4;

/// The settings of the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Whether to use cross-memory attach where the system allows it.
    pub cma: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { cma: true }
    }
}

/// The shared-memory BTL, before it is opened.
pub struct SmDriver {
    heap: Arc<Heap>,
    config: Config,
}

impl SmDriver {
    /// A driver whose ring will lie in `heap`.
    pub fn new(heap: Arc<Heap>, config: Config) -> Self {
        Self { heap, config }
    }
}

impl Driver for SmDriver {
    fn name(&self) -> &'static str {
        "sm"
    }

    fn reach(&self) -> Reach {
        Reach::Host
    }

    fn offers(&mut self) -> Offers {
        Offers { usable: vec![OFFER.into()], refused: Vec::new() }
    }

    fn open(&mut self, choice: &str) -> Result<Box<dyn Btl>, BtlError> {
        if choice != OFFER {
            return Err(BtlError::Failed(format!("sm offers {OFFER}, not {choice}")));
        }
        let (inbox, share) = MappedMailbox::create(&self.heap)?;
        let probe_target = ProbeTarget::new();
        let cma = if self.config.cma {
            probe_target.probe().run().map(drop)
        } else {
            Err(BtlError::Unsupported("cross-memory attach is switched off".into()))
        };
        if let Err(reason) = &cma {
            tracing::info!("sm moves all data through its ring: {reason}");
        }
        let address = Address { mailbox: bytemuck::cast(share.0), probe: probe_target.probe() };
        Ok(Box::new(Sm {
            inbox,
            receiver: Some(Receiver::default()),
            peers: Peers::default(),
            reserved: None,
            retries: 0,
            address,
            cma,
            has_neighbour: false,
            has_private_memory: false,
            _probe_target: probe_target,
        }))
    }
}

/// What a BTL shares with those that send to it.
#[repr(C)]
struct Mailbox {
    doorbell: Doorbell,
    /// Set when its BTL is dropped, so that peers can unmap it.
    is_closed: AtomicU32,
    /// See [`Btl::is_away`].
    is_away: AtomicU32,
    /// Set by a peer, and cleared by the next poll. See [`Btl::is_polling`].
    is_asked: AtomicU32,
    /// Set once its process has let peers attach.
    admits_peers: AtomicU32,
    ring: Ring<SLOTS>,
}

/// The mailbox of this process or of a peer, with the heap that keeps it mapped.
#[derive(Clone)]
struct MappedMailbox {
    mailbox: NonNull<Mailbox>,
    heap: Arc<Heap>,
    _mapping: Option<Arc<Allocation>>,
}

// SAFETY: it is a shared reference to a `Mailbox`, which is `Sync`.
unsafe impl Send for MappedMailbox {}
// SAFETY: as for `Send`.
unsafe impl Sync for MappedMailbox {}

impl MappedMailbox {
    /// The memory is never freed: a late message from a peer must not land in its next user's data.
    fn create(heap: &Arc<Heap>) -> Result<(Self, Share), BtlError> {
        let start = heap.alloc(size_of::<Mailbox>(), align_of::<Mailbox>(), Sharing::Shared)?;
        let mailbox = start.cast::<Mailbox>();
        // SAFETY: the memory is new, and has a mailbox's size and alignment.
        unsafe {
            (&raw mut (*mailbox.as_ptr()).doorbell).write(Doorbell::new());
            (&raw mut (*mailbox.as_ptr()).is_closed).write(AtomicU32::new(0));
            (&raw mut (*mailbox.as_ptr()).is_away).write(AtomicU32::new(0));
            (&raw mut (*mailbox.as_ptr()).is_asked).write(AtomicU32::new(0));
            (&raw mut (*mailbox.as_ptr()).admits_peers).write(AtomicU32::new(0));
            Ring::init(&raw mut (*mailbox.as_ptr()).ring);
        }
        let share = heap.export(Span::new(start.as_ptr(), size_of::<Mailbox>()));
        Ok((
            Self { mailbox, heap: heap.clone(), _mapping: None },
            share.expect("a heap exports its own memory"),
        ))
    }

    fn attach(heap: &Arc<Heap>, share: &Share) -> Result<Self, BtlError> {
        let mapping = heap.attach(share, size_of::<Mailbox>())?;
        let start = mapping.span().start();
        let mailbox = NonNull::new(start.cast::<Mailbox>()).filter(|mailbox| mailbox.is_aligned());
        let mailbox =
            mailbox.ok_or_else(|| BtlError::Failed("a peer's ring is misaligned".into()))?;
        Ok(Self { mailbox, heap: heap.clone(), _mapping: Some(mapping.into()) })
    }

    #[inline]
    fn get(&self) -> &Mailbox {
        // SAFETY: `heap` keeps it mapped, any bytes are a valid mailbox, and all of them are in cells.
        unsafe { self.mailbox.as_ref() }
    }

    #[inline]
    fn ring(&self) -> &Ring<SLOTS> {
        &self.get().ring
    }
}

impl WaitObject for MappedMailbox {
    fn wakeup(&self) -> Wakeup {
        Wakeup::Doorbell
    }

    fn may_have_events(&self) -> bool {
        let Mailbox { is_away, is_asked, .. } = self.get();
        if is_away.load(Relaxed) | is_asked.load(Relaxed) != 0 {
            is_away.store(0, Relaxed);
            is_asked.store(0, Relaxed);
        }
        self.ring().may_have_message()
    }

    fn sleep(&self, timeout: Duration) {
        if self.get().doorbell.sleep(timeout) {
            self.get().is_away.store(1, Relaxed);
        }
    }

    fn wake(&self) {
        self.get().doorbell.wake();
    }
}

/// What a BTL tells its peers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Address {
    mailbox: [u64; 6],
    probe: Probe,
}

struct Peer {
    mailbox: MappedMailbox,
    sender: Sender,
    /// The way to its private memory, or why there is none.
    process: Result<Process, BtlError>,
    /// A probe that failed before the peer admitted us.
    early_probe: Option<Probe>,
    silence: Silence,
}

impl Peer {
    fn process(&mut self) -> &Result<Process, BtlError> {
        let admits_peers = &self.mailbox.get().admits_peers;
        if let Some(probe) = self.early_probe.take_if(|_| admits_peers.load(Acquire) != 0) {
            self.process = probe.run().inspect_err(|why| tracing::info!("sm uses its ring: {why}"));
        }
        &self.process
    }

    /// Only a process id that the probe has confirmed counts, since the peer may be in another PID namespace.
    fn is_gone(&self) -> bool {
        self.mailbox.get().is_closed.load(Relaxed) != 0
            || self.process.as_ref().is_ok_and(|process| process.has_ended())
    }
}

/// The peers of one BTL. A mapped mailbox keeps its owner's memory alive, so those of peers that have
/// closed or ended are unmapped as new peers come.
#[derive(Default)]
struct Peers {
    /// By [`PeerId`]. `None` for one that is gone.
    by_id: Vec<Option<Peer>>,
    /// The indices of those that are still mapped, in the order of their next check.
    mapped: VecDeque<usize>,
}

impl Peers {
    fn add(&mut self, peer: Peer) -> PeerId {
        for _ in 0..CHECKS_PER_NEW_PEER.min(self.mapped.len()) {
            let Some(index) = self.mapped.pop_front() else { break };
            if self.by_id[index].take_if(|peer| peer.is_gone()).is_none() {
                self.mapped.push_back(index);
            }
        }
        let index = self.by_id.len();
        self.by_id.push(Some(peer));
        self.mapped.push_back(index);
        PeerId(index as u32)
    }

    #[inline]
    fn get(&mut self, id: PeerId) -> Result<&mut Peer, BtlError> {
        match self.by_id.get_mut(id.0 as usize) {
            Some(Some(peer)) => Ok(peer),
            entry => Err(no_such_peer(id, entry.is_some())),
        }
    }
}

#[cold]
fn no_such_peer(id: PeerId, was_known: bool) -> BtlError {
    let state = if was_known { "has closed or ended" } else { "is unknown" };
    BtlError::Failed(format!("sm's peer {} {state}", id.0))
}

struct Sm {
    inbox: MappedMailbox,
    /// Gone once the ring was found damaged.
    receiver: Option<Receiver>,
    peers: Peers,
    reserved: Option<(PeerId, Claim)>,
    retries: u64,
    address: Address,
    cma: Result<(), BtlError>,
    has_neighbour: bool,
    /// Whether it has registered memory that peers cannot map.
    has_private_memory: bool,
    _probe_target: ProbeTarget,
}

impl Sm {
    /// The process behind a transfer, once its operands are seen to fit each other.
    fn process(&mut self, local: Span, remote: RemoteSlice) -> Result<Process, BtlError> {
        if local.len() != remote.len() {
            return Err(BtlError::Failed(format!(
                "a transfer of {} to {} bytes",
                local.len(),
                remote.len()
            )));
        }
        self.peers.get(remote.peer())?.process().clone()
    }

    /// Any process of the user may then trace this one, so it waits until a neighbour has something to attach to.
    fn admit_peers_if_needed(&self) {
        let admits_peers = &self.inbox.get().admits_peers;
        let is_needed = self.cma.is_ok() && self.has_neighbour && self.has_private_memory;
        if is_needed && admits_peers.load(Relaxed) == 0 {
            cma::admit_peers();
            admits_peers.store(1, Release);
        }
    }
}

impl Drop for Sm {
    fn drop(&mut self) {
        // A panic between `reserve` and `send` leaves a claim, whose room the peer should get back.
        if let Some((to, claim)) = self.reserved.take()
            && let Ok(peer) = self.peers.get(to)
        {
            claim.cancel(peer.mailbox.ring());
        }
        self.inbox.get().is_closed.store(1, Relaxed);
    }
}

// SAFETY: senders keep off a message until it is released, which only `poll` and `arm` do. A transfer
// touches only its operands, and is over when its call returns.
unsafe impl Btl for Sm {
    fn capabilities(&self) -> Capabilities {
        let rdma_threshold = if self.cma.is_ok() { RDMA_THRESHOLD } else { usize::MAX };
        Capabilities {
            max_message: MAX_MESSAGE,
            max_in_flight: SLOTS * CELL,
            rdma_threshold,
            read_threshold: rdma_threshold,
            rdma_step: RDMA_STEP,
        }
    }

    fn address(&self) -> &[u8] {
        bytemuck::bytes_of(&self.address)
    }

    fn add_peer(&mut self, address: &[u8]) -> Result<PeerId, BtlError> {
        let address: Address = bytemuck::try_pod_read_unaligned(address)
            .map_err(|_| BtlError::Failed(format!("no sm address has {} bytes", address.len())))?;
        // Mapping touches no memory. Done now, its failure fails a constructor and not an operation.
        let share = Share(bytemuck::cast(address.mailbox));
        let mailbox = MappedMailbox::attach(&self.inbox.heap, &share)?;
        self.has_neighbour |= !address.probe.is_of_this_process();
        self.admit_peers_if_needed();
        let process = self.cma.clone().and_then(|()| address.probe.run());
        let early_probe = (self.cma.is_ok() && process.is_err()).then_some(address.probe);
        Ok(self.peers.add(Peer {
            mailbox,
            sender: Sender::default(),
            process,
            early_probe,
            silence: Silence::default(),
        }))
    }

    unsafe fn register(&mut self, memory: Span) -> Result<Registration, BtlError> {
        if !self.has_private_memory && !self.inbox.heap.is_shareable(memory) {
            self.has_private_memory = true;
            self.admit_peers_if_needed();
        }
        let base = memory.start().expose_provenance() as u64;
        Ok(Registration { id: 0, base, len: memory.len() as u64, key: Key::default() })
    }

    fn deregister(&mut self, _registration: Registration) {}

    fn reserve(&mut self, to: PeerId, len: usize) -> Result<Option<&mut [u8]>, BtlError> {
        if self.reserved.is_some() {
            return Err(BtlError::Failed("the last message was reserved but not sent".into()));
        }
        if !(1..=MAX_MESSAGE).contains(&len) {
            return Err(BtlError::Failed(format!(
                "a message has 1 to {MAX_MESSAGE} bytes, not {len}"
            )));
        }
        let peer = self.peers.get(to)?;
        let Some((claim, room)) = peer.sender.claim(peer.mailbox.ring(), len) else {
            self.retries += 1;
            return Ok(None);
        };
        self.reserved = Some((to, claim));
        // SAFETY: the bytes are mapped, and this sender's alone until `send`, which ends the borrow.
        Ok(Some(unsafe { slice::from_raw_parts_mut(room.start(), room.len()) }))
    }

    fn send(&mut self, to: PeerId) -> Result<(), BtlError> {
        let Some((_, claim)) = self.reserved.take_if(|(peer, _)| *peer == to) else {
            return Err(BtlError::Failed(format!("no message is reserved for peer {}", to.0)));
        };
        claim.send(self.peers.get(to)?.mailbox.ring());
        Ok(())
    }

    unsafe fn write(&mut self, from: Span, to: RemoteSlice, _: Token) -> Result<Posted, BtlError> {
        // SAFETY: a remote slice lies in memory that its owner registered.
        unsafe { self.process(from, to)?.write(from, to.address()) }.map(|()| Posted::Done)
    }

    unsafe fn read(&mut self, from: RemoteSlice, to: Span, _: Token) -> Result<Posted, BtlError> {
        // SAFETY: the caller lends `to` for writing.
        unsafe { self.process(to, from)?.read(from.address(), to) }.map(|()| Posted::Done)
    }

    fn poll(&mut self) -> Option<Event> {
        match self.receiver.as_mut()?.receive(self.inbox.ring()) {
            Ok(message) => message.map(Event::Message),
            Err(damage) => {
                self.receiver = None;
                let cause = format!("the message ring was overwritten: {damage}");
                Some(Event::Failed(None, BtlError::Failed(cause)))
            }
        }
    }

    fn is_drained(&self) -> bool {
        true
    }

    fn retries(&self) -> u64 {
        self.retries
    }

    fn ring_doorbell(&mut self, peer: PeerId) {
        if let Ok(peer) = self.peers.get(peer) {
            if peer.mailbox.get().doorbell.ring() {
                peer.silence.note_wake_up();
            }
            // It may turn out to be away, which counts only if it can be attached to.
            peer.process();
        }
    }

    fn is_away(&mut self, peer: PeerId) -> bool {
        self.peers.get(peer).is_ok_and(|peer| {
            let is_suspect = peer.silence.count_copy();
            peer.process.is_ok() && (is_suspect || peer.mailbox.get().is_away.load(Relaxed) != 0)
        })
    }

    fn is_polling(&mut self, peer: PeerId) -> bool {
        let Ok(peer) = self.peers.get(peer) else { return false };
        let (is_asked, began) = (&peer.mailbox.get().is_asked, Instant::now());
        is_asked.store(1, Relaxed);
        while is_asked.load(Relaxed) != 0 && began.elapsed() < POLL_PATIENCE {}
        is_asked.load(Relaxed) == 0
    }

    fn arm(&mut self) -> Armed {
        let Some(receiver) = &mut self.receiver else { return Armed::Yes };
        receiver.release(self.inbox.ring());
        self.inbox.get().doorbell.arm();
        if receiver.is_idle(self.inbox.ring()) { Armed::Yes } else { Armed::No }
    }

    fn wait_object(&self) -> Arc<dyn WaitObject> {
        Arc::new(self.inbox.clone())
    }
}
