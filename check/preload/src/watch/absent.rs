//! Stands in for the watcher on processors that a program cannot single-step itself on.

use std::ops::Range;

use crate::thread::Thread;

pub const PAGE: usize = 4096;

#[derive(Default)]
pub struct ThreadState {}

pub struct Buffer {
    pub is_whole: bool,
}

impl Buffer {
    pub fn watch(_: Range<usize>, _: bool, _: bool) -> Self {
        Self { is_whole: false }
    }
}

pub fn obstacle() -> Option<&'static str> {
    Some("that needs an x86-64 processor")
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

pub fn adopt(_: &Thread) {}
pub fn abandon(_: &Thread) {}
pub fn settle(_: &Thread) {}
pub fn forget(_: Range<usize>) {}
pub fn set_neighbours(_: Vec<i32>) {}
pub fn stop() {}
