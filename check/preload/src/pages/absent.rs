//! Closes no page, on processors that have no watcher.

use std::ops::Range;

use crate::thread::Thread;

pub const PAGE: usize = 4096;

pub struct Buffer {
    pub is_whole: bool,
}

impl Buffer {
    pub fn watch(_: Range<usize>, _: bool, _: bool) -> Self {
        Self { is_whole: false }
    }
}

pub fn allowance_for_windows(_: bool) -> Option<usize> {
    None
}

pub fn watch_windows(_: &[usize], _: usize) -> bool {
    false
}

pub fn has_missed_windows() -> bool {
    true
}

pub fn is_watched(_: usize) -> bool {
    false
}

pub fn charge_for_choice(_: usize) {}
pub fn settle(_: &Thread) {}
pub fn forget(_: Range<usize>) {}
