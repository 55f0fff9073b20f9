//! Turns conflicts into findings, and keeps those that are yet to be printed.

use std::{collections::VecDeque, ops::Range};

use rsrdma_check::{Access, Category, Conflict, Finding, Kind, Memory, Place, Side, Suppressions};
use rsrdma_check_layer::WindowId;
use rustc_hash::FxHashMap;

use super::{Rank, memory};
use crate::sites;

/// Accesses may arrive after their window is freed, so this many are remembered.
const WINDOWS: usize = 1024;

struct Described {
    id: WindowId,
    site: u32,
    base: u64,
    is_polled: bool,
    /// How many windows had been made before it, and by the time that it was freed.
    life: Range<u64>,
}

/// The rank and the site of each side.
type Pair = [(u32, u32); 2];

pub struct Findings {
    suppressions: Suppressions,
    windows: VecDeque<Described>,
    /// Other ranks' sites.
    places: FxHashMap<(u32, u32), Place>,
    /// The key of the finding that a pair has led to, unless that is suppressed.
    known: FxHashMap<(Pair, Category), Option<u64>>,
    unprinted: Vec<Finding>,
}

impl Findings {
    pub fn new(suppressions: Suppressions) -> Self {
        let (windows, places, known, unprinted) = Default::default();
        Self { suppressions, windows, places, known, unprinted }
    }

    pub fn note_window(&mut self, id: WindowId, site: u32, base: u64) {
        let life = self.windows_made()..u64::MAX;
        self.windows.truncate(WINDOWS - 1);
        self.windows.push_front(Described { id, site, base, is_polled: false, life });
    }

    fn windows_made(&self) -> u64 {
        self.windows.front().map_or(0, |latest| latest.life.start + 1)
    }

    pub fn note_free(&mut self, id: WindowId) {
        let made = self.windows_made();
        if let Some(window) = self.windows.iter_mut().find(|window| window.id == id) {
            window.life.end = made;
        }
    }

    /// Whether one window was freed before the other was made. The allocator orders threads that reuse its memory.
    fn are_successive(&self, one: Option<WindowId>, other: Option<WindowId>) -> bool {
        let lives = || Some([&self.window(one)?.life, &self.window(other)?.life]);
        one != other && lives().is_some_and(|[a, b]| a.end <= b.start || b.end <= a.start)
    }

    pub fn note_polling(&mut self, id: WindowId) {
        if let Some(window) = self.windows.iter_mut().find(|window| window.id == id) {
            window.is_polled = true;
        }
    }

    fn window(&self, id: Option<WindowId>) -> Option<&Described> {
        self.windows.iter().find(|window| Some(window.id) == id)
    }
}

impl Rank {
    pub fn note_place(&mut self, rank: u32, site: u32, place: Place) {
        self.findings.places.insert((rank, site), place);
    }

    fn side(&self, rank: u32, site: u32, kind: Option<Kind>) -> Side {
        let place = match rank == self.own {
            true => sites::place(site),
            false => self.findings.places.get(&(rank, site)).cloned().unwrap_or_default(),
        };
        Side { rank, place, kind }
    }

    fn memory(&self, window: Option<WindowId>) -> Option<(Memory, u64)> {
        let alive = window
            .and_then(|id| self.windows.get(&id))
            .map(|window| (window.site, window.parts[window.own].base));
        let (site, base) = alive
            .or_else(|| self.findings.window(window).map(|window| (window.site, window.base)))?;
        Some((Memory { rank: self.own, window: Some(sites::place(site)), bytes: None }, base))
    }

    /// Returns its key, unless it is suppressed.
    pub fn report(&mut self, finding: Finding) -> Option<u64> {
        if self.findings.suppressions.hide(&finding) {
            self.summary.counts.suppressed += 1;
            return None;
        }
        let key = finding.key();
        if finding.category != Category::Note && !self.summary.findings.contains_key(&key) {
            self.findings.unprinted.push(finding.clone());
        }
        self.summary.add(finding);
        Some(key)
    }

