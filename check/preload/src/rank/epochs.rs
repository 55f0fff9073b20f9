//! Windows, their epochs, and the assertions that open and close those.

use std::collections::BTreeMap;

use rsrdma_check::{Access, Bytes, Clock, Epoch, Kind, Slot, Stamp, Time, What};
use rsrdma_check_layer::WindowId;

use super::{Level, Rank};
use crate::{cell::Cell, thread::Thread};

/// One rank's part of a window.
#[derive(Clone, Copy)]
pub struct Part {
    /// Its address at that rank. It is zero in a dynamic window.
    pub base: u64,
    pub unit: u64,
    /// In `MPI_COMM_WORLD`.
    pub rank: u32,
}

struct Lock {
    kind: Kind,
    site: u32,
    start: Time,
}

#[derive(Default)]
pub struct Window {
    /// The site of its constructor.
    pub site: u32,
    pub parts: Vec<Part>,
    /// This rank's place among those.
    pub own: usize,
    pub is_shared: bool,
    /// How many collective calls it has had.
    pub collectives: u64,
    /// The ranks that have asserted `MPI_MODE_NOPUT` for the open active epoch.
    pub no_put: Vec<u32>,
    /// The site of a store to this rank's part since the last synchronisation call.
    pub last_store: Option<u32>,
    /// Whether its last synchronisation call was one that ends an active epoch.
    pub is_after_active_epoch: bool,
    /// The site that has freed its memory since then.
    pub freed_at: Option<u32>,
    /// The moments at which one thread has completed the operations of another.
    pub completed_for_others: Clock,
    /// By target. `None` is `MPI_Win_lock_all`.
    locks: BTreeMap<Option<usize>, Lock>,
    /// For each target of `MPI_Win_start`, the end of its exposure epoch.
    pub started: Option<BTreeMap<usize, Stamp>>,
    /// The origins of `MPI_Win_post`, and the actor that stands for the epoch.
    posted: Option<(Vec<usize>, Option<Slot>)>,
}

impl Window {
    pub fn new(site: u32, parts: Vec<Part>, own: usize, is_shared: bool) -> Self {
        Self { site, parts, own, is_shared, ..Self::default() }
    }

    /// The epoch that an operation on a target is in.
    pub fn epoch(&self, target: usize) -> Epoch {
        match () {
            () if self.locks.contains_key(&None) || self.locks.contains_key(&Some(target)) => {
                Epoch::Passive
            }
            () if self.started.is_some() => Epoch::Started,
            () => Epoch::Fence,
        }
    }

    /// The call that has opened an epoch that is still open, other than a fence's.
    fn open_call(&self) -> Option<&'static str> {
        let lock = self
            .locks
            .keys()
            .next()
            .map(|target| target.map_or("MPI_Win_lock_all", |_| "MPI_Win_lock"));
        lock.or(self.started.as_ref().map(|_| "MPI_Win_start"))
            .or(self.posted.as_ref().map(|_| "MPI_Win_post"))
    }

    /// The ranks in the job that a lock covers.
    pub fn ranks(&self, target: Option<usize>) -> Vec<u32> {
        let parts = target
            .map_or(&self.parts[..], |target| self.parts.get(target..=target).unwrap_or_default());
        parts.iter().map(|part| part.rank).collect()
    }
}

impl Rank {
    pub fn add_window(&mut self, id: WindowId, window: Window) {
        self.summary.counts.windows += u64::from(window.own == 0);
        self.findings.note_window(id, window.site, window.parts[window.own].base);
        self.windows.insert(id, window);
        self.sampling.note_novelty();
    }

