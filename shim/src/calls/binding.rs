//! How a face's calls get to a window, and back with an error.

use std::{ffi::c_int, fmt::Display};

use rsrdma_abi::{SUCCESS, Win};

use crate::{
    face::constants,
    fault::{Fault, contain},
    window::Window,
};

/// The part of a face that is compiled into each call.
pub trait Binding {
    /// A number of elements.
    type Count: Copy + PartialEq + Display + TryInto<usize>;
    /// A displacement unit.
    type Unit: Copy + TryInto<usize> + TryFrom<usize>;

    /// The library's [`handle_mask`](rsrdma_abi::Abi::handle_mask).
    fn handle_mask() -> usize;

    /// The window with this handle, if it is one of ours.
    ///
    /// # Safety
    /// The handle must be a window's or null, and the window must not be freed during `'a`.
    unsafe fn find_window<'a>(win: Win) -> Option<&'a Window>;

    /// As [`find_window`](Self::find_window), for a handle that has come through this face's own calls.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn window<'a>(win: Win) -> Option<&'a Window> {
        // SAFETY: the caller's promise.
        unsafe { Self::find_window(win) }
    }

    /// Has the window's error handler called, unless the library will do that, and gives the code to return.
    ///
    /// # Safety
    /// As for [`find_window`](Self::find_window).
    unsafe fn raise(win: Win, code: c_int) -> c_int;
}

/// Runs the body of one of a window's calls, and gives MPI's code for its result.
#[inline(always)]
pub unsafe fn serve<B: Binding>(
    win: Win,
    name: &str,
    body: impl FnOnce(&Window) -> Result<(), Fault>,
) -> c_int {
    let win = Win(win.0 & B::handle_mask());
    // SAFETY: the program passes a window or null.
    unsafe {
        let Some(window) = B::window(win) else { return B::raise(win, constants().err_win) };
        contain(|| body(window))
            .map_or_else(|fault| B::raise(win, fault.raise(name, win)), |()| SUCCESS)
    }
}

/// Defines calls. Each body has its window, and may use `?`. One with a shortcut, which must not panic, tries that
/// first on a window without layers.
macro_rules! calls {
    ($($mpi_name:literal $name:ident($($argument:ident: $type:ty),*) |$win:ident, $window:ident| $body:expr
       $(, unless $shortcut:expr)?;)*) => {$(
        #[inline(always)]
        pub unsafe extern "C" fn $name<B: Binding>($($argument: $type),*) -> c_int {
            #[inline(never)]
            unsafe extern "C" fn fully<B: Binding>($($argument: $type),*) -> c_int {
                // SAFETY: the program keeps MPI's rules.
                unsafe {
                    serve::<B>($win, $mpi_name, |$window| {
                        $body;
                        Ok(())
                    })
                }
            }
            // SAFETY: as above.
            unsafe {
                $(if let Some($window) = B::window(Win($win.0 & B::handle_mask()))
                    && !$window.layers.see_other_calls()
                    && $shortcut
                {
                    return rsrdma_abi::SUCCESS;
                })?
                fully::<B>($($argument),*)
            }
        }
    )*};
}
pub(super) use calls;
