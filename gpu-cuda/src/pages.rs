//! Device memory as a NIC registers it.

use std::{
    ffi::c_int,
    hash::{DefaultHasher, Hash, Hasher},
    os::fd::{FromRawFd, OwnedFd},
};

use osc_rdma::{
    btl::DevicePages,
    memory::{DeviceError, Span},
};
use rustix::param::page_size;

use crate::{
    driver::{Result, SUCCESS},
    gpu::Gpu,
};

/// See [`Device::pages`](osc_rdma::memory::Device::pages).
pub(crate) fn around(gpu: &Gpu, memory: Span, granule: usize) -> Result<DevicePages> {
    let (driver, _entered) = (&gpu.driver, gpu.enter()?);
    if driver.is_managed(memory.start()) {
        return Err(DeviceError("managed memory may move".into()));
    }
    let (start, end) = (memory.start().addr(), memory.start().addr() + memory.len());
    let (mut low, mut high, mut ids) = (start, start, DefaultHasher::new());
    // Any piece of a reserved range may have been replaced.
    while high < end {
        let next = memory.start().with_addr(high);
        let allocation = driver.allocation_at(next)?;
        driver.allocation_id(next).hash(&mut ids);
        low = low.min(allocation.start().addr());
        high = allocation.start().addr() + allocation.len();
    }
    let low = low.max(start - start % granule) / page_size() * page_size();
    let high = high.min(end.next_multiple_of(granule)).next_multiple_of(page_size());
    let span = Span::new(memory.start().with_addr(low), high - low);
    Ok(DevicePages { span, device: gpu.device(), identity: ids.finish() })
}

pub(crate) fn dma_buf(gpu: &Gpu, pages: Span) -> Option<OwnedFd> {
    const IS_SUPPORTED: c_int = 124;
    const DMA_BUF: c_int = 1;
    let is_supported = gpu.driver.device_attribute(gpu.device(), IS_SUPPORTED) == Some(1);
    let export = gpu.driver.cuMemGetHandleForAddressRange.filter(|_| is_supported)?;
    let (mut file, _entered) = (-1, gpu.enter().ok()?);
    // SAFETY: it only writes its answer, which is a new descriptor.
    unsafe {
        (export(&mut file, pages.start(), pages.len(), DMA_BUF, 0) == SUCCESS)
            .then(|| OwnedFd::from_raw_fd(file))
    }
}
