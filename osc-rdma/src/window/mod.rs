//! A window: the calls of MPI one-sided communication.
//!
//! An operation is checked against its epoch and its target's range, planned, and then either applied
//! in place or handed to the exchange. The mapped path takes no lock of this process and makes no call
//! but the copy or reduction.

mod access;
mod active;
mod epoch;
mod fabric_atomic;
mod flush;
mod notify;
mod passive;
mod relay;
mod setup;
mod shortcut;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32},
};

pub use access::Target;

pub use passive::LockKind;

use self::{
    epoch::Epochs,
    setup::{Storage, Wiring},
};
use crate::{
    Collective, Engine, Error, Result,
    engine::{Cause, Wait},
    exchange::{Depth, Dialogue, Exchange, Lanes},
    memory::Span,
    peer::{Peer, Roster},
    plan::FabricAtomics,
    statistics::MAPPED,
};

/// The memory that a rank gives to a new window.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Memory {
    /// The caller's own, as in `MPI_Win_create`.
    Given(Span),
    /// New memory, aligned to a power of two.
    Allocate { len: usize, align: usize },
    /// New memory that all ranks map. The parts follow each other if any rank wants them to.
    Shared { len: usize, align: usize, contiguous: bool },
    /// Whatever is attached later.
    Dynamic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flavor {
    Created,
    Allocated,
    Shared,
    Dynamic,
}

/// What the user promises or asks of a window.
#[derive(Clone, Copy, Debug)]
pub struct Hints {
    /// No passive-target epoch will be used.
    pub no_locks: bool,
    /// Accumulates cover one element each, so the fabric may serve them if all ranks say so.
    pub single_intrinsic: bool,
    /// The most regions that may be attached at once.
    pub max_attach: usize,
}

impl Default for Hints {
    fn default() -> Self {
        Self { no_locks: false, single_intrinsic: false, max_attach: usize::MAX }
    }
}

/// One rank's handle on a window.
///
/// End it with [`close`](Self::close), then drop it. Dropping alone involves no other rank, and is right
/// only once none of them uses the window any more.
pub struct Window {
    roster: Arc<Roster>,
    epochs: Epochs,
    /// Whether a mapped write may still sit in this core's store buffer.
    unfenced: AtomicBool,
    /// Counts the calls with which a program may be polling.
    ticks: AtomicU32,
    threaded: bool,
    flavor: Flavor,
    no_locks: bool,
    rank: usize,
    fabric_atomics: FabricAtomics,
    // The order of these two is the order of teardown: deregister, then unmap.
    wiring: Wiring,
    storage: Storage,
}

impl Window {
    /// Creates a window together with the other ranks. It fails on all of them or on none.
    ///
    /// # Safety
    /// [`Memory::Given`] must stay readable and writable until the window is dropped. Unless the runtime
    /// [is threaded](crate::Runtime::is_threaded), calls on the window must not overlap.
    pub unsafe fn new(
        engine: &Arc<Engine>,
        ranks: &dyn Collective,
        memory: Memory,
        disp_unit: usize,
        hints: Hints,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the memory for as long as the window, which holds the wiring.
        let (storage, wiring) = unsafe { setup::create(engine, ranks, memory, disp_unit, hints) }?;
        Ok(Self {
            roster: wiring.roster.clone(),
            epochs: Epochs::default(),
            unfenced: AtomicBool::new(false),
            ticks: AtomicU32::new(0),
            threaded: engine.runtime.is_threaded(),
            flavor: memory.flavor(),
            no_locks: hints.no_locks,
            rank: ranks.rank(),
            fabric_atomics: wiring.fabric_atomics,
            wiring,
            storage,
        })
    }

    /// Waits until no rank uses the window any more. Fails, and leaves it usable, inside an epoch.
    pub fn close(&self) -> Result<()> {
        self.epochs.check_closed("Win_free")?;
        self.reach_all(Depth::Remote)?;
        self.barrier(0)
    }

    /// This rank's memory. It is empty in a dynamic window.
    pub fn memory(&self) -> Span {
        self.storage.memory
    }

