//! Environment variables.

use std::{env, ffi::OsString};

/// Variables to set, each with its value. Of two with one name, the later counts.
pub type Variables = Vec<(&'static str, OsString)>;

/// The value of a variable, unless it is unset or empty.
pub fn setting(variable: &str) -> Option<OsString> {
    env::var_os(variable).filter(|value| !value.is_empty())
}
