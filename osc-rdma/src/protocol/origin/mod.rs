//! A window's way to its peers: it starts checked operations, flushes, signals and locks.
//!
//! A mapped operation or control block is worked on directly. All else is a step under the worker's lock.

mod device_buffers;
mod flush;
mod locks;
mod regions;
mod rows;
mod signals;
mod start;
mod unflushed;
mod wait;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub(crate) use self::unflushed::Except;
use super::{
    select::Protocol,
    state::{Context, WindowState},
    target::Dispatcher,
};
use crate::{
    btl::Reach,
    completion::Unflushed,
    control::Control,
    device_rdma::HeldBuffers,
    error::{Error, Result},
    locking::ROOT,
    memory::{
        Device, KnownHost, ListedRegions, OnDevice, SharedMemory, device::DeviceQueue,
        process_locks::ProcessLocks, region::Regions,
    },
    peers::{Peer, PeerArray, PeerTable},
    threads::{ThreadState, Threads},
    warnings::Warnings,
    wire::WindowId,
    worker::{Locked, interface::InterfaceSet, pool::Assignment},
};

/// What this rank gives to a window.
pub(crate) struct Exposed {
    /// See [`Hints::label`](crate::Hints::label).
    pub(crate) label: usize,
    pub(crate) regions: Regions,
    pub(crate) control: Control,
    pub(crate) range_locks: Arc<ProcessLocks>,
    pub(crate) device: Option<Arc<dyn Device>>,
    pub(crate) shared_memory: Option<Arc<dyn SharedMemory>>,
    pub(crate) warnings: Arc<Warnings>,
}

/// How an operation is started.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    /// The call returns at once. Any other waits until its data is sent or posted, which bounds the queue.
    pub(crate) is_request: bool,
    /// Its datatypes list the rows of an indexed call.
    pub(crate) is_indexed: bool,
    /// Where its buffers are, if they need not be looked up.
    pub(crate) on_device: Option<OnDevice>,
}

pub(crate) struct Origin {
    pub(crate) table: Arc<PeerTable>,
    /// The table's array of peers, kept here too to save a load in each operation and flush.
    peers: PeerArray,
    worker: Assignment<Dispatcher>,
    /// The window's slot in the worker, and its name.
    slot: usize,
    id: WindowId,
    /// The control block with the lock on the whole window, if it is mapped.
    root: Option<Control>,
    /// Whether no peer needs this rank's CPU, as far as this rank can tell.
    is_all_mapped: bool,
    /// Whether also its calls take turns, and a progress thread serves other windows.
    flushes_at_once: AtomicBool,
    /// The interfaces that the window uses, and those on which signals come: none if all peers raise
    /// them directly.
    interfaces: InterfaceSet,
    signal_interfaces: InterfaceSet,
    device: Option<Arc<dyn Device>>,
    held_buffers: HeldBuffers,
    known_host: Arc<KnownHost>,
    warnings: Arc<Warnings>,
    label: usize,
    is_dynamic: bool,
    /// The state of the calling thread is one of `threads` if calls may overlap, and else `serial`.
    is_threaded: AtomicBool,
    threads: Arc<Threads>,
    serial: Arc<ThreadState>,
    /// Whether a mapped write may still sit in this core's store buffer. Among threads it stays true.
    is_unfenced: AtomicBool,
    unflushed: Arc<Unflushed>,
}

