//! The parameters, and this process's settings of them.

#![forbid(unsafe_code)]

pub mod kind;
mod settings;
mod table;

pub use self::{
    settings::{configure, settings},
    table::{Parameter, Setting, Settings, fault},
};
