//! Makes the application's blocking copies wait for their data.
//!
//! By default, `cudaMemcpy` from pageable memory or within the GPU, and `cudaMemset`, return before they have
//! written it. CUDA keeps the order on the default stream, but not for our stream or for other processes.
//! CUDA-aware MPIs turn that off, and their programs count on it. There are three means:
//!
//! | Means | Covers | But |
//! |---|---|---|
//! | The context's `SYNC_MEMOPS` | all memory | Setting it waits for running kernels, and spoils a capture. `cudaSetDeviceFlags` clears it, and drivers before 12.1 lack it |
//! | An allocation's | its later copies | It does nothing for pools and `cuMemCreate` |
//! | Waiting for the default streams | earlier copies | They may hold a kernel that waits for this very call |

use std::{
    ffi::c_uint,
    thread,
    time::{Duration, Instant},
};

use crate::{
    driver::{DeviceMemory, Driver, Handle, NOT_READY, Result, SUCCESS, SYNC_MEMOPS, call},
    gpu::Gpu,
};

const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;

/// The longest wait for the default streams.
const PATIENCE: Duration = Duration::from_secs(1);

/// Sees to it that no blocking call, past or future, leaves the `memory` at `address` unwritten.
#[inline]
pub(crate) fn enforce(gpu: &Gpu, address: *const u8, memory: DeviceMemory) -> Result<()> {
    let is_settled = memory.has_blocking_copies && memory.context != Handle::NULL;
    if is_settled { Ok(()) } else { settle(gpu, address, memory) }
}

#[inline(never)]
fn settle(gpu: &Gpu, address: *const u8, memory: DeviceMemory) -> Result<()> {
    let driver = &*gpu.driver;
    // Memory without a context is most likely copied to in the calling thread's.
    let context = match memory.context {
        Handle::NULL if driver.current_device() == Some(gpu.device()) => driver.current_context(),
        Handle::NULL => gpu.context.handle,
        owner => owner,
    };
    if context == gpu.context.handle {
        enforce_in_context(gpu)?;
    }
    // SAFETY: live memory has a live context, and so has a thread with a device. The driver checks the address.
    unsafe {
        let _entered = driver.enter(context)?;
        if memory.context != Handle::NULL {
            (driver.cuPointerSetAttribute)(&1, SYNC_MEMOPS, address.addr());
        }
        if flags(driver)? & CONTEXT_SYNC_MEMOPS == 0 {
            await_default_streams(gpu);
        }
    }
    Ok(())
}

/// Sets the flag of the GPU's context, unless kernels may be waiting for this process.
pub(crate) fn enforce_in_context(gpu: &Gpu) -> Result<()> {
    let (_entered, leases) = (gpu.enter()?, gpu.leases());
    let flags = flags(&gpu.driver)?;
    if let (0, Some(set_flags)) = (*leases, gpu.driver.cuCtxSetFlags)
        && flags & CONTEXT_SYNC_MEMOPS == 0
    {
        // SAFETY: it changes only that flag. If it fails, the other means remain.
        unsafe { set_flags(flags | CONTEXT_SYNC_MEMOPS) };
    }
    Ok(())
}

/// Those of the current context.
fn flags(driver: &Driver) -> Result<c_uint> {
    let mut flags = 0;
    // SAFETY: it only writes the answer.
    unsafe { call!(driver, cuCtxGetFlags(&mut flags)) }.map(|()| flags)
}

fn await_default_streams(gpu: &Gpu) {
    const LEGACY: Handle = Handle(1);
    const PER_THREAD: Handle = Handle(2);
    // A first query creates the thread's stream, and adding a stream may wait for running kernels.
    let (driver, may_wait) = (&gpu.driver, *gpu.leases() == 0);
    let is_busy = |stream| {
        let mut capture = 0;
        // SAFETY: every context has these streams. A query would spoil a capture.
        unsafe {
            (driver.cuStreamIsCapturing)(stream, &mut capture) == SUCCESS
                && capture == 0
                && (driver.cuStreamQuery)(stream) == NOT_READY
        }
    };
    let start = Instant::now();
    while (is_busy(LEGACY) || may_wait && is_busy(PER_THREAD)) && start.elapsed() < PATIENCE {
        thread::yield_now();
    }
}
