//! Which pages of windows to watch: all if the budget allows, and otherwise mostly those that operations reach.

use std::ops::Range;

use rsrdma_check::Bytes;

use super::Rank;
use crate::pages::{self, PAGE};

const MOST_PAGES: usize = 256;
/// Fewer would rarely get past a page's first elements.
const LEAST_FAULTS: usize = 16;
/// How many of the pages that operations have reached are remembered.
const REACHED: usize = 256;

#[derive(Default)]
pub struct Sampling {
    reached: Vec<usize>,
    next_reached: usize,
    /// How many more choices may overdraw the budget.
    novelty: u32,
    /// Whether the watched pages are all that the windows have.
    is_whole: bool,
    has_changed: bool,
    has_memory: bool,
}

impl Sampling {
    /// The program does something for the first time, and a race may begin or end with the next synchronisations.
    pub fn note_novelty(&mut self) {
        self.novelty = 3;
    }

    /// Window memory has come or gone, and the watched pages may no longer cover the rest.
    pub fn note_change(&mut self) {
        self.has_changed = true;
    }

    pub fn note_reached(&mut self, bytes: &Bytes) {
        let bounds = bytes.bounds();
        let within = bytes.block_after(fastrand::u64(bounds.clone())).map(fastrand::u64);
        for page in
            [bounds.start, within.unwrap_or(bounds.start)].map(|address| address as usize / PAGE)
        {
            match self.reached.get_mut(self.next_reached) {
                Some(oldest) => *oldest = page,
                None => self.reached.push(page),
            }
            self.next_reached = (self.next_reached + 1) % REACHED;
        }
    }

    fn choose(&self, regions: &[Range<usize>], most: usize) -> Vec<usize> {
        let shuffled = |mut pages: Vec<usize>, most| {
            pages.sort_unstable();
            pages.dedup();
            fastrand::shuffle(&mut pages);
            pages.truncate(most);
            pages
        };
        let is_exposed = |page: &usize| regions.iter().any(|region| region.contains(page));
        let mut pages =
            shuffled(self.reached.iter().copied().filter(is_exposed).collect(), most * 3 / 4);
        // Halos, flags and counters are mostly at a window's ends.
        let ends = regions.iter().flat_map(|region| [region.start, region.end - 1]).collect();
        pages.extend(shuffled(ends, (most - pages.len()) / 2));
        let others = (pages.len()..most)
            .map(|_| fastrand::usize(regions[fastrand::usize(..regions.len())].clone()));
        pages.extend(others);
        pages
    }
}

impl Rank {
    /// Follows a call that may have synchronised, after which accesses have a new time and so are news again.
    pub fn resample(&mut self) {
        let (sampling, counts) = (&mut self.sampling, &mut self.summary.counts);
        let was_whole = sampling.is_whole && !pages::has_missed_windows();
        counts.intervals += u64::from(sampling.has_memory);
        counts.watched_intervals += u64::from(sampling.has_memory && was_whole);
        sampling.is_whole &= !std::mem::take(&mut sampling.has_changed);
        sampling.has_memory = self.regions.values().next().is_some();
        let is_new = sampling.novelty > 0;
        sampling.novelty = sampling.novelty.saturating_sub(1);
        let Some(faults) =
            sampling.has_memory.then(|| pages::allowance_for_windows(is_new)).flatten()
        else {
            return;
        };

        let on_host = self.regions.values().filter(|region| !region.is_on_device);
        let regions: Vec<_> = on_host
            .map(|region| {
                region.addresses.start as usize / PAGE
                    ..(region.addresses.end as usize).div_ceil(PAGE)
            })
            .collect();
        pages::charge_for_choice(regions.len());
        let most = MOST_PAGES.min(faults / LEAST_FAULTS);
        let is_all = regions.iter().map(Range::len).sum::<usize>() <= most;
        let pages = if is_all {
            regions.into_iter().flatten().collect()
        } else {
            sampling.choose(&regions, most)
        };
        let addresses: Vec<_> = pages.iter().map(|page| page * PAGE).collect();
        sampling.is_whole = pages::watch_windows(&addresses, faults / pages.len().max(1)) && is_all;
    }
}
