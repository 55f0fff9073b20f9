//! The profile of a job's one-sided calls.
//!
//! This crate is internal to rsrdma, and may change in any release. It knows no MPI.
//!
//! | Module | Job |
//! |---|---|
//! | `layer` | stands around a window, and times its calls |
//! | [`record`] | counts one rank's calls, in bounded memory |
//! | [`format`](mod@format) | the file that each rank leaves |
//! | `report` | joins the files of a job, and shows them as text, a page, a timeline or JSON |

#![deny(unsafe_code)]

pub mod format;
#[cfg(feature = "layer")]
pub mod layer;
pub mod record;
#[cfg(feature = "report")]
pub mod report;
