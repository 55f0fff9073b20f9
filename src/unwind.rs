//! What happens on a panic, at no cost until there is one.
//!
//! Scopes catch the panic instead of holding a guard: the compiler does not inline a guard's destructor,
//! and that costs a tenth of a small operation.

#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::{Result, sys};

/// Runs `body` and then `close`, even if `body` fails or panics.
///
/// Each outcome has its own copy of `close`, in which the compiler knows what `body` did.
#[inline(always)]
pub fn finally<R>(body: impl FnOnce() -> Result<R>, close: impl Fn()) -> Result<R> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => {
            close();
            Ok(value)
        }
        Ok(Err(error)) => {
            close();
            Err(error)
        }
        Err(panic) => {
            close();
            resume_unwind(panic)
        }
    }
}

/// Runs `body`, and aborts the job if it panics: other ranks are waiting for this one in `place`.
#[inline(always)]
pub fn abort_on_panic<R>(place: &str, body: impl FnOnce() -> R) -> R {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| sys::abort(format_args!("panicked in {place}")))
}
