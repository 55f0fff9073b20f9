//! Windows in a GPU's memory.

use std::mem::ManuallyDrop;

use bytemuck::Pod;
use cudarc::driver::{CudaViewMut, DevicePtrMut};

use super::{Window, flavor::Device};
use crate::{Result, ToRank, data::gpu::gpu_error};

impl<T: Pod> Window<'_, T, Device> {
    /// The number of elements in `rank`'s part. This does not communicate.
    pub fn len_of(&self, rank: impl ToRank) -> Result<usize> {
        Ok(self.handle.extent(rank.to_rank()?)?.len)
    }

    /// Lends this rank's part to `body`, for copies and kernels, and then waits for those to end.
    ///
    /// As on a window in host memory, it holds the exclusive lock on this rank meanwhile.
    pub fn local<R>(&mut self, body: impl FnOnce(&mut CudaViewMut<'_, T>) -> R) -> Result<R> {
        let (stream, start, len) = (&self.state, self.part.addr() as u64, self.part.len());
        self.handle.alone(|| {
            // SAFETY: the part is zeroed memory of this stream's GPU, which the slice never frees.
            let mut part = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(start, len) });
            let result = body(&mut part.as_view_mut());
            drop(part.device_ptr_mut(stream));
            let ended = stream.synchronize();
            ManuallyDrop::into_inner(part).leak();
            ended.map(|()| result).map_err(gpu_error)
        })?
    }
}
