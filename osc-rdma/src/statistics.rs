//! Counts of what the engine has done.

use std::time::Duration;

/// The name of the path on which an operation is a load or a store.
pub(crate) const MAPPED: &str = "mapped";

/// What a process has done as an origin, over all its windows.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// `"mapped"`, then each open BTL.
    pub paths: Vec<PathStatistics>,
    /// Messages handed to a BTL, replies included.
    pub messages: u64,
    /// How often a message or transfer had to be put off for want of room.
    pub retries: u64,
    /// The time spent in waits that outlasted a short spin.
    pub waited: Duration,
    /// Operations on windows of this host that would have been mapped, had their memory been shareable.
    pub private_operations: u64,
}

/// The operations that took one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathStatistics {
    /// The path, as [`Window::path`](crate::Window::path) names it.
    pub name: &'static str,
    /// The number of operations.
    pub operations: u64,
    /// The bytes of target memory that they covered.
    pub bytes: u64,
}

impl Statistics {
    /// What has taken the path of this name.
    pub fn path(&self, name: &'static str) -> PathStatistics {
        self.paths
            .iter()
            .find(|path| path.name == name)
            .copied()
            .unwrap_or(PathStatistics::new(name))
    }

    /// Adds operations to the path of their name.
    pub(crate) fn add(&mut self, counts: PathStatistics) {
        match self.paths.iter_mut().find(|path| path.name == counts.name) {
            Some(path) => {
                path.operations += counts.operations;
                path.bytes += counts.bytes;
            }
            None => self.paths.push(counts),
        }
    }
}

impl PathStatistics {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, operations: 0, bytes: 0 }
    }

    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) {
        self.operations += 1;
        self.bytes += bytes as u64;
    }
}
