//! Allocates, writes and reads device memory of our own. Each call waits for its outcome.

use std::{ptr, sync::Arc};

use osc_rdma::memory::{Allocation, Span};

use crate::{
    driver::{Result, call},
    gpu::Gpu,
    gpus::Gpus,
    stream::CudaStream,
};

fn stream_on(gpu: &Arc<Gpu>) -> Result<CudaStream> {
    CudaStream::new(Gpus::new(gpu.clone()).into())
}

/// # Safety
/// `to` must have room for the bytes.
pub(crate) unsafe fn upload(gpu: &Arc<Gpu>, to: *mut u8, bytes: &[u8]) -> Result<()> {
    let pinned = gpu.pinned.allocate(bytes.len())?;
    // SAFETY: the caller's promise, and the pinned memory has room too.
    unsafe {
        pinned.span().start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        stream_on(gpu)?.copy(to, pinned.span().start(), bytes.len())
    }
}

/// # Safety
/// `from` must have as many bytes.
pub(crate) unsafe fn download(gpu: &Arc<Gpu>, bytes: &mut [u8], from: *mut u8) -> Result<()> {
    let pinned = gpu.pinned.allocate(bytes.len())?;
    // SAFETY: the caller's promise, and the pinned memory has room too.
    unsafe {
        stream_on(gpu)?.copy(pinned.span().start(), from, bytes.len())?;
        pinned.span().start().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len());
    }
    Ok(())
}

/// `len` bytes of zeros.
pub(crate) fn allocate(gpu: &Arc<Gpu>, len: usize, align: usize) -> Result<Allocation> {
    /// What `cuMemAlloc` gives unasked.
    const ALIGNED: usize = 256;
    /// Each later copy doubles them.
    static FIRST_ZEROS: [u8; 4096] = [0; _];
    let padded = len.saturating_add(align.saturating_sub(ALIGNED));
    let (mut base, _entered) = (ptr::null_mut(), gpu.enter()?);
    // SAFETY: the aligned bytes lie within the padded ones, which stay until `owner` frees them.
    unsafe {
        call!(gpu.driver, cuMemAlloc_v2(&mut base, padded))?;
        let owner = gpu.context.release_with(gpu.driver.cuMemFree_v2, base);
        let start = base.map_addr(|address| address.next_multiple_of(align));
        let (mut zeroed, mut stream) = (len.min(FIRST_ZEROS.len()), stream_on(gpu)?);
        upload(gpu, start, &FIRST_ZEROS[..zeroed])?;
        while zeroed < len {
            let more = zeroed.min(len - zeroed);
            stream.copy(start.add(zeroed), start, more)?;
            zeroed += more;
        }
        Ok(Allocation::new(Span::new(start, len), owner))
    }
}
