//! Windows in a GPU's memory, and the GPU's buffers as the origin's side of a transfer.

use std::{mem::ManuallyDrop, ptr, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError};

use super::{Extent, Handle, Window, flavor::Device};
use crate::{
    Error, ErrorKind, Rank, Result,
    data::{Origin, Raw, Readable, Writable},
    epoch::Locate,
    flavor::Allocated,
};

pub(super) fn gpu_error(cause: DriverError) -> Error {
    ErrorKind::Gpu(cause.to_string()).into()
}

impl<T: Pod> Window<'_, T, Device> {
    /// The number of elements in `rank`'s part. This does not communicate.
    pub fn len_of(&self, rank: Rank) -> Result<usize> {
        Ok(self.handle.extent(rank)?.len)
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

macro_rules! targets {
    ($($rank:ty),*) => {$(
        impl Locate<Device> for $rank {
            #[inline]
            fn locate(self, handle: &Handle<'_>) -> Result<(Rank, Extent)> {
                Locate::<Allocated>::locate(self, handle)
            }
        }
    )*};
}
targets!(Rank, usize);

/// The buffer at `start`, once `stream` has run dry. cudarc has made the stream wait for the buffer's other users.
fn idle<T: Pod>(
    handle: &Handle<'_>,
    stream: &Arc<CudaStream>,
    start: u64,
    len: usize,
) -> Result<Raw> {
    if !handle.is_on_gpu {
        return Err(
            ErrorKind::Gpu("a GPU's buffer needs a window from allocate_on_gpu".into()).into()
        );
    }
    stream.synchronize().map_err(gpu_error)?;
    Ok(Raw::contiguous(ptr::slice_from_raw_parts(start as *const T, len)))
}

macro_rules! sources {
    ($($view:ident),*) => {$(
        impl<T: Pod> Readable<T> for $view<'_, T> {
            fn for_reading(&self, handle: &Handle<'_>) -> Result<Origin<'_, T>> {
                let stream = cudarc::driver::DeviceSlice::stream(self);
                let (start, _) = self.device_ptr(stream);
                idle::<T>(handle, stream, start, self.len()).map(Origin::Borrowed)
            }
        }
    )*};
}
sources!(CudaView, CudaViewMut);

impl<T: Pod> Writable<T> for CudaViewMut<'_, T> {
    fn for_writing(&mut self, handle: &Handle<'_>) -> Result<Raw> {
        let stream = cudarc::driver::DeviceSlice::stream(self).clone();
        let (start, _) = self.device_ptr_mut(&stream);
        idle::<T>(handle, &stream, start, self.len())
    }
}
