//! cudarc's views as the origin's side of a transfer.

#![forbid(unsafe_code)]

use std::{ptr, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{
    CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, DriverError,
};

use super::buffer::{Origin, Raw, Readable, Writable};
use crate::{Error, ErrorKind, Result, window::Handle};

pub fn gpu_error(cause: DriverError) -> Error {
    ErrorKind::Gpu(cause.to_string()).into()
}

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
                let stream = DeviceSlice::stream(self);
                let (start, _) = self.device_ptr(stream);
                idle::<T>(handle, stream, start, self.len()).map(Origin::Borrowed)
            }
        }
    )*};
}
sources!(CudaView, CudaViewMut);

impl<T: Pod> Writable<T> for CudaViewMut<'_, T> {
    fn for_writing(&mut self, handle: &Handle<'_>) -> Result<Raw> {
        let stream = DeviceSlice::stream(self).clone();
        let (start, _) = self.device_ptr_mut(&stream);
        idle::<T>(handle, &stream, start, self.len())
    }
}
