//! A `lock_all` epoch that is a value, and not a scope.

use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::{Epoch, Passive, Reach, passive::Completion};
use crate::{
    Result, Window,
    flavor::{Allocated, Flavor},
};

/// A window on which this rank has a shared lock on every rank. Made by [`Window::into_locked`].
///
/// It owns its window, so a struct can hold several. Operations are made in short scopes, at whose end they are
/// complete and their buffers are free. Dropping it unlocks the window and drops that, which is collective.
///
/// ```
/// # use rsrdma::{prelude::*, Locked, Result};
/// struct Queue<'mpi> {
///     tail: Locked<'mpi, usize>,
///     items: Locked<'mpi, f64>,
/// }
///
/// impl Queue<'_> {
///     fn push(&self, item: f64) -> Result<()> {
///         let slot = self.tail.with_flush(|tail| tail.fetch_and_op_now(1, 0, 0, Sum))?;
///         self.items.with_flush(|items| items.put(item, 0, slot))
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Locked<'mpi, T: Pod, F: Flavor = Allocated>(Window<'mpi, T, F>);

impl<'mpi, T: Pod, F: Flavor> Window<'mpi, T, F> {
    /// Takes the locks of [`lock_all`](Self::lock_all) for as long as the result lives. This is not collective.
    ///
    /// With the hint [`no_locks`](crate::WindowBuilder::no_locks) it fails, and drops the window.
    pub fn into_locked(self) -> Result<Locked<'mpi, T, F>> {
        // SAFETY: no assertion is made.
        self.handle.noting(unsafe { self.handle.lock_all(0) })?;
        Ok(Locked(self))
    }
}

impl<'mpi, T: Pod, F: Flavor> Locked<'mpi, T, F> {
    /// The window, for the calls that need no exclusive borrow.
    pub fn window(&self) -> &Window<'mpi, T, F> {
        &self.0
    }

    /// As [`Epoch::with_flush`].
    #[inline(always)]
    pub fn with_flush<'batch, R>(
        &'batch self,
        body: impl FnOnce(&Epoch<'batch, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        self.0.handle.noting(Completion::Remote.scope(&self.0, Reach::All, body, drop))
    }

    /// As [`Epoch::with_flush_local`].
    #[inline(always)]
    pub fn with_flush_local<'batch, R>(
        &'batch self,
        body: impl FnOnce(&Epoch<'batch, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        self.0.handle.noting(Completion::Local.scope(&self.0, Reach::All, body, drop))
    }

    /// Completes all operations at their targets, releases the locks, and gives the window back.
    pub fn unlock(self) -> Window<'mpi, T, F> {
        let this = ManuallyDrop::new(self);
        this.0.handle.unlock_all();
        // SAFETY: `this` is neither used again nor dropped.
        unsafe { std::ptr::read(&this.0) }
    }
}

impl<T: Pod, F: Flavor> Drop for Locked<'_, T, F> {
    fn drop(&mut self) {
        self.0.handle.unlock_all();
    }
}
