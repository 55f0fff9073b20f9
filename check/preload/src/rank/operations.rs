//! Operations, from their calls until they are complete.

use std::collections::{BTreeMap, VecDeque};

use rsrdma_check::{Access, Bytes, Category, End, Epoch, Intervals, Kind, Slot, Stamp, Time, What};
use rsrdma_check_layer::WindowId;
use smallvec::SmallVec;

use super::Rank;
use crate::{cell::Cell, pages, sites::Use, thread::Thread};

/// A rank that completes nothing has only so many operations checked.
const MOST_PENDING: usize = 1 << 15;
/// Enough to name the few places that misuse one buffer.
const MOST_CONFLICTS: usize = 4;

/// One operation on one target.
pub struct Issue {
    pub window: WindowId,
    pub target: usize,
    pub site: Use,
    pub kind: Kind,
    /// At the target, by its addresses.
    pub bytes: Option<Bytes>,
    /// With whether each is a result buffer.
    pub buffers: SmallVec<[(Bytes, bool); 2]>,
    pub signal: Signal,
}

/// How an operation orders ranks by itself.
#[derive(Clone, Copy, Default)]
pub struct Signal {
    /// What a rank learns by seeing its effect.
    pub stamp: Option<Stamp>,
    /// The word whose writers it hears from, once its result is there.
    pub reads: Option<Cell>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Level {
    Local,
    Remote,
}

/// An access whose end is not yet known.
struct Begun {
    what: What,
    start: Time,
    observed: Option<Stamp>,
}

impl Begun {
    fn ending(self, completed: Stamp) -> Access {
        Access {
            what: self.what,
            start: self.start,
            end: End { completed, observed: self.observed },
        }
    }
}

type Source = (WindowId, usize, Bytes);

struct Buffer {
    access: Access,
    /// One within a window is judged with that window's other accesses.
    is_in_window: bool,
    /// For a get, the window, the target and the bytes that it reads.
    source: Option<Source>,
    _watch: pages::Buffer,
}

/// An operation that is not locally complete.
struct Operation {
    number: u64,
    remote: Option<Begun>,
    /// Its result proves that it is over at the target too.
    fetches: bool,
    buffers: SmallVec<[(std::ops::Range<u64>, bool); 2]>,
    reads: Option<Cell>,
}

#[derive(Default)]
struct Target {
    /// In the order of their numbers.
    operations: VecDeque<Operation>,
    /// What is only locally complete.
    sent: Vec<Begun>,
}

#[derive(Default)]
pub struct Pending {
    targets: BTreeMap<(WindowId, usize), Target>,
    /// Origin buffers and result buffers, by their operations' numbers and their places in those.
    buffers: [Intervals<(u64, usize), Buffer>; 2],
    len: usize,
}

impl Rank {
    /// Precedes an operation, and gives its start.
    pub fn begin(&mut self, thread: &Thread) -> Time {
        let slot = self.actor(thread);
        let start = self.actors.now(slot).clone();
        self.actors.tick(slot);
        start
    }

    /// A new stamp for an effect that other ranks can observe.
    pub fn signal(&mut self) -> Stamp {
        self.actors.tick(self.signals)
    }

