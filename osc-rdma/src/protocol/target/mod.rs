//! The way in from a worker: what arrives, and what had to wait.

mod dispatch;
mod early;
pub(super) mod locks;

pub(crate) use self::{dispatch::Dispatcher, early::Expected};
