//! Stands in for the watcher on processors that a program cannot single-step itself on.

use crate::thread::Thread;

pub fn obstacle() -> Option<&'static str> {
    Some("that needs an x86-64 processor")
}

pub fn adopt(_: &Thread) {}
pub fn abandon(_: &Thread) {}
pub fn set_neighbours(_: Vec<i32>) {}
pub fn stop() {}

pub fn has_ended(_: &Thread) -> bool {
    true
}
