//! A context of the application's that we work in.
//!
//! The application may reset or destroy it, of which the driver tells nobody. Every way into it goes through
//! [`Context::enter`], which finds that out.

use std::{ffi::c_int, ptr, sync::Arc};

use osc_rdma::memory::{DeviceError, Span};

use crate::driver::{Driver, Entered, Handle, Result, Status, call};

pub(crate) struct Context {
    pub(crate) driver: Arc<Driver>,
    pub(crate) device: c_int,
    pub(crate) handle: Handle,
    /// An allocation that goes with the context, and its id.
    witness: (Span, u64),
}

impl Context {
    /// Takes the primary context of `device`, unless the application has only `other`, which may be null.
    /// A second context would take half a GiB, and turns on the GPU.
    ///
    /// # Safety
    /// `other` must be a live context of that device.
    pub(crate) unsafe fn take(driver: &Arc<Driver>, device: c_int, other: Handle) -> Result<Self> {
        let (mut handle, mut witness) = (other, ptr::null_mut());
        // SAFETY: the caller's promise, and each call writes its answer.
        unsafe {
            if other == Handle::NULL || driver.has_primary_context(device) {
                call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))?;
            }
            let _entered = driver.enter(handle)?;
            call!(driver, cuMemAlloc_v2(&mut witness, 1))?;
        }
        let witness = (Span::new(witness, 1), driver.allocation_id(witness));
        Ok(Self { driver: driver.clone(), device, handle, witness })
    }

    /// Whether it still has what we made in it.
    #[inline]
    pub(crate) fn is_alive(&self) -> bool {
        self.driver.allocation_id(self.witness.0.start()) == self.witness.1
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        if !self.is_alive() {
            return Err(DeviceError::reset());
        }
        // SAFETY: the context is alive.
        unsafe { self.driver.enter(self.handle) }
    }

    /// A value that passes `base` to `release` when it is dropped.
    ///
    /// # Safety
    /// That call must be sound.
    pub(crate) unsafe fn release_with(
        self: &Arc<Self>,
        release: unsafe extern "C" fn(*mut u8) -> Status,
        base: *mut u8,
    ) -> Release {
        Release { context: self.clone(), release, base: Span::new(base, 0) }
    }
}

/// See [`Context::release_with`].
pub(crate) struct Release {
    context: Arc<Context>,
    release: unsafe extern "C" fn(*mut u8) -> Status,
    base: Span,
}

impl Drop for Release {
    fn drop(&mut self) {
        // A context that is gone has taken its memory with it, and the address may be another's by now.
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the promise of `release_with`'s caller.
            unsafe { (self.release)(self.base.start()) };
        }
    }
}
