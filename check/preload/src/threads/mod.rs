//! The order between a rank's threads.
//!
//! Order that comes from atomic variables cannot be seen. So the workers of libraries that synchronise that way, such
//! as OpenBLAS or LLVM's OpenMP, act as the thread that has started them: that hides races, and invents none.

mod openmp;
mod pthreads;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{
    rank::{self, Key, Rank},
    thread::Thread,
};

/// Whether the program has ever had a second thread that is an actor of its own.
static HAS_ACTORS: AtomicBool = AtomicBool::new(false);
static HAS_UNKNOWN_WORKERS: AtomicBool = AtomicBool::new(false);

/// Runs `body` for a thread of the program, if there is anything to order.
#[inline]
fn order<T>(body: impl FnOnce(&mut Rank, &Thread) -> T) -> Option<T> {
    let thread = (HAS_ACTORS.load(Relaxed) && rank::is_active()).then(Thread::of_program)??;
    thread.inside(|| rank::with(|rank| body(rank, thread)))
}

fn release(key: Key) {
    order(|rank, thread| rank.release_to(thread, key));
}

fn acquire(key: Key) {
    order(|rank, thread| rank.acquire_from(thread, key));
}

fn barrier<T>(key: Key, wait: impl FnOnce() -> T) -> T {
    let arrival = order(|rank, thread| rank.arrive(thread, key));
    let answer = wait();
    order(|rank, thread| rank.depart(thread, key, arrival.unwrap_or(0)));
    answer
}

/// What went unwatched here.
pub fn gap() -> Option<&'static str> {
    HAS_UNKNOWN_WORKERS
        .load(Relaxed)
        .then_some("races between the threads that a library other than libgomp has started")
}

/// Defines functions whose arguments are all words. Each body calls the next function of its name by the name in bars.
/// A cancelled thread unwinds through them, so they must hold nothing that needs dropping meanwhile.
macro_rules! functions {
    (@one $find:path; $name:ident ($($argument:ident),*) |$next:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        #[allow(clippy::too_many_arguments, reason = "these are the library's arguments")]
        unsafe extern "C-unwind" fn $name($($argument: usize),*) -> usize {
            let $next = |$($argument),*| {
                type Function = unsafe extern "C-unwind" fn($($argument: usize),*) -> usize;
                // SAFETY: these are its arguments, and an answer that is not there is not looked at.
                unsafe { std::mem::transmute::<usize, Function>($find($crate::next::next!(stringify!($name))))($($argument),*) }
            };
            $body
        }
    };
    ($find:path; $([$($name:ident)+] $arguments:tt |$next:ident| $body:expr;)*) => {
        $($($crate::threads::functions!(@one $find; $name $arguments |$next| $body);)+)*
    };
}
use functions;
