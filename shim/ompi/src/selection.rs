//! Open MPI's choice of the osc component that serves a window.

use std::ffi::c_int;

use rsrdma_abi::{Comm, SUCCESS, Win};

use crate::{
    abi::{Hints, Widths},
    library::{OpenMpi, Series},
};

/// What Open MPI passes to a component for it to make a window.
pub struct CreateArguments<W: Widths> {
    /// The window, which has no module yet.
    pub win: Win,
    /// The memory of a created window, or the place for that of an allocated or shared one.
    pub base: *mut *mut u8,
    /// The bytes of this rank's part.
    pub size: usize,
    /// The displacement unit.
    pub unit: W::Unit,
    /// The ranks.
    pub comm: Comm,
    /// The application's info keys.
    pub hints: Hints,
    /// One of `MPI_WIN_FLAVOR_*`.
    pub flavor: c_int,
    /// The place for the window's memory model.
    pub model: *mut c_int,
}

impl OpenMpi {
    /// Has Open MPI query every osc component again, and make the window with the best one. That is
    /// collective if any accepts. False if none does, or if that one fails.
    ///
    /// # Safety
    /// The arguments must be Open MPI's, for a window that is being made and has no module.
    pub unsafe fn select_again<W: Widths>(&self, arguments: &CreateArguments<W>) -> bool {
        type Base = *mut *mut u8;
        type Select<Unit> =
            unsafe extern "C" fn(Win, Base, usize, Unit, Comm, c_int, *mut c_int) -> c_int;
        type SelectOn4_1<Unit> =
            unsafe extern "C" fn(Win, Base, usize, Unit, Comm, Hints, c_int, *mut c_int) -> c_int;
        const NAME: &str = "ompi_osc_base_select";

        let &CreateArguments { win, base, size, unit, comm, hints, flavor, model } = arguments;
        // SAFETY: each type is the series' own declaration, and the arguments are those of the call to
        // this same function that is under way. It keeps no state, so it can be entered again.
        let code = unsafe {
            if self.series == Series::V4_1 {
                (self.function::<SelectOn4_1<W::Unit>>(NAME))
                    .map(|select| select(win, base, size, unit, comm, hints, flavor, model))
            } else {
                (self.function::<Select<W::Unit>>(NAME))
                    .map(|select| select(win, base, size, unit, comm, flavor, model))
            }
        };
        code == Ok(SUCCESS)
    }
}