    /// A rank's memory and displacement unit, or an empty span if it cannot be reached by loads and
    /// stores. With no rank named, the first that is not empty.
    pub fn shared_query(&self, rank: Option<usize>) -> Result<(Span, usize)> {
        let first = || (0..self.roster.peers.len()).find(|&rank| !self.view(rank).is_empty());
        let rank = rank.or_else(first).unwrap_or(0);
        let unit = self.peer(rank)?.disp_unit as usize;
        Ok((self.view(rank), unit))
    }

    fn view(&self, rank: usize) -> Span {
        let peer = &self.roster.peers[rank];
        match (self.storage.views.get(rank), peer.mapping()) {
            (Some(&view), _) => view,
            _ if rank == self.rank => self.storage.memory,
            (_, Some((_, start))) if peer.size > 0 => Span::new(start.as_ptr(), peer.size as usize),
            _ => Span::EMPTY,
        }
    }

    /// Exposes more memory in a dynamic window. Peers may use it as soon as this returns.
    ///
    /// # Safety
    /// `memory` must stay readable and writable until it is detached or the window is dropped.
    pub unsafe fn attach(&self, memory: Span) -> Result<()> {
        self.engine().with(|exchange| exchange.attached(self.wiring.site)?.attach(memory))
    }

    /// Withdraws the region that was attached at `start`. No access touches it after this returns.
    pub fn detach(&self, start: *const u8) -> Result<()> {
        self.engine().with(|exchange| {
            exchange.attached(self.wiring.site)?.detach(start.addr())?;
            exchange.recall_loans(self.wiring.site);
            Ok(())
        })
    }

    /// How operations reach a rank: `"mapped"`, or the name of a BTL.
    pub fn path(&self, rank: usize) -> Result<&'static str> {
        let peer = self.peer(rank)?;
        Ok(if peer.mapping().is_some() { MAPPED } else { self.wiring.registry(peer).name })
    }

    #[inline(always)]
    fn engine(&self) -> &Engine {
        &self.wiring.engine
    }

    #[inline(always)]
    fn peer(&self, rank: usize) -> Result<&Peer> {
        match self.roster.peers.get(rank) {
            Some(peer) => Ok(peer),
            None => {
                Err(Error::NoSuchRank { rank: rank.cast_signed(), ranks: self.roster.peers.len() })
            }
        }
    }

    /// Takes one step in the conversation with a rank.
    #[inline(always)]
    fn talk<T>(&self, rank: usize, step: impl FnOnce(&mut Dialogue<'_>) -> T) -> T {
        self.engine().with(|exchange| step(&mut self.dialogue(exchange, rank)))
    }

    #[inline(always)]
    fn dialogue<'a>(&self, exchange: &'a mut Exchange, rank: usize) -> Dialogue<'a> {
        exchange.dialogue(self.wiring.site, rank, &self.roster.peers[rank])
    }

    /// A wait for something that the peer's BTL will bring.
    #[inline(always)]
    fn wait_on(&self, rank: usize, cause: fn(usize) -> Cause) -> Wait {
        let (peer, cause) = (&self.roster.peers[rank], cause(rank));
        // Atomics go through the fabric even to a peer that another BTL serves.
        let by_fabric = self.fabric_atomics.elements != 0;
        let lanes = if by_fabric {
            self.wiring.lanes
        } else {
            Lanes::only(self.wiring.registry(peer).lane)
        };
        Wait { site: self.wiring.site, cause, lanes }
    }

    /// Waits for a change in a control block.
    #[inline(always)]
    fn spin_until(&self, cause: Cause, is_over: impl FnMut() -> bool) -> Result<()> {
        self.engine().spin_until(
            Wait { site: self.wiring.site, cause, lanes: self.wiring.signal_lanes },
            is_over,
        )
    }
}

impl Memory {
    fn flavor(self) -> Flavor {
        match self {
            Self::Given(_) => Flavor::Created,
            Self::Allocate { .. } => Flavor::Allocated,
            Self::Shared { .. } => Flavor::Shared,
            Self::Dynamic => Flavor::Dynamic,
        }
    }
}