    /// The call of an open epoch, because of which the engine will refuse a fence or the end of the window.
    pub fn open_call(&self, id: WindowId, counts_fence: bool) -> Option<&'static str> {
        self.windows[&id]
            .open_call()
            .or((counts_fence && self.has_pending(id)).then_some("MPI_Win_fence"))
    }

    /// Precedes `MPI_Win_free`, since a neighbour may reuse shared memory before that call has returned here.
    pub fn note_free(&mut self, id: WindowId) {
        self.findings.note_free(id);
    }

    pub fn remove_window(&mut self, id: WindowId) {
        self.end_operations(id, None, Stamp::NEVER, |_| Some(Stamp::NEVER));
        self.remove_regions(id);
        self.polled.retain(|&polled| polled != id);
        self.windows.remove(&id);
    }

    /// At `MPI_Finalize`, reports the windows that are left.
    pub fn remove_windows(&mut self) {
        for (id, site) in
            self.windows.iter().map(|(&id, window)| (id, window.site)).collect::<Vec<_>>()
        {
            let cause = match self.open_call(id, true) {
                Some(call) => format!("an epoch of {call} is still open at MPI_Finalize"),
                None => "the window is never freed".into(),
            };
            self.misuse(cause, site, None);
            self.remove_window(id);
        }
    }

    /// From now on, whatever an atomic call leaves in this rank's part counts as seen.
    pub fn note_polling(&mut self, id: WindowId) {
        /// A program polls one place at a time, and each window costs every later access a few loads.
        const MOST: usize = 2;
        if !self.polled.contains(&id) {
            self.polled.truncate(MOST - 1);
            self.polled.push_front(id);
            self.findings.note_polling(id);
        }
    }

    pub fn lock(
        &mut self,
        thread: &Thread,
        id: WindowId,
        target: Option<usize>,
        kind: Kind,
        site: u32,
    ) {
        let start = self.begin(thread);
        self.windows.entry(id).or_default().locks.insert(target, Lock { kind, site, start });
    }

    /// Ends a passive epoch, if there is one. Returns the kind of its lock, and the words that it has fetched.
    pub fn unlock(
        &mut self,
        thread: &Thread,
        id: WindowId,
        target: Option<usize>,
    ) -> Option<(Kind, Vec<Cell>)> {
        let Lock { kind, site, start } = self.windows.get_mut(&id)?.locks.remove(&target)?;
        let words = self.complete(thread, id, target, Level::Remote);
        // No memory has such an address.
        let (address, end) = (1 << 63 | id >> 2, self.now(thread).own.into());
        let bytes = Bytes::run(address..address + 1)?;
        let what =
            What { rank: self.own, site, kind, epoch: Epoch::Passive, window: Some(id), bytes };
        for owner in self.windows[&id].ranks(target) {
            self.deliver(owner, Access { what: what.clone(), start: start.clone(), end });
        }
        Some((kind, words))
    }

    /// Opens an exposure epoch, and gives the stamp that only its end will teach this rank.
    pub fn post(&mut self, thread: &Thread, id: WindowId, origins: &[usize]) -> Stamp {
        let now = self.now(thread);
        let slot = self.actors.start(&now.clock());
        self.windows.entry(id).or_default().posted = Some((origins.into(), slot));
        slot.map_or(now.own, |slot| self.actors.now(slot).own)
    }

    /// Ends an exposure epoch, and gives its origins' ranks in the job.
    pub fn end_exposure(&mut self, thread: &Thread, id: WindowId) -> Option<Vec<u32>> {
        let window = self.windows.get_mut(&id)?;
        let (origins, slot) = window.posted.take()?;
        let ranks = origins.into_iter().map(|origin| window.parts[origin].rank).collect();
        if let Some(clock) = slot.map(|slot| self.actors.end(slot)) {
            self.acquire(thread, &clock);
        }
        Some(ranks)
    }

    /// `MPI_Win_complete`, after which writes last until their targets' waits. Gives those ranks in the job.
    pub fn end_access(&mut self, thread: &Thread, id: WindowId) -> Option<Vec<u32>> {
        let (slot, window) = (self.slot_of(thread), self.windows.get_mut(&id)?);
        let targets = window.started.take()?;
        window.no_put.clear();
        let ranks = targets.keys().map(|&target| window.parts[target].rank).collect();
        let end = self.actors.tick(slot);
        self.end_operations(id, None, end, |target| {
            Some(targets.get(&target).copied().unwrap_or(end))
        });
        Some(ranks)
    }
}
