//! The profile of a job's one-sided calls.
//!
//! This crate is internal to rsrdma, and may change in any release. It knows neither MPI nor the engine.
//!
//! | Module | Job |
//! |---|---|
//! | [`record`] | counts one rank's calls, in bounded memory |
//! | [`format`](mod@format) | the file that each rank leaves |
//! | `report` | joins the files of a job, and shows them as text, a page, a timeline or JSON |

#![forbid(unsafe_code)]

pub mod format;
pub mod record;
#[cfg(feature = "report")]
pub mod report;
