//! What is kept for one window, and the way from there into its layers.

use std::sync::{Arc, Mutex};

use gpu_cuda::proxy::{Backend, Proxy};
use osc_rdma::{
    Error, Rma, Synchronisation,
    memory::{DeviceError, Span},
};
use rsrdma_abi::{Group, Win};

use super::{
    groups::{OwnedGroup, Translations},
    layers::Layers,
    places::MadeAt,
};
use crate::{
    gpu::{CUDA, MemoryKinds},
    mutex::lock,
    parameters::settings,
};

/// One window of the program. It must not move once it is [settled](Self::settle).
pub struct Window {
    /// Before the engine's window, which they use until they are dropped.
    pub(crate) layers: Layers,
    pub(crate) engine: osc_rdma::Window,
    pub(crate) handle: Win,
    pub(crate) kinds: MemoryKinds,
    pub(super) group: OwnedGroup,
    pub(crate) posted_to: Translations,
    pub(crate) started_on: Translations,
    pub(super) _made_at: MadeAt,
}

impl Window {
    /// Ends the constructor, by readying any GPU memory for other ranks' streams. It is collective.
    ///
    /// # Safety
    /// The window must not move from now on.
    pub unsafe fn settle(&self) -> Result<(), Error> {
        if !self.engine.has_device_memory() {
            return Ok(());
        }
        let (own, _) = self.engine.rank_and_size();
        if self.engine.neighbours() > 1 && self.engine.device_memory(own).is_some() {
            // The others then go through their proxies, and this rank's own first use fails again.
            _ = self.proxy().inspect_err(|cause| tracing::info!(%cause, "cannot make the proxy"));
        }
        self.engine.await_ranks()
    }

    /// This rank's memory.
    pub fn memory(&self) -> Span {
        self.engine.memory()
    }

    /// Its group, which stays the window's.
    pub fn group(&self) -> Group {
        self.group.0
    }

    /// Whether any of its ranks is on another host. All give the same answer.
    pub fn spans_hosts(&self) -> bool {
        self.engine.neighbours() < self.engine.rank_and_size().1
    }

    /// Gives `call` the outermost layer.
    #[inline]
    pub(crate) fn through_layers<T>(&self, call: impl FnOnce(&dyn Rma) -> T) -> T {
        self.layers.around(&self.engine, call)
    }

    /// Without layers, this inlines to the engine's one function for `call`.
    #[inline(always)]
    pub(crate) fn synchronise(&self, call: Synchronisation<'_>) -> Result<bool, Error> {
        #[cold]
        #[inline(never)]
        fn through_layers(window: &Window, call: Synchronisation<'_>) -> Result<bool, Error> {
            window.through_layers(|window| window.synchronise(call))
        }
        match self.layers.see_other_calls() {
            true => through_layers(self, call),
            false => self.engine.synchronise(call),
        }
    }

    /// The proxy, which is made on first use. A window of host memory gets a new one after a reset of the GPU.
    pub(crate) fn proxy(&self) -> Result<Arc<Proxy>, Error> {
        static IS_MAKING: Mutex<()> = Mutex::new(());
        let current = || {
            self.layers.proxy().filter(|proxy| self.engine.has_device_memory() || proxy.is_alive())
        };
        if let Some(proxy) = current() {
            return Ok(proxy);
        }
        let _alone = lock(&IS_MAKING);
        if let Some(proxy) = current() {
            return Ok(proxy);
        }
        let refusal =
            |why| DeviceError(format!("the window takes no calls from a GPU, since {why}"));
        self.kinds.serves_gpu().map_err(refusal)?;
        let backend = match settings().gpu_backend {
            "direct" => Backend::Direct,
            "proxy" => Backend::Proxy,
            _ => Backend::Auto,
        };
        // SAFETY: the window serves the GPU, drops the proxy first, and has settled.
        let proxy = Arc::new(unsafe { Proxy::new(&CUDA, &self.engine, backend) }?);
        self.layers.set_proxy(proxy.clone());
        Ok(proxy)
    }

    /// A counter has a part that hosts raise, and one that kernels do.
    pub(crate) fn read_counter(&self, index: usize) -> Result<u64, Error> {
        let by_hosts = self.engine.counters().read(index)?;
        let by_kernels = self.layers.proxy().map_or(Ok(0), |proxy| proxy.count(index))?;
        Ok(by_hosts.wrapping_add(by_kernels))
    }

    #[inline]
    pub(crate) fn has_reached(&self, index: usize, by_hosts: u64, at_least: u64) -> bool {
        let proxy = self.layers.proxy();
        proxy.map_or(by_hosts >= at_least, |proxy| proxy.has_reached(index, by_hosts, at_least))
    }
}
