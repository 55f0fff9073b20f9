//! The proxy as a layer around a window: the calls that have to wait for what the GPU has started.

use osc_rdma::{Result, Rma, Synchronisation};

use super::Proxy;

/// A window that has a proxy.
pub struct Proxied<'a> {
    /// The proxy.
    pub proxy: &'a Proxy,
    /// The window.
    pub inner: &'a dyn Rma,
}

impl Rma for Proxied<'_> {
    fn inner(&self) -> &dyn Rma {
        self.inner
    }

    /// An error of the GPU's still leaves the call to be made.
    fn synchronise(&self, call: Synchronisation<'_>) -> Result<bool> {
        let on_gpu = match call {
            Synchronisation::Flush(_) | Synchronisation::FlushLocal(_) => self.proxy.drain(),
            Synchronisation::Unlock(_) => self.proxy.end_epoch(),
            _ => Ok(()),
        };
        on_gpu.and(self.inner.synchronise(call))
    }

    fn close(&self) -> Result<()> {
        self.proxy.close()?;
        self.inner.close()
    }
}
