//! The user's builds of the Intel MPI Benchmarks, and how they are asked for.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// The word of `--cases` that selects IMB.
pub const CASE: &str = "imb";

pub fn is_among(cases: &[String]) -> bool {
    cases.iter().any(|case| case == CASE)
}

/// One of IMB's one-sided programs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    Rma,
    Ext,
}

impl Suite {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rma => "IMB-RMA",
            Self::Ext => "IMB-EXT",
        }
    }

    /// Every benchmark, which is more than IMB runs by default.
    pub fn benchmarks(self) -> Vec<&'static str> {
        let names = match self {
            Self::Rma => {
                "Unidir_put Unidir_get Bidir_put Bidir_get Put_local Get_local Put_all_local Get_all_local \
                 One_put_all One_get_all All_put_all All_get_all Exchange_put Exchange_get \
                 Accumulate Get_accumulate Fetch_and_op Compare_and_swap Truly_passive_put"
            }
            Self::Ext => "Window Unidir_Get Unidir_Put Bidir_Get Bidir_Put Accumulate",
        };
        names.split(' ').collect()
    }
}

/// A build of IMB.
#[derive(Clone)]
pub struct Binary {
    pub path: PathBuf,
    pub suite: Suite,
    /// Whether it was built with `-DCHECK`.
    pub checks: bool,
}

impl Binary {
    /// The binary at `path`, or those in that directory.
    pub fn find(path: &Path) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for suite in [Suite::Rma, Suite::Ext] {
            let path = if path.is_dir() { path.join(suite.name()) } else { path.into() };
            if path.exists()
                && path
                    .file_name()
                    .is_some_and(|name| name.to_string_lossy().contains(suite.name()))
            {
                // Only a checking build has the heading of the last column.
                let checks = fs::read(&path)?.windows(8).any(|bytes| bytes == b"&defects");
                found.push(Self { path, suite, checks });
            }
        }
        ensure!(
            !found.is_empty(),
            "{} is not, and does not hold, IMB-RMA or IMB-EXT",
            path.display()
        );
        Ok(found)
    }
}
