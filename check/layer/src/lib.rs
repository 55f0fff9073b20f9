//! The layer that shows a window's calls to the checker.
//!
//! The checker itself is in the library that `rsrdma exec --check` preloads, since it has to stand before other
//! functions too. This crate is all that the engine's library has of it. The two are built together, and so can
//! exchange Rust's own types. Neither frees what the other has allocated.
//!
//! This crate is internal to rsrdma, and may change in any release.

use std::{ffi::c_int, fmt::Display, sync::OnceLock};

use osc_rdma::{
    Call, CallOptions, IndexedCall, Invocation, Result, Rma, RowObserver, Synchronisation, Target,
    Window, memory::Span,
};
use rsrdma_abi::Comm;

/// What all ranks of a window know it by.
pub type WindowId = u64;

/// A window that all its ranks have just made.
pub struct NewWindow<'a> {
    /// The name of its constructor.
    pub constructor: &'static str,
    /// Its ranks.
    pub comm: Comm,
    /// This rank's displacement unit.
    pub unit: usize,
    /// The engine's window.
    pub window: &'a Window,
}

/// One operation.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "these are the arguments of `Rma::issue`")]
pub struct Operation<'a> {
    pub name: &'static str,
    pub call: Call<'a>,
    pub target: Target<'a>,
    pub options: CallOptions,
}

/// Makes a call, and says whether it took effect. The checker runs it once.
pub type Body<'a> = &'a mut dyn FnMut() -> bool;

/// The checker, as the engine's library sees it.
pub trait Checker: Sync {
    /// Is collective. It gives `None` on all ranks for a window that it does not check.
    fn admit(&self, window: NewWindow<'_>) -> Option<WindowId>;
    /// Stands around an operation.
    fn issue(&self, window: WindowId, operation: Operation<'_>, body: Body<'_>);
    /// Stands around an indexed call, which comes with [`Window::first_rows`].
    fn issue_rows(
        &self,
        window: WindowId,
        name: &'static str,
        rows: (IndexedCall<'_>, &[u64]),
        body: Body<'_>,
    );
    /// Stands around a synchronisation call.
    fn synchronise(&self, window: WindowId, call: Synchronisation<'_>, body: Body<'_>);
    /// Stands around `MPI_Win_attach`.
    fn attach(&self, window: WindowId, memory: Span, body: Body<'_>);
    /// Stands around `MPI_Win_detach`.
    fn detach(&self, window: WindowId, start: usize, body: Body<'_>);
    /// Stands around a function of `rsrdma.h` that is no operation.
    fn other(&self, window: WindowId, name: &'static str, body: &mut dyn FnMut());
    /// Stands around the collective part of `MPI_Win_free`.
    fn close(&self, window: WindowId, body: Body<'_>);
    /// Is told of an erroneous call, before its error is raised. Its name and its error's class may be unknown.
    fn note_error(&self, call: Option<&str>, class: Option<c_int>, cause: &dyn Display);
}

/// The type of the preloaded library's `RSRDMA_CHECKER`.
pub type Exported = &'static dyn Checker;

/// The checker, if the process has one.
#[inline]
pub fn checker() -> Option<Exported> {
    static FOUND: OnceLock<Option<Exported>> = OnceLock::new();
    // SAFETY: it only looks the name up, and the object of that name has this type.
    *FOUND.get_or_init(|| unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"RSRDMA_CHECKER".as_ptr());
        // The program must not find our failure among its own.
        libc::dlerror();
        found.cast::<Exported>().as_ref().copied()
    })
}

/// A window whose calls the checker sees.
pub struct Checked<'a> {
    /// What [`Checker::admit`] has given.
    pub id: WindowId,
    /// What this wraps.
    pub inner: &'a dyn Rma,
}

impl Checked<'_> {
    /// Has the checker stand `around` a call, which `took_effect` or not.
    fn show<T>(
        &self,
        around: impl FnOnce(Exported, Body<'_>),
        took_effect: fn(&T) -> bool,
        mut call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (checker, mut outcome) = (checker().expect("it has admitted the window"), None);
        around(checker, &mut || {
            let made = outcome.insert(call());
            if let Some(error) = self.window().take_tolerated() {
                checker.note_error(None, None, &error);
            }
            made.as_ref().is_ok_and(took_effect)
        });
        outcome.expect("the checker makes the call")
    }
}

impl Rma for Checked<'_> {
    fn inner(&self) -> &dyn Rma {
        self.inner
    }

    unsafe fn issue(
        &self,
        invocation: Invocation,
        call: Call<'_>,
        target: Target<'_>,
        options: CallOptions,
    ) -> Result<()> {
        let operation = Operation { name: invocation.name, call, target, options };
        // SAFETY: the caller's promise.
        let issue = || unsafe { self.inner.issue(invocation, call, target, options) };
        self.show(|checker, body| checker.issue(self.id, operation, body), |()| true, issue)
    }

    unsafe fn issue_indexed(
        &self,
        invocation: Invocation,
        call: IndexedCall<'_>,
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let issue = || unsafe { self.inner.issue_indexed(invocation, call, observe) };
        let stride = call.layout.extent().unsigned_abs().saturating_mul(call.width);
        let (name, firsts) = (invocation.name, self.window().first_rows(stride.max(1)));
        self.show(
            |checker, body| checker.issue_rows(self.id, name, (call, &firsts), body),
            |()| true,
            issue,
        )
    }

    fn synchronise(&self, call: Synchronisation<'_>) -> Result<bool> {
        let make = || self.inner.synchronise(call);
        self.show(
            |checker, body| checker.synchronise(self.id, call, body),
            |&is_over| is_over,
            make,
        )
    }

    unsafe fn attach(&self, memory: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        let attach = || unsafe { self.inner.attach(memory) };
        self.show(|checker, body| checker.attach(self.id, memory, body), |()| true, attach)
    }

    fn detach(&self, start: *const u8) -> Result<()> {
        let detach = || self.inner.detach(start);
        self.show(|checker, body| checker.detach(self.id, start.addr(), body), |()| true, detach)
    }

    fn other(&self, name: &'static str, awaits_peers: bool, body: &mut dyn FnMut()) {
        let checker = checker().expect("it has admitted the window");
        checker.other(self.id, name, &mut || self.inner.other(name, awaits_peers, body));
    }

    fn close(&self) -> Result<()> {
        self.show(|checker, body| checker.close(self.id, body), |()| true, || self.inner.close())
    }
}
