//! The layers around a window. This file alone knows them all, and their order.

use std::sync::{
    Arc, Mutex,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use gpu_cuda::proxy::{Proxied, Proxy};
use osc_rdma::Rma;
use rsrdma_abi::{Group, Win};
use rsrdma_check_layer::{Checked, NewWindow, WindowId, checker};
use rsrdma_profile::{
    layer::{Profiled, Recording},
    record::Program,
};
use rsrdma_source::Stack;

use super::groups;
use crate::{
    mutex::lock,
    profile::{self, Profile},
    runtime,
};

/// How many of the application's frames a call site has. Libraries such as Global Arrays take several.
const SITE_DEPTH: usize = 8;
/// A window goes by up to three frames, after any tool's wrapper.
const WINDOW_DEPTH: usize = 4;

/// What the layers of one window keep.
#[derive(Default)]
pub(crate) struct Layers {
    pub(super) recording: Option<Box<Recording<Caller>>>,
    checked: Option<WindowId>,
    /// Whether it has either of those.
    is_observed: bool,
    has_proxy: AtomicBool,
    /// It comes with the first call from a GPU.
    proxy: Mutex<Option<Arc<Proxy>>>,
}

impl Layers {
    /// Those of a window whose constructor `began` then, by the profile's clock.
    pub(super) fn new(win: Win, group: Group, began: u64) -> Self {
        let record = |profile: &'static Profile| {
            let (caller, stack) = (Caller { profile, win, group }, Stack::capture(WINDOW_DEPTH));
            Box::new(Recording::new(&profile.recorder, caller, stack, began))
        };
        let recording = profile::active().map(record);
        Self { is_observed: recording.is_some(), recording, ..Self::default() }
    }

    /// Shows the new window to the checker, if the process has one. It is collective.
    pub(super) fn check(&mut self, window: NewWindow<'_>) {
        self.checked = checker().and_then(|checker| checker.admit(window));
        self.is_observed |= self.checked.is_some();
    }

    /// Whether any layer has to see operations. Otherwise they may go straight to the window.
    #[inline(always)]
    pub(crate) fn see_operations(&self) -> bool {
        self.is_observed
    }

    /// The same for all other calls.
    #[inline(always)]
    pub(crate) fn see_other_calls(&self) -> bool {
        self.is_observed | self.has_proxy.load(Acquire)
    }

    /// Gives `call` the outermost layer.
    #[inline]
    pub(crate) fn around<T>(
        &self,
        window: &osc_rdma::Window,
        call: impl FnOnce(&dyn Rma) -> T,
    ) -> T {
        let (inner, proxy): (&dyn Rma, _) = (window, self.proxy());
        let proxied = proxy.as_deref().map(|proxy| Proxied { proxy, inner });
        let inner = proxied.as_ref().map_or(inner, |layer| layer);
        let checked = self.checked.map(|id| Checked { id, inner });
        let inner = checked.as_ref().map_or(inner, |layer| layer);
        let profiled = self.recording.as_deref().map(|recording| Profiled { recording, inner });
        call(profiled.as_ref().map_or(inner, |layer| layer))
    }

    #[inline]
    pub(crate) fn proxy(&self) -> Option<Arc<Proxy>> {
        if self.has_proxy.load(Acquire) { lock(&self.proxy).clone() } else { None }
    }

    pub(super) fn set_proxy(&self, proxy: Arc<Proxy>) {
        let _dead = lock(&self.proxy).replace(proxy);
        self.has_proxy.store(true, Release);
    }
}

/// Answers the profile's questions about a window.
pub(super) struct Caller {
    profile: &'static Profile,
    win: Win,
    group: Group,
}

impl Program for Caller {
    #[inline]
    fn now(&self) -> u64 {
        self.profile.now()
    }

    fn window_name(&self) -> String {
        // SAFETY: the recorder asks only within a call on this window.
        unsafe { runtime::name_of(self.win) }
    }

    fn job_rank(&self, rank: usize) -> Option<u32> {
        // SAFETY: it asks this only while the window has its group.
        unsafe { groups::rank_in_world(self.group, rank) }
    }

    fn stack(&self) -> Stack {
        Stack::capture(SITE_DEPTH)
    }
}
