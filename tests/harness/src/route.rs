//! The placements and settings that, between them, take a program over every path.

use crate::Job;

/// Where a job's ranks are and what they may use. The program adds the other half: each kind of window memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Three ranks on one host: mappings, and the ring with CMA for private memory.
    OneHost,
    /// Two ranks on one host, where the ring must serve private memory alone.
    WithoutCma,
    /// Two ranks on one host, with libfabric between them and from each to itself, on the provider's own keys.
    FabricOnly,
    /// Two hosts with two ranks each: every path in one window.
    Mixed,
}

impl Job {
    /// Places and configures the job for `route`.
    pub fn over(self, route: Route) -> Self {
        match route {
            Route::OneHost => self.on(1, 3),
            Route::WithoutCma => self.on(1, 2).param("sm_cma", 0),
            Route::FabricOnly => self.on(1, 2).param("btls", "ofi").param("ofi_mr_mode", "basic"),
            Route::Mixed => self.on(2, 2),
        }
    }
}
