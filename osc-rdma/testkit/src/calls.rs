//! MPI's operations by name, so that scenarios read like programs.

use osc_rdma::{Call, CallOptions, Result, Target, Window, layout::Buffer, reduce::Op};

/// The operations of a [`Window`].
///
/// # Safety
/// Each is as unsafe as [`Window::issue`].
#[allow(missing_docs, clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]
pub trait Calls {
    unsafe fn call(&self, call: Call<'_>, target: Target<'_>, notify: Option<usize>) -> Result<()>;

    unsafe fn put(&self, origin: Buffer<'_>, target: Target<'_>) -> Result<()> {
        self.call(Call::Put { origin }, target, None)
    }

    unsafe fn get(&self, result: Buffer<'_>, target: Target<'_>) -> Result<()> {
        self.call(Call::Get { result }, target, None)
    }

    unsafe fn accumulate(&self, origin: Buffer<'_>, target: Target<'_>, op: Op) -> Result<()> {
        self.call(Call::Accumulate { origin, op }, target, None)
    }

    unsafe fn get_accumulate(
        &self,
        origin: Buffer<'_>,
        result: Buffer<'_>,
        target: Target<'_>,
        op: Op,
    ) -> Result<()> {
        self.call(Call::GetAccumulate { origin, result, op }, target, None)
    }

    unsafe fn compare_and_swap(
        &self,
        origin: *const u8,
        compare: *const u8,
        result: *mut u8,
        target: Target<'_>,
    ) -> Result<()> {
        self.call(Call::CompareSwap { origin, compare, result }, target, None)
    }

    unsafe fn put_notify(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        counter: usize,
    ) -> Result<()> {
        self.call(Call::Put { origin }, target, Some(counter))
    }

    unsafe fn accumulate_notify(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        op: Op,
        counter: usize,
    ) -> Result<()> {
        self.call(Call::Accumulate { origin, op }, target, Some(counter))
    }
}

impl Calls for Window {
    unsafe fn call(&self, call: Call<'_>, target: Target<'_>, notify: Option<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.issue(call, target, CallOptions { notify, ..CallOptions::default() }) }
    }
}

/// A window's operations in their forms with a request, which wait for nothing.
pub struct Requests<'a>(pub &'a Window);

impl Calls for Requests<'_> {
    unsafe fn call(&self, call: Call<'_>, target: Target<'_>, notify: Option<usize>) -> Result<()> {
        let options = CallOptions { notify, is_request: true, ..CallOptions::default() };
        // SAFETY: the caller's promise.
        unsafe { self.0.issue(call, target, options) }
    }
}