impl Origin {
    /// Starts to serve a window.
    ///
    /// # Safety
    /// All that is exposed, and all that `table` has mapped, must outlive the result.
    pub(crate) unsafe fn new(
        worker: Assignment<Dispatcher>,
        table: PeerTable,
        Exposed { label, regions, control, range_locks, device, shared_memory, warnings }: Exposed,
        (threads, unflushed): (&Arc<Threads>, &Arc<Unflushed>),
    ) -> Result<Self> {
        let (table, is_dynamic) = (Arc::new(table), regions.is_dynamic());
        let is_threaded = worker.pool.runtime().is_threaded();
        let (peers, active, borrowers) = Default::default();
        let listed = shared_memory
            .filter(|_| is_dynamic && table.btls[0].reach == Reach::Host)
            .map(|memory| ListedRegions::new(control, memory, table.neighbours.len() > 1).into());
        let state = WindowState {
            table: table.clone(),
            device: device.clone().map(DeviceQueue::new),
            unflushed: unflushed.clone(),
            worker: worker.index,
            failure: None,
            stall_after: worker.pool.config.stall_after,
            orders_accumulates: true,
            region_keys: None,
            listed,
            warnings: warnings.clone(),
            regions,
            control,
            range_locks,
            peers,
            active,
            borrowers,
        };
        let slot =
            worker.with(|Locked { network, handler }| Ok(handler.add_window(network, state)))?;
        let interfaces = table.btls.iter().map(|btl| btl.interface).collect();
        let maps_every_control = table.maps_every_control();
        let is_mapped = |rank| table.peer(rank).memory.is_some();
        let is_all_mapped = maps_every_control && (0..table.ranks()).all(is_mapped);
        let flushes_at_once = is_all_mapped && !is_threaded && worker.pool.has_progress_threads();
        Ok(Self {
            id: table.id(),
            root: table.peer(ROOT).control,
            is_all_mapped,
            flushes_at_once: flushes_at_once.into(),
            signal_interfaces: if maps_every_control { InterfaceSet::NONE } else { interfaces },
            is_threaded: is_threaded.into(),
            threads: threads.clone(),
            held_buffers: HeldBuffers::default(),
            known_host: KnownHost::of(device.as_deref()),
            serial: threads.serial.clone(),
            is_unfenced: is_threaded.into(),
            unflushed: unflushed.clone(),
            peers: table.peers.array.clone(),
            table,
            worker,
            slot,
            interfaces,
            device,
            warnings,
            label,
            is_dynamic,
        })
    }

    #[inline]
    pub(crate) fn is_threaded(&self) -> bool {
        self.is_threaded.load(Relaxed)
    }

    pub(crate) fn admit_threads(&self) {
        self.flushes_at_once.store(false, Relaxed);
        self.is_unfenced.store(true, Relaxed);
        self.is_threaded.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    /// As [`Self::peer`], for those in the array, which all neighbours of most windows are.
    #[inline(always)]
    pub(crate) fn nearby(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)
    }

    #[inline(always)]
    pub(crate) fn find(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank).or_else(|| self.table.peers.get_paged(rank))
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Result<&Peer> {
        match self.find(rank) {
            Some(peer) => Ok(peer),
            None => Err(Error::NoSuchRank { rank: rank.cast_signed(), ranks: self.table.ranks() }),
        }
    }

    /// Whether a buffer could be in device memory now.
    #[inline]
    pub(crate) fn has_device(&self) -> bool {
        !self.known_host.covers_all()
    }

    /// Runs `start`, which starts one operation, and also returns the protocol that has carried it. That of a
    /// request which is still queued may yet decline.
    #[inline]
    pub(crate) fn with_protocol<T>(&self, start: impl FnOnce() -> T) -> (T, Protocol) {
        self.thread().note_protocol(Protocol::Mapped as u8);
        (start(), self.last_protocol())
    }

    #[inline]
    fn last_protocol(&self) -> Protocol {
        bytemuck::checked::cast(self.thread().last_protocol())
    }

    pub(crate) fn order_accumulates(&self, are_ordered: bool) -> Result<()> {
        self.worker.with(|locked| {
            locked.handler.windows[self.slot].orders_accumulates = are_ordered;
            Ok(())
        })
    }

    #[inline]
    fn thread(&self) -> &ThreadState {
        if self.is_threaded() { self.threads.current() } else { &self.serial }
    }

    #[inline(always)]
    fn context<'a>(&self, locked: &'a mut Locked<Dispatcher>, rank: usize) -> Context<'a> {
        let slot = locked.handler.peer_slot(self.slot, rank, self.table.peer(rank));
        locked.handler.context(&mut locked.network, slot)
    }

    /// Takes one step with a rank.
    fn step<T>(&self, rank: usize, step: impl FnOnce(&mut Context<'_>) -> T) -> Result<T> {
        self.worker.with(|locked| Ok(step(&mut self.context(locked, rank))))
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        // A worker that has stopped has dropped its windows already.
        _ = self.worker.with(|Locked { network, handler }| {
            handler.remove_window(network, self.slot);
            Ok(())
        });
    }
}