    /// Follows an operation that has started, and gives its number.
    pub fn issue(&mut self, issue: Issue, start: &Time) -> u64 {
        let Issue { window: id, target, site, kind, bytes, buffers, signal } = issue;
        self.summary.counts.operations += 1;
        let (number, rank) = (self.summary.counts.operations, self.own);
        let Some(window) = self.windows.get(&id) else { return number };
        let epoch = window.epoch(target);
        if kind.writes() && epoch != Epoch::Passive && window.no_put.contains(&(target as u32)) {
            self.misuse(
                format!("rank {target} of the window has asserted MPI_MODE_NOPUT"),
                site.site,
                Some(id),
            );
        }
        if site.is_early {
            self.sampling.note_novelty();
        }
        if self.pending.len >= MOST_PENDING {
            self.summary.counts.dropped += 1;
            return number;
        }
        let what = |kind, window, bytes| What { rank, site: site.site, kind, epoch, window, bytes };
        let bytes_read = bytes.clone().filter(|_| kind == Kind::Get);
        let mut new = SmallVec::<[_; 2]>::new();
        for (bytes, is_result) in buffers {
            let (bounds, kind) =
                (bytes.bounds(), if is_result { Kind::BufferWrite } else { Kind::BufferRead });
            let access = Access {
                what: what(kind, None, bytes),
                start: start.clone(),
                end: Stamp::NEVER.into(),
            };
            let is_in_window = self.regions.meeting(bounds.clone()).next().is_some();
            let source = bytes_read.clone().map(|bytes| (id, target, bytes));
            if self.compare_with_buffers(&access, source.as_ref()) && site.is_early {
                let cause = "one call gets the same bytes into the same buffer again, before it is complete";
                self.remark(Category::Note, cause.into(), &[site.site], None);
            }
            let pages = bounds.start as usize..bounds.end as usize;
            let _watch = pages::Buffer::watch(pages, is_result, site.is_early);
            self.summary.counts.buffers += 1;
            self.summary.counts.watched_buffers += u64::from(_watch.is_whole);
            new.push((bounds, is_result, Buffer { access, is_in_window, source, _watch }));
        }
        let fetches = new.iter().any(|&(_, is_result, _)| is_result);
        let keep = |(place, (bounds, is_result, buffer)): (
            usize,
            (std::ops::Range<u64>, bool, Buffer),
        )| {
            self.pending.buffers[usize::from(is_result)].entry(
                bounds.clone(),
                (number, place),
                || buffer,
            );
            (bounds, is_result)
        };
        let buffers = new.into_iter().enumerate().map(keep).collect();
        let remote = bytes.map(|bytes| Begun {
            what: what(kind, Some(id), bytes),
            start: start.clone(),
            observed: signal.stamp,
        });
        let operation = Operation { number, remote, fetches, buffers, reads: signal.reads };
        self.pending.targets.entry((id, target)).or_default().operations.push_back(operation);
        self.pending.len += 1;
        number
    }

    /// The buffers in use that meet these addresses: result buffers, and origin buffers too if asked.
    pub(super) fn buffers_in(
        &self,
        bounds: std::ops::Range<u64>,
        with_origins: bool,
    ) -> impl Iterator<Item = &Access> {
        let kinds = self.pending.buffers[usize::from(!with_origins)..].iter();
        kinds.flat_map(move |buffers| buffers.meeting(bounds.clone())).map(|buffer| &buffer.access)
    }

    /// A buffer that is still in use is concurrent with all that this rank does. Returns whether the access only
    /// repeats a get, as benchmarks do: that cannot change its result.
    pub(super) fn compare_with_buffers(
        &mut self,
        access: &Access,
        source: Option<&Source>,
    ) -> bool {
        let kinds = &self.pending.buffers[usize::from(!access.what.kind.writes())..];
        let near = kinds.iter().flat_map(|buffers| buffers.meeting(access.what.bytes.bounds()));
        let conflicts = near.filter(|buffer| !buffer.is_in_window).filter_map(|buffer| {
            let is_repeat = source.is_some()
                && buffer.source.as_ref() == source
                && buffer.access.what == access.what;
            Some((buffer.access.what.conflict(&access.what)?, buffer.access.clone(), is_repeat))
        });
        let mut has_repeat = false;
        for ((conflict, bytes), other, is_repeat) in
            conflicts.take(MOST_CONFLICTS).collect::<Vec<_>>()
        {
            has_repeat |= is_repeat;
            if !is_repeat {
                self.race(&other, access, conflict, bytes);
            }
        }
        has_repeat
    }

    /// Whether a window has operations that are not complete.
    pub fn has_pending(&self, window: WindowId) -> bool {
        self.pending.targets.range((window, 0)..=(window, usize::MAX)).next().is_some()
    }

    fn end_locally(
        &mut self,
        key: (WindowId, usize),
        target: &mut Target,
        operation: Operation,
        end: Stamp,
    ) -> Option<Cell> {
        for (place, (bounds, is_result)) in operation.buffers.into_iter().enumerate() {
            let buffer = self.pending.buffers[usize::from(is_result)]
                .remove(bounds, (operation.number, place));
            if let Some(Buffer { access, is_in_window: true, .. }) = buffer {
                self.deliver_from_here(Access { end: end.into(), ..access });
            }
        }
        match operation.remote {
            Some(remote) if !operation.fetches => target.sent.push(remote),
            Some(remote) => {
                // One origin's accumulates keep their order, so the one before on the same bytes is over too.
                let is_atomic = |begun: &Begun| matches!(begun.what.kind, Kind::Atomic(_));
                let precedes = |last: &mut Begun| {
                    is_atomic(last) && is_atomic(&remote) && last.what.bytes == remote.what.bytes
                };
                while let Some(earlier) = target.sent.pop_if(precedes) {
                    self.end_remotely(key, earlier, end);
                }
                self.end_remotely(key, remote, end);
            }
            None => self.pending.len -= 1,
        }
        operation.reads
    }

