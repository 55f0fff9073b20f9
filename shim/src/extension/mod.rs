//! The functions of `include/rsrdma.h`. Programs call them directly, with any window, and with the values of their own ABI.

mod counters;
mod device;
mod entry;
mod fortran;
mod indexed;
mod notified;
mod paths;

pub use self::entry::find_windows_by;
