//! RDMA to and from device memory, which NVIDIA calls GPUDirect.

use std::{os::fd::BorrowedFd, sync::Arc};

use super::{
    region::{Registration, RemoteSlice},
    terms::{BtlError, Posted, Token},
};
use crate::span::Span;

/// Whole pages of device memory, as they are at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DevicePages {
    /// Where they are.
    pub span: Span,
    /// The device's number in this process.
    pub device: i32,
    /// It differs from that of all memory that has been at these addresses before.
    pub identity: u64,
}

/// A transport's name for registered device memory of this process.
#[derive(Clone, Debug)]
pub struct DeviceKey {
    /// As [`Registration::id`].
    pub id: u64,
    /// It keeps a buffer registered. A window needs none.
    pub hold: Option<Arc<()>>,
}

/// A transport whose NIC reaches device memory. It never waits for the device.
///
/// Any transport of its kind writes and reads such a peer's [`Registration`] as it does the host's. Once a
/// transfer is over, the device's kernels see its data.
pub trait DeviceRdma {
    /// As [`Btl::register`](super::Btl::register), for `memory` within `pages`. Without a `dma_buf` of
    /// those, the kernel's peer-memory module has to pin them.
    ///
    /// # Safety
    /// The same.
    unsafe fn register_window(
        &mut self,
        memory: Span,
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<Registration, BtlError>;

    /// Registers pages for this process's own transfers. The outcome is kept until it has been unused for a
    /// moment, since nobody hears when the pages are freed.
    fn register_buffer(
        &mut self,
        pages: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<DeviceKey, BtlError>;

    /// That outcome, if it is still kept.
    fn find_buffer(&mut self, pages: DevicePages) -> Option<Result<DeviceKey, BtlError>>;

    /// As [`Btl::write`](super::Btl::write) or else [`Btl::read`](super::Btl::read), with `local` in the
    /// memory of `key`.
    ///
    /// # Safety
    /// The same.
    unsafe fn transfer(
        &mut self,
        is_write: bool,
        local: (Span, &DeviceKey),
        remote: RemoteSlice,
        token: Token,
    ) -> Result<Posted, BtlError>;
}