    fn end_remotely(&mut self, (window, target): (WindowId, usize), begun: Begun, end: Stamp) {
        self.pending.len -= 1;
        self.deliver(self.windows[&window].parts[target].rank, begun.ending(end));
    }

    /// Ends the operations on one target or on all. `at_target` gives their remote end, or none to leave them open.
    /// Returns the words that they have fetched.
    pub(super) fn end_operations(
        &mut self,
        window: WindowId,
        target: Option<usize>,
        end: Stamp,
        at_target: impl Fn(usize) -> Option<Stamp>,
    ) -> Vec<Cell> {
        let range = (window, target.unwrap_or(0))..=(window, target.unwrap_or(usize::MAX));
        let (keys, mut words): (Vec<_>, _) =
            (self.pending.targets.range(range).map(|(&key, _)| key).collect(), Vec::new());
        for key in keys {
            let mut target = self.pending.targets.remove(&key).unwrap_or_default();
            let open = target.operations.iter().filter_map(|operation| operation.remote.as_ref());
            let sent = target.sent.iter().filter(|_| at_target(key.1).is_some());
            if end != Stamp::NEVER
                && open.chain(sent).any(|begun| begun.start.own.actor != end.actor)
                && let Some(window) = self.windows.get_mut(&window)
            {
                window.completed_for_others.learn(end);
            }
            while let Some(operation) = target.operations.pop_front() {
                let word = self.end_locally(key, &mut target, operation, end);
                words.extend(word.filter(|word| !words.contains(word)));
            }
            match at_target(key.1) {
                Some(end) => {
                    target.sent.into_iter().for_each(|begun| self.end_remotely(key, begun, end))
                }
                None if target.sent.is_empty() => {}
                None => _ = self.pending.targets.insert(key, target),
            }
        }
        words
    }

    /// A flush, or the end of an epoch. Returns the words that it has fetched.
    pub fn complete(
        &mut self,
        thread: &Thread,
        window: WindowId,
        target: Option<usize>,
        level: Level,
    ) -> Vec<Cell> {
        let slot = self.completer(thread, window);
        let end = self.actors.tick(slot);
        self.end_operations(window, target, end, |_| (level == Level::Remote).then_some(end))
    }

    /// The thread's actor. A call that completes operations also covers those that another thread has completed for it.
    fn completer(&mut self, thread: &Thread, window: WindowId) -> Slot {
        let slot = self.slot_of(thread);
        if let Some(window) = self.windows.get(&window) {
            self.actors.acquire(slot, &window.completed_for_others);
        }
        slot
    }

    /// The request of the operation with this number is complete. Returns the word that it has fetched.
    pub fn complete_request(
        &mut self,
        thread: &Thread,
        key: (WindowId, usize),
        number: u64,
    ) -> Option<Cell> {
        let slot = self.completer(thread, key.0);
        let (end, mut target) = (self.actors.tick(slot), self.pending.targets.remove(&key)?);
        let index =
            target.operations.binary_search_by_key(&number, |operation| operation.number).ok();
        let operation = index.and_then(|index| target.operations.remove(index));
        let word =
            operation.and_then(|operation| self.end_locally(key, &mut target, operation, end));
        // Even an empty one stays, as the sign that this epoch has had operations.
        self.pending.targets.insert(key, target);
        word
    }

    /// The job is about to end, so what is not complete never will be.
    pub fn abandon_operations(&mut self) {
        for window in Vec::from_iter(self.windows.keys().copied()) {
            self.end_operations(window, None, Stamp::NEVER, |_| Some(Stamp::NEVER));
        }
    }

    /// Hands a complete access to the rank that owns its memory.
    pub(super) fn deliver(&mut self, owner: u32, access: Access) {
        match owner == self.own {
            true => self.judge(&access),
            false => self.outbox.entry(owner).or_default().push(access),
        }
    }

    /// Compares an access to this rank's memory with the others.
    pub fn judge(&mut self, access: &Access) {
        if !access.what.kind.is_direct() && !matches!(access.what.kind, Kind::Lock { .. }) {
            self.sampling.note_reached(&access.what.bytes);
        }
        for (other, conflict, bytes) in self.history.add(access) {
            self.race(&other, access, conflict, bytes);
        }
    }
}
