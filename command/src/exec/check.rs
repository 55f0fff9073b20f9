//! `--check` and its options, which reach the checker as variables.

use std::{
    ffi::OsString,
    fs::File,
    path::{self, Path, PathBuf},
};

#[derive(clap::Args)]
pub struct Options {
    /// Find races and misuse of one-sided calls. All ranks need it. With any finding the job's status is 66
    #[arg(long = "check")]
    pub is_on: bool,
    /// Leave out the findings that a line of this file matches, such as race:heat.c:12 or misuse:legacy_*
    #[arg(long, value_name = "FILE", requires = "is_on")]
    suppressions: Option<PathBuf>,
    /// Also write the findings and the summary to this file, as JSON
    #[arg(long, value_name = "FILE", requires = "is_on")]
    check_json: Option<PathBuf>,
    /// Spend N times as long on watching loads and stores, and so miss fewer. 0 watches none
    #[arg(long, value_name = "N", requires = "is_on")]
    check_effort: Option<u16>,
}

impl Options {
    /// Paths are absolute, since the program may change its directory.
    pub fn variables(&self) -> Result<Vec<(&'static str, OsString)>, String> {
        let absolute = |file: &Path| {
            path::absolute(file).map_err(|cause| format!("cannot find {file:?}: {cause}"))
        };
        let mut variables = Vec::from_iter(
            self.check_effort.map(|effort| ("RSRDMA_CHECK_EFFORT", effort.to_string().into())),
        );
        if let Some(file) = &self.suppressions {
            File::open(file).map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
            variables.push(("RSRDMA_CHECK_SUPPRESSIONS", absolute(file)?.into()));
        }
        if let Some(file) = &self.check_json {
            variables.push(("RSRDMA_CHECK_JSON", absolute(file)?.into()));
        }
        Ok(variables)
    }
}
