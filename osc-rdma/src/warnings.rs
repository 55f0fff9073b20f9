//! The warnings that a process gives once, however often their cause recurs.

use std::sync::{Arc, Once};

use crate::platform::Runtime;

pub(crate) struct Warnings {
    runtime: Arc<dyn Runtime>,
    unregistered: Once,
}

impl Warnings {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, unregistered: Once::new() }
    }

    #[cold]
    pub(crate) fn unregistered(&self, cause: &str) {
        self.unregistered.call_once(|| {
            self.runtime.warn(&format!(
                "memory could not be registered, so messages carry its data, which needs the target's CPU. \
                 Check `ulimit -l` on the compute nodes. The cause: {cause}"
            ))
        });
    }
}
