//! The warnings that a process gives once, however often their cause recurs.

use std::{
    fmt::Display,
    sync::{Arc, Once},
};

use crate::platform::Runtime;

pub(crate) struct Warnings {
    runtime: Arc<dyn Runtime>,
    unregistered: Once,
    device_unregistered: Once,
}

impl Warnings {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, unregistered: Once::new(), device_unregistered: Once::new() }
    }

    #[cold]
    pub(crate) fn device_unregistered(&self, cause: &dyn Display) {
        self.device_unregistered.call_once(|| {
            self.runtime.warn(&format!(
                "the NIC cannot reach GPU memory, so its data is staged through the host's. \
                 `rsrdma info` tries each GPU and NIC. The cause: {cause}"
            ))
        });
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
