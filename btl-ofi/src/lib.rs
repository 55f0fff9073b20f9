//! libfabric transport: providers, registration, RDMA and messages.

mod config;
mod driver;

pub use config::{Config, MrMode};
pub use driver::{OfiDriver, Survey, survey};
