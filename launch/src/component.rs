//! The settings that make Open MPI load the component.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{
    cache::unpack,
    carried::COMPONENT,
    environment::{Variables, setting},
    error::Error,
    parameter_file,
};

/// Unpacks the component, and returns its folder.
pub fn folder() -> Result<PathBuf, Error> {
    Ok(unpack(&COMPONENT)?.parent().expect("a file is in a folder").into())
}

/// Selects the component, and puts its folder before the user's own component path.
pub(crate) fn environment() -> Result<Variables, Error> {
    let selection = selection()?;
    let mut path = folder()?.into_os_string();
    path.push(":");
    let users = users_search_path().unwrap_or_else(|| "SYSTEM_DEFAULT:USER_DEFAULT".into());
    path.push(OsStr::from_bytes(
        users.as_bytes().strip_prefix(path.as_bytes()).unwrap_or(users.as_bytes()),
    ));
    let names =
        SEARCH_PATH.into_iter().filter(|&name| name == SEARCH_PATH[0] || setting(name).is_some());
    Ok(names.map(|name| (name, path.clone())).chain([(SELECTION, selection.into())]).collect())
}

/// The value to give the parameter `osc`.
pub fn selection() -> Result<String, Error> {
    let users = env::var(SELECTION).unwrap_or_default();
    selection_from(&users).ok_or(Error::Excluded(users))
}

const SELECTION: &str = "OMPI_MCA_osc";

/// The names of one parameter. Whichever of them the user has set might win over the first, which is
/// the only one that Open MPI does not pass on to PMIx, to be warned about.
const SEARCH_PATH: [&str; 3] = [
    "OMPI_MCA_opal_mca_base_component_path",
    "OMPI_MCA_mca_base_component_path",
    "OMPI_MCA_mca_component_path",
];

/// Turns a list of components to use, or after a `^` not to use, into one that names ours, if it allows that.
///
/// The result has no blanks, which Open MPI would take for part of a name.
fn selection_from(users: &str) -> Option<String> {
    let list = users.trim().trim_start_matches('^');
    let names: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let excludes = users.trim().starts_with('^') || names.is_empty();
    match (excludes, names.contains(&"rsrdma")) {
        (true, false) => Some("rsrdma".into()),
        (false, true) => Some(names.join(",")),
        _ => None,
    }
}

/// Our variable overrides the user's parameter file too, so a path from there must be carried over.
fn users_search_path() -> Option<OsString> {
    SEARCH_PATH.into_iter().find_map(setting).or_else(|| {
        let file = Path::new(&setting("HOME")?).join(".openmpi/mca-params.conf");
        search_path_in(&fs::read(file).ok()?)
    })
}

/// The last that a parameter file sets.
fn search_path_in(file: &[u8]) -> Option<OsString> {
    let is_path = |name| {
        SEARCH_PATH
            .iter()
            .any(|variable| variable.as_bytes().strip_prefix(b"OMPI_MCA_") == Some(name))
    };
    let settings = parameter_file::lines(file).filter_map(|line| line.setting);
    let (_, path) = settings.filter(|&(name, value)| is_path(name) && !value.is_empty()).last()?;
    Some(OsStr::from_bytes(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_selection_that_names_us_keeps_other_components() {
        for users in ["", " ", "rsrdma", "^ucx,pt2pt"] {
            assert_eq!(selection_from(users).unwrap(), "rsrdma", "{users}");
        }
        assert_eq!(selection_from(" sm, rsrdma,").unwrap(), "sm,rsrdma");
        for users in ["sm", "rdma,ucx", "^rsrdma", "^ucx, rsrdma"] {
            assert_eq!(selection_from(users), None, "{users}");
        }
    }

    #[test]
    fn the_last_path_in_a_parameter_file_counts() {
        let file =
            b"# caf\xe9\r\nmca_component_path=/old\r\n\tmca_base_component_path = /a b:/c=d \r\n\
                     # mca_base_component_path = /no\r\nbtl = self";
        assert_eq!(search_path_in(file).unwrap(), "/a b:/c=d");
        let file = b"--mca mca_component_path /yes\n/* old:\nmca_component_path = /no\n*/\n";
        assert_eq!(search_path_in(file).unwrap(), "/yes");
        assert_eq!(search_path_in(b"btl = self\n\n=\nmca_base_component_path =\n"), None);
    }
}
