//! A window's calls as one trait, so that a layer such as the profile can stand around it.
//!
//! A layer names what it wraps, and overrides the calls that concern it. The others pass through.

use std::time::Duration;

use super::{Call, CallOptions, IndexedCall, LockKind, RowObserver, Target, Window};
use crate::{error::Result, span::Span};

/// How the program has asked for an operation.
#[derive(Clone, Copy)]
pub struct Invocation {
    /// The function that it called, such as `MPI_Rput`.
    pub name: &'static str,
    /// How long it took to analyse the datatypes, if the target's was new.
    pub analysis: Option<Duration>,
}

/// A call that opens or closes an epoch, or completes operations. A rank of `None` stands for all.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "these are MPI's calls")]
pub enum Synchronisation<'a> {
    Fence { no_succeed: bool },
    Post { origins: &'a [usize], no_check: bool },
    Start { targets: &'a [usize], no_check: bool },
    Complete,
    Wait,
    Test,
    Lock { rank: usize, kind: LockKind, no_check: bool },
    LockAll { no_check: bool },
    Unlock(Option<usize>),
    Flush(Option<usize>),
    FlushLocal(Option<usize>),
    Sync,
}

/// A [`Window`], or a layer around one.
pub trait Rma {
    /// What this wraps. A window gives itself.
    fn inner(&self) -> &dyn Rma;

    /// The window beneath all layers.
    fn window(&self) -> &Window {
        self.inner().window()
    }

    /// [`Window::issue`].
    ///
    /// # Safety
    /// As for that.
    unsafe fn issue(
        &self,
        invocation: Invocation,
        call: Call<'_>,
        target: Target<'_>,
        options: CallOptions,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner().issue(invocation, call, target, options) }
    }

    /// [`Window::issue_indexed`].
    ///
    /// # Safety
    /// As for that.
    unsafe fn issue_indexed(
        &self,
        invocation: Invocation,
        call: IndexedCall<'_>,
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner().issue_indexed(invocation, call, observe) }
    }

    /// Makes the call. It returns false only for a `Test` whose epoch is not over.
    fn synchronise(&self, call: Synchronisation<'_>) -> Result<bool> {
        self.inner().synchronise(call)
    }

    /// [`Window::attach`].
    ///
    /// # Safety
    /// As for that.
    unsafe fn attach(&self, memory: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner().attach(memory) }
    }

    /// [`Window::detach`].
    fn detach(&self, start: *const u8) -> Result<()> {
        self.inner().detach(start)
    }

    /// Runs `body` once, as any other function of this name. It `awaits_peers` or not.
    fn other(&self, name: &'static str, awaits_peers: bool, body: &mut dyn FnMut()) {
        self.inner().other(name, awaits_peers, body);
    }

    /// [`Window::close`].
    fn close(&self) -> Result<()> {
        self.inner().close()
    }
}

impl Rma for Window {
    fn inner(&self) -> &dyn Rma {
        self
    }

    fn window(&self) -> &Window {
        self
    }

    unsafe fn issue(
        &self,
        _: Invocation,
        call: Call<'_>,
        target: Target<'_>,
        options: CallOptions,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Window::issue(self, call, target, options) }
    }

    unsafe fn issue_indexed(
        &self,
        _: Invocation,
        call: IndexedCall<'_>,
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Window::issue_indexed(self, call, observe) }
    }

    #[inline(always)]
    fn synchronise(&self, call: Synchronisation<'_>) -> Result<bool> {
        use Synchronisation::*;
        match call {
            Fence { no_succeed } => self.active().fence(no_succeed)?,
            Post { origins, no_check } => self.active().post(origins, no_check)?,
            Start { targets, no_check } => self.active().start(targets, no_check)?,
            Complete => self.active().complete()?,
            Wait => self.active().wait()?,
            Test => return self.active().test(),
            Lock { rank, kind, no_check } => self.passive().lock(rank, kind, no_check)?,
            LockAll { no_check } => self.passive().lock_all(no_check)?,
            Unlock(Some(rank)) => self.passive().unlock(rank)?,
            Unlock(None) => self.passive().unlock_all()?,
            Flush(Some(rank)) => self.flush(rank)?,
            Flush(None) => self.flush_all()?,
            FlushLocal(Some(rank)) => self.flush_local(rank)?,
            FlushLocal(None) => self.flush_local_all()?,
            Sync => self.sync(),
        }
        Ok(true)
    }

    unsafe fn attach(&self, memory: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Window::attach(self, memory) }
    }

    fn detach(&self, start: *const u8) -> Result<()> {
        Window::detach(self, start)
    }

    fn other(&self, _: &'static str, _: bool, body: &mut dyn FnMut()) {
        body();
    }

    fn close(&self) -> Result<()> {
        Window::close(self)
    }
}
