//! Registers device memory with a NIC. What works is found by trying.
//!
//! The device's driver may wait for the application, so it is asked outside the worker's lock, and only by the
//! application's threads.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use crate::{
    btl::{Btl, BtlError, DeviceKey, DevicePages, DeviceRdma, Registration},
    memory::Device,
    span::Span,
    warnings::Warnings,
    worker::{Handler, Worker, interface::InterfaceId},
};

/// Short buffers that lie near each other share a registration of so many bytes.
const BUFFER_GRANULE: usize = 2 << 20;

/// What has pinned device memory for a NIC.
#[derive(Clone, Copy, Debug)]
pub enum Pinning {
    /// Linux's dma-buf.
    DmaBuf,
    /// The device's peer-memory module, such as `nvidia_peermem`.
    PeerMemory,
}

/// Registers device `memory` as a window's would be, and deregisters it.
pub fn try_device_rdma(
    btl: &mut dyn Btl,
    device: &dyn Device,
    memory: Span,
) -> Result<Pinning, BtlError> {
    let (nic, pages) = (btl.device_rdma()?, pages(device, memory, 1)?);
    // SAFETY: no peer learns its key.
    let register =
        |dma_buf: Option<BorrowedFd<'_>>| unsafe { nic.register_window(memory, pages, dma_buf) };
    let (registration, pinning) = pin(device, pages, register)?;
    btl.deregister(registration);
    Ok(pinning)
}

fn pages(device: &dyn Device, memory: Span, granule: usize) -> Result<DevicePages, BtlError> {
    device.pages(memory, granule).map_err(|cause| BtlError::Unregistered(cause.0))
}

fn pin<T>(
    device: &dyn Device,
    pages: DevicePages,
    mut register: impl FnMut(Option<BorrowedFd<'_>>) -> Result<T, BtlError>,
) -> Result<(T, Pinning), BtlError> {
    let by_dma_buf = match device.dma_buf(pages).map(|file| register(Some(file.as_fd()))) {
        Some(Ok(registered)) => return Ok((registered, Pinning::DmaBuf)),
        Some(Err(cause)) => cause.to_string(),
        None => "the GPU's driver exports none".into(),
    };
    let both = |cause| {
        BtlError::Unregistered(format!("by dma-buf, {by_dma_buf}; by peer memory, {cause}"))
    };
    Ok((register(None).map_err(both)?, Pinning::PeerMemory))
}

/// Keeps a buffer registered for an operation that a thread will start which may not ask the device.
pub struct HeldBuffer(#[allow(dead_code)] Arc<(Span, DeviceKey)>);

/// A window's [`HeldBuffer`]s, oldest first, which is about the order of their use.
#[derive(Default)]
pub(crate) struct HeldBuffers(Mutex<VecDeque<Weak<(Span, DeviceKey)>>>);

impl HeldBuffers {
    pub(crate) fn insert(&self, buffer: Span, key: DeviceKey) -> HeldBuffer {
        let (held, mut all) =
            (Arc::new((buffer, key)), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        while all.front().is_some_and(|oldest| oldest.strong_count() == 0) {
            all.pop_front();
        }
        all.push_back(Arc::downgrade(&held));
        HeldBuffer(held)
    }

    pub(crate) fn find(&self, buffer: Span) -> Option<DeviceKey> {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let held = all.iter().filter_map(Weak::upgrade).find(|held| held.0.contains(buffer))?;
        Some(held.1.clone())
    }
}

/// Where it gives nothing, the data has to be staged, and the user has been told if that is news.
pub(crate) struct DeviceRegistrar<'a, H> {
    pub(crate) worker: &'a Worker<H>,
    pub(crate) interface: InterfaceId,
    pub(crate) device: &'a dyn Device,
    pub(crate) warnings: &'a Warnings,
}

impl<H: Handler> DeviceRegistrar<'_, H> {
    /// # Safety
    /// As for [`Btl::register`].
    pub(crate) unsafe fn window(&self, memory: Span) -> Option<Registration> {
        let pages = self.with_nic(|_| Ok(())).and_then(|()| pages(self.device, memory, 1));
        let (registration, by) = self.report(pages.and_then(|pages| {
            // SAFETY: the caller's promise.
            pin(self.device, pages, |dma_buf| unsafe {
                self.with_nic(|nic| nic.register_window(memory, pages, dma_buf))
            })
        }))?;
        tracing::info!(bytes = memory.len(), ?by, "the NIC reaches a window's device memory");
        Some(registration)
    }

    pub(crate) fn buffer(&self, memory: Span) -> Option<DeviceKey> {
        self.report(pages(self.device, memory, BUFFER_GRANULE).and_then(|pages| {
            self.with_nic(|nic| Ok(nic.find_buffer(pages)))?.unwrap_or_else(|| {
                let register = |dma_buf: Option<BorrowedFd<'_>>| {
                    self.with_nic(|nic| nic.register_buffer(pages, dma_buf))
                };
                Ok(pin(self.device, pages, register)?.0)
            })
        }))
    }

    fn with_nic<T>(
        &self,
        step: impl FnOnce(&mut dyn DeviceRdma) -> Result<T, BtlError>,
    ) -> Result<T, BtlError> {
        let outcome = self.worker.with(|locked| {
            Ok(locked.network.interface(self.interface).btl.device_rdma().and_then(step))
        });
        // The caller's next step finds that the worker has stopped.
        outcome.unwrap_or_else(|error| Err(BtlError::Unsupported(error.to_string())))
    }

    fn report<T>(&self, outcome: Result<T, BtlError>) -> Option<T> {
        match &outcome {
            Ok(_) | Err(BtlError::Unsupported(_)) => {}
            Err(cause) => self.warnings.device_unregistered(cause),
        }
        outcome.ok()
    }
}
