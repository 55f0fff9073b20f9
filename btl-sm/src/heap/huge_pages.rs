//! Transparent huge pages for memory that the heap hands out.
//!
//! Most systems give none to shared memory, and many none to private memory, unless it is collapsed on request.
//! That takes about as long as the first touch, and fills every gap. So only memory that has lived for a
//! while is collapsed, and only where all its pages exist. The kernel leaves pinned pages alone, so
//! registrations stay right.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    mapping::Mapping,
    pages::{HUGE_PAGE, HUGE_PAGE_SETTING},
};

/// The age at which memory is first scanned. Each later scan comes at twice the age of the last, up to a limit.
pub(super) const FIRST_SCAN: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// The search of one chunk for pages to collapse.
pub(super) struct Scan {
    born: Instant,
    /// When the next step is due.
    pub due: Instant,
    /// How many huge pages of the chunk this scan has passed.
    passed: usize,
}

impl Scan {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { born: now, due: now + FIRST_SCAN, passed: 0 }
    }

    /// The chunk has a new block. A scan that is due sooner is not put off, or churn would prevent all.
    pub fn rejuvenate(&mut self) {
        self.born = Instant::now();
        self.due = self.due.min(self.born + FIRST_SCAN);
    }

    /// Collapses the next huge page among some addresses, if all its pages exist.
    pub fn step(&mut self, mapping: &Mapping, addresses: &Range<usize>) {
        let start = addresses.start.next_multiple_of(HUGE_PAGE) + self.passed * HUGE_PAGE;
        let page = start..start + HUGE_PAGE;
        // A request to collapse would override the setting.
        if page.end > addresses.end || *HUGE_PAGE_SETTING == "never" {
            self.due = Instant::now() + self.born.elapsed().clamp(FIRST_SCAN, MAX_PAUSE);
            self.passed = 0;
            return;
        }
        self.passed += 1;
        if mapping.resident(page.clone()).first() == Some(&page) {
            mapping.collapse(page);
        }
    }
}
