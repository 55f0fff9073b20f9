//! Where and when the time in calls is spent, from samples.
//!
//! Walking the stack costs far more than a small operation. So a thread takes one sample for each period
//! that it has spent in calls, and a call that is longer than the period is never missed.

use std::collections::BTreeMap;

use rsrdma_source::Stack;

use super::{Habits, objects::Objects, take_lighter_half};
use crate::format::{Activity, Site};

/// The period is this part of the time sampled so far, so that a short run has samples too.
const PARTS: u64 = 64;
pub(super) const SHORTEST_PERIOD: u64 = 2_000;
const LONGEST_PERIOD: u64 = 4_000_000;

const MOST_SITES: usize = 512;
const MOST_INTERVALS: u64 = 256;
const SHORTEST_INTERVAL: u64 = 2 * LONGEST_PERIOD;

pub(super) struct Samples {
    nanos: u64,
    sites: BTreeMap<(&'static str, Habits, Stack), u64>,
    pub activity: Activity,
}

impl Default for Samples {
    fn default() -> Self {
        let activity = Activity { interval: SHORTEST_INTERVAL, nanos: Vec::new() };
        Self { nanos: 0, sites: BTreeMap::new(), activity }
    }
}

impl Samples {
    pub fn period(&self) -> u64 {
        (self.nanos / PARTS).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
    }

    /// Adds a sample that stands for `nanos` of calls, up to `end`.
    pub fn add(&mut self, call: &'static str, habits: Habits, stack: Stack, end: u64, nanos: u64) {
        self.nanos += nanos;
        if self.sites.len() >= MOST_SITES {
            for ((call, ..), nanos) in take_lighter_half(&mut self.sites, |&nanos| nanos) {
                *self.sites.entry((call, Habits::default(), Stack::default())).or_default() +=
                    nanos;
            }
        }
        *self.sites.entry((call, habits, stack)).or_default() += nanos;
        spread(&mut self.activity, end.saturating_sub(nanos), end);
    }

    pub fn sites(&self, objects: &mut Objects) -> Vec<Site> {
        let site = |((call, habits, stack), &nanos): (&(&'static str, Habits, Stack), _)| Site {
            call: (*call).into(),
            stack: objects.encode(stack),
            habits: habits.list(),
            nanos,
        };
        self.sites.iter().map(site).collect()
    }
}

/// Counts the time from `start` to `end`, and doubles the intervals as the run grows.
pub(super) fn spread(Activity { interval, nanos }: &mut Activity, start: u64, end: u64) {
    while end >= *interval * MOST_INTERVALS {
        *nanos = nanos.chunks(2).map(|pair| pair.iter().sum()).collect();
        *interval *= 2;
    }
    let (first, last) = (start / *interval, end / *interval);
    nanos.resize(nanos.len().max(last as usize + 1), 0);
    for index in first..=last {
        nanos[index as usize] += end.min((index + 1) * *interval) - start.max(index * *interval);
    }
}
