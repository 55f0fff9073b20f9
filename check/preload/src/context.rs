//! The program's outermost call of MPI on each thread.

use std::{cell::Cell, ffi::c_int};

use rsrdma_check_layer::WindowId;

use crate::{peers, rank};

/// What a call and the window's layer, which it leads to, tell each other.
#[derive(Clone, Copy, Default)]
pub struct Context {
    /// The function that the program has called, unless that is one of `rsrdma.h`.
    pub name: Option<&'static str>,
    /// Its assertions.
    pub modes: c_int,
    /// Whether its error has been reported.
    pub has_error: bool,
    /// Whether it cannot have synchronised.
    pub is_idle: bool,
    /// The window, the target and the number of the operation that it has started.
    pub operation: Option<((WindowId, usize), u64)>,
}

thread_local! {
    static CONTEXT: Cell<Context> = Cell::default();
}

impl Context {
    pub fn get() -> Self {
        CONTEXT.try_with(Cell::get).unwrap_or_default()
    }

    pub fn update(change: impl FnOnce(&mut Self)) {
        let mut context = Self::get();
        change(&mut context);
        _ = CONTEXT.try_with(|cell| cell.set(context));
    }

    /// Runs the program's outermost call.
    pub fn within<T>(name: &'static str, body: impl FnOnce() -> T) -> T {
        Self::update(|context| *context = Self { name: Some(name), ..Self::default() });
        let answer = body();
        if rank::is_active() {
            peers::after_call(!Self::get().is_idle);
        }
        Self::update(|context| *context = Self::default());
        answer
    }
}