    pub fn take_unprinted(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.findings.unprinted)
    }

    pub fn misuse(&mut self, cause: String, site: u32, window: Option<WindowId>) {
        self.misuse_by(cause, &[site], window);
    }

    /// A misuse in which several of this rank's sites take part.
    pub fn misuse_by(&mut self, cause: String, sites: &[u32], window: Option<WindowId>) {
        self.remark(Category::Misuse, cause, sites, window);
    }

    /// Memory is freed wrongly. Many programs free a window's just before the window, which is harmless once an
    /// active epoch has ended all access, or if the window has no other rank.
    pub fn misuse_of_free(&mut self, cause: &str, site: u32, id: Option<WindowId>) {
        let is_idle =
            id.is_some_and(|id| self.open_call(id, true).is_none()) && cause == memory::IN_WINDOW;
        match id
            .and_then(|id| self.windows.get_mut(&id))
            .filter(|window| is_idle && (window.is_after_active_epoch || window.parts.len() == 1))
        {
            Some(window) => {
                window.freed_at = Some(site);
                self.remark(
                    Category::Note,
                    "a window's memory is freed just before the window, while no rank can use it"
                        .into(),
                    &[site],
                    id,
                );
            }
            None => self.misuse(cause.into(), site, id),
        }
    }

    /// Precedes each synchronisation call on a window, and returns the site of a store since the last.
    pub fn note_synchronisation(&mut self, id: WindowId, ends_active_epoch: bool) -> Option<u32> {
        let window = self.windows.get_mut(&id)?;
        window.is_after_active_epoch = ends_active_epoch;
        let (store, free) = (window.last_store.take(), window.freed_at.take());
        if let Some(site) = free {
            self.misuse(memory::IN_WINDOW.into(), site, Some(id));
        }
        store
    }

    pub(super) fn remark(
        &mut self,
        category: Category,
        cause: String,
        sites: &[u32],
        window: Option<WindowId>,
    ) {
        let sides = sites.iter().map(|&site| self.side(self.own, site, None)).collect();
        let memory = self.memory(window).map(|(memory, _)| memory);
        self.report(Finding { category, cause, sides, memory, missing: None, count: 1 });
    }

    /// Two concurrent accesses conflict on these addresses of this rank.
    pub(super) fn race(
        &mut self,
        one: &Access,
        other: &Access,
        conflict: Conflict,
        bytes: Range<u64>,
    ) {
        if self.findings.are_successive(one.what.window, other.what.window) {
            return;
        }
        let is_swapped =
            one.what.kind.is_direct() || !other.what.kind.is_direct() && other.begins_before(one);
        let (first, second) = if is_swapped { (other, one) } else { (one, other) };
        let window = first.what.window.or(second.what.window);
        let (category, cause) = match conflict {
            Conflict::Poll
                if self.findings.window(window).is_some_and(|window| window.is_polled) =>
            {
                (
                    Category::Note,
                    Some("a load polls a word that is accumulated, as the unified model allows"),
                )
            }
            Conflict::BytesBesideElements => (
                Category::Note,
                Some("one origin accumulates MPI_BYTE and another datatype on the same bytes"),
            ),
            Conflict::UncheckedLock => (
                Category::Misuse,
                Some("MPI_MODE_NOCHECK is asserted, but a conflicting lock may be held"),
            ),
            Conflict::Plain | Conflict::Poll | Conflict::MixedElements => (Category::Race, None),
        };
        let pair = [first, second].map(|access| (access.what.rank, access.what.site));
        if let Some(known) = self.findings.known.get(&(pair, category)) {
            let finding = known.and_then(|key| self.summary.findings.get_mut(&key));
            *finding.map_or(&mut self.summary.counts.suppressed, |finding| &mut finding.count) += 1;
            return;
        }

        let sides = [first, second]
            .map(|Access { what, .. }| self.side(what.rank, what.site, Some(what.kind)));
        let [call, other_call] = sides.each_ref().map(|side| &side.place.call);
        let buffer = || {
            (Memory { rank: self.own, window: None, bytes: None }, first.what.bytes.bounds().start)
        };
        let (mut memory, base) = self.memory(window).unwrap_or_else(buffer);
        if conflict != Conflict::UncheckedLock {
            memory.bytes =
                Some(bytes.start.saturating_sub(base)..bytes.end.saturating_sub(base).max(1));
        }
        let racing = || {
            format!(
                "{call} of rank {} conflicts with {other_call} of rank {}",
                pair[0].0, pair[1].0
            )
        };
        let finding = Finding {
            category,
            cause: cause.map_or_else(racing, String::from),
            missing: (category == Category::Race)
                .then(|| first.missing_before(call, second, conflict)),
            sides: sides.into(),
            memory: Some(memory),
            count: 1,
        };
        let key = self.report(finding);
        self.findings.known.insert((pair, category), key);
    }
}
