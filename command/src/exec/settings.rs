//! `--set` and `--settings`. The engine has the table of parameters, so it is asked about each setting.

use std::{
    env,
    error::Error,
    ffi::{CString, OsStr, OsString, c_char},
    fs,
    os::unix::ffi::OsStrExt,
    path::Path,
    str::FromStr,
};

use libloading::os::unix::Library;
use rsrdma_launch::{Route, parameter_file, unpack};

use crate::engine;

/// How a parameter's name starts for Open MPI.
const MCA_NAME: &str = "osc_rsrdma_";

/// A parameter's name, without any prefix, and its value.
#[derive(Clone)]
pub struct Assignment {
    name: String,
    value: String,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as verbose=1")?;
        let name = name.trim().to_lowercase().replace('-', "_");
        let name = [MCA_NAME, "rsrdma_"]
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .unwrap_or(&name);
        Ok(Self { name: name.into(), value: value.into() })
    }
}

/// The engine's `rsrdma_setting_fault`.
struct Table(unsafe extern "C" fn(*const c_char, *const c_char) -> *const c_char);

impl Table {
    fn load(route: Route) -> Result<Self, Box<dyn Error>> {
        // SAFETY: the library is the one that this command carries, which declares the function so. It stays loaded.
        unsafe {
            let library = Library::new(unpack(route.library())?)?;
            let table = Self(*library.get(b"rsrdma_setting_fault")?);
            library.into_raw();
            Ok(table)
        }
    }

    fn check(&self, name: &[u8], value: &[u8]) -> Result<(), Box<dyn Error>> {
        let (name, value) = (CString::new(name)?, CString::new(value)?);
        // SAFETY: the answer is null or a string that is never freed.
        let fault = unsafe { engine::copy(self.0(name.as_ptr(), value.as_ptr())) };
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }
}

/// The variables to set. The file's are MCA parameters, which the engine reads only after its own variables.
pub fn variables(
    route: Route,
    file: Option<&Path>,
    set: &[Assignment],
) -> Result<Vec<(String, OsString)>, Box<dyn Error>> {
    if file.is_none() && set.is_empty() {
        return Ok(Vec::new());
    }
    let table = Table::load(route)?;
    let mut variables = file.map(|file| read(&table, file)).transpose()?.unwrap_or_default();
    variables.retain(|(variable, _)| env::var_os(variable).is_none());
    for Assignment { name, value } in set {
        table.check(name.as_bytes(), value.as_bytes())?;
        variables.push((format!("RSRDMA_{}", name.to_uppercase()), value.into()));
    }
    Ok(variables)
}

fn read(table: &Table, file: &Path) -> Result<Vec<(String, OsString)>, String> {
    let text =
        fs::read(file).map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
    let variable = |setting: Option<(&[u8], &[u8])>| -> Result<_, Box<dyn Error>> {
        let (name, value) = setting.ok_or("write a setting as `osc_rsrdma_NAME = VALUE`")?;
        let name = str::from_utf8(name)?;
        let lower = name.to_lowercase();
        let meant = [MCA_NAME, "rsrdma_"].iter().find_map(|prefix| lower.strip_prefix(prefix));
        // Any other is one of Open MPI's own, unless it is ours without the prefix.
        let name = match (meant, table.check(meant.unwrap_or(&lower).as_bytes(), value)) {
            (None, Err(_)) if table.check(lower.as_bytes(), b"").is_err() => name.into(),
            (_, checked) => checked.map(|()| format!("{MCA_NAME}{}", meant.unwrap_or(&lower)))?,
        };
        Ok((format!("OMPI_MCA_{name}"), OsStr::from_bytes(value).into()))
    };
    parameter_file::lines(&text)
        .map(|line| {
            variable(line.setting)
                .map_err(|fault| format!("{}, line {}: {fault}", file.display(), line.number))
        })
        .collect()
}
