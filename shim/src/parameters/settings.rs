//! Reads the settings: `RSRDMA_VERBOSE` in the environment, or else `osc_rsrdma_verbose` by the face.

use std::{env, sync::OnceLock};

use rsrdma_abi::{launcher::MCA_PREFIX, loader};

use super::table::{self, Parameter, Setting, Settings};
use crate::log;

const PREFIX: &str = "RSRDMA_";

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// The settings in effect.
pub fn settings() -> &'static Settings {
    SETTINGS.get_or_init(|| Settings::read(|_| None))
}

/// Asks `from_library` about every parameter. Only the first call decides the settings.
pub fn configure(mut from_library: impl FnMut(&Parameter) -> Option<Setting>) {
    let mut read = Settings::read(|parameter| {
        let (theirs, name) = (from_library(parameter), variable(parameter.name));
        let text = env::var_os(&name).filter(|text| !text.is_empty());
        text.map(|text| Setting { name, text: text.to_string_lossy().into() }).or(theirs)
    });
    // Valgrind's Memcheck cannot see another process write, and would take that data for unset.
    read.sm_cma &= loader::find_library("vgpreload_memcheck").is_none();
    if SETTINGS.set(read).is_ok() {
        log::start(settings().verbose);
        let variables = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        variables
            .filter(|_| log::is_first_rank())
            .filter_map(|name| misspelling(&name))
            .for_each(log::say);
    }
}

fn variable(name: &str) -> String {
    format!("{PREFIX}{}", name.to_uppercase())
}

/// What to say of a variable that seems meant for a parameter, but names none.
fn misspelling(typed: &str) -> Option<String> {
    if let Some(name) = typed.strip_prefix(MCA_PREFIX) {
        let (nearest, _) = Some(table::nearest(name)).filter(|(nearest, _)| *nearest != name)?;
        return Some(format!(
            "there is no parameter osc_rsrdma_{name}; did you mean osc_rsrdma_{nearest}?"
        ));
    }
    // Other variables start so too, the user's own among them.
    let (nearest, likeness) = table::nearest(typed.strip_prefix(PREFIX)?);
    let meant = Some(variable(nearest)).filter(|meant| meant != typed && likeness >= 0.6)?;
    Some(format!("there is no parameter {typed}; did you mean {meant}?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variables_that_are_near_a_parameters_name_are_questioned() {
        for (typed, meant) in
            [("RSRDMA_VERBOS", "RSRDMA_VERBOSE?"), ("RSRDMA_btls", "RSRDMA_BTLS?")]
        {
            assert!(misspelling(typed).unwrap().ends_with(meant), "{typed}");
        }
        for fine in
            ["RSRDMA_VERBOSE", "RSRDMA_CACHE_DIR", "RSRDMA_ROOT", "RSRDMA_TEST_PATIENCE", "HOME"]
        {
            assert_eq!(misspelling(fine), None);
        }
    }
}
