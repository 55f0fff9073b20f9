//! A place in a program, in a form that another process can name.

use std::{
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
};

use serde::{Deserialize, Serialize};

/// An executable or a shared library.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Binary {
    /// Where it was loaded from.
    pub path: String,
    /// Its size and the second when it was last written, which tell whether it has been built anew.
    pub stamp: Option<(u64, i64)>,
}

impl Binary {
    /// The file as it is now.
    pub fn at(path: &Path) -> Self {
        let stamp = |file: Metadata| (file.len(), file.mtime());
        Self { path: path.to_string_lossy().into(), stamp: fs::metadata(path).ok().map(stamp) }
    }
}

/// What a frame of Python is running.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PythonLine {
    /// The source file, as a traceback has it.
    pub file: String,
    /// The function, or `<module>`.
    pub function: String,
    /// The line, from 1.
    pub line: u32,
}

/// A [`Site`](crate::Site) that is the same in every rank. Addresses are those of the binary's file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    /// The call that returns to this address.
    Call(Binary, u64),
    /// The instruction at this address.
    Instruction(Binary, u64),
    /// A line of Python.
    Python(PythonLine),
    /// Code that is in no file, or a stack with no frame of the user's.
    Unknown,
}
