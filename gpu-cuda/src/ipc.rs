//! Mapping the device memory of another process of this host.

use std::{ptr, sync::Arc};

use bytemuck::{Pod, Zeroable};
use osc_rdma::memory::{Allocation, DeviceError, Span};

use crate::{
    driver::{IpcHandle, Result, Uuid, call},
    gpu::Gpu,
};

/// What another process needs to map a span.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Share {
    gpu: Uuid,
    /// It names a whole allocation, in which the span starts at `offset`.
    handle: IpcHandle,
    offset: usize,
}

/// It fails for all memory but that of `cuMemAlloc`.
pub(crate) fn export(gpu: &Gpu, span: Span) -> Result<Vec<u8>> {
    let (driver, _entered) = (&gpu.driver, gpu.enter()?);
    let (mut base, mut len, mut handle) = (ptr::null_mut(), 0, IpcHandle::zeroed());
    // SAFETY: each call only writes its answers.
    unsafe {
        call!(driver, cuMemGetAddressRange_v2(&mut base, &mut len, span.start()))?;
        call!(driver, cuIpcGetMemHandle(&mut handle, base))?;
    }
    let offset = span.start().addr() - base.addr();
    if Span::new(base, len).slice(offset, span.len()).is_none() {
        return Err(DeviceError("it is not within one allocation".into()));
    }
    Ok(bytemuck::bytes_of(&Share { gpu: driver.uuid(gpu.device)?, handle, offset }).into())
}

pub(crate) fn attach(gpu: &Arc<Gpu>, share: &[u8], len: usize) -> Result<Allocation> {
    const ENABLE_PEER_ACCESS: u32 = 1;
    let share: Share = bytemuck::try_pod_read_unaligned(share)
        .map_err(|_| DeviceError("it is not CUDA memory".into()))?;
    let driver = &gpu.driver;
    let is_owner = |&device: &_| driver.uuid(device).is_ok_and(|uuid| uuid == share.gpu);
    let has_atomics = |owner| owner == gpu.device || driver.has_peer_atomics(gpu.device, owner);
    if !driver.devices()?.into_iter().find(is_owner).is_some_and(has_atomics) {
        return Err(DeviceError("it is on a GPU that this one's atomics do not reach".into()));
    }
    let (mut base, _entered) = (ptr::null_mut(), gpu.enter()?);
    // SAFETY: the driver counts how often a handle is opened, and `export` has checked the range.
    unsafe {
        call!(driver, cuIpcOpenMemHandle_v2(&mut base, share.handle, ENABLE_PEER_ACCESS))?;
        let owner = gpu.release_with(driver.cuIpcCloseMemHandle, base);
        Ok(Allocation::new(Span::new(base.wrapping_add(share.offset), len), owner))
    }
}
