//! Builds the strict provider of `tests/strict`.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{ffi::OsStr, fs};

use crate::{InTime, Job, build_directory, source_root};

/// A folder for `FI_PROVIDER_PATH`, in which the strict provider stands in for `efa`, `cxi`, `opx` and
/// `verbs;ofi_rxm`, and is `unlisted`. It hides the real `ofi_rxm`.
pub fn strict_providers() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        for profile in ["efa", "cxi", "opx", "verbs", "unlisted"] {
            let options =
                ["-shared", "-fPIC", "-fvisibility=hidden", &format!("-DPROFILE={profile}")];
            compile("tests/strict", &format!("lib{profile}-fi.so"), &options);
        }
        build_directory().join("strict")
    });
    &FOLDER
}

/// The program that breaks the strict provider's rules.
pub fn strict_misuse() -> &'static Path {
    static PROGRAM: LazyLock<PathBuf> =
        LazyLock::new(|| compile("tests/strict/misuse", "misuse", &[]));
    &PROGRAM
}

impl Job {
    /// Puts the component's libfabric traffic on a profile of the strict provider.
    ///
    /// As on a cluster, the ranks see no limit on locked memory, unless `STRICT_LOCKED` sets one.
    pub fn strict(self, profile: &str) -> Self {
        static PRELOAD: LazyLock<PathBuf> =
            LazyLock::new(|| compile("tests/strict/preload", "preload.so", &["-shared", "-fPIC"]));
        (self.env("FI_PROVIDER_PATH", strict_providers()).env("LD_PRELOAD", &*PRELOAD))
            .param("ofi_provider_include", profile)
    }
}

/// Compiles the C files of a folder, unless that is done already.
fn compile(folder: &str, file: &str, options: &[&str]) -> PathBuf {
    let directory = build_directory().join("strict");
    fs::create_dir_all(&directory).expect("the build directory is writable");
    let entries = fs::read_dir(source_root().join(folder)).expect("the sources are there");
    let inputs: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    let (output, modified) = (directory.join(file), |path: &PathBuf| crate::mpi::modified(path));
    if modified(&output) > inputs.iter().map(modified).max().flatten() {
        return output;
    }
    // Another test process may be using the old file.
    let unfinished = output.with_extension(process::id().to_string());
    let mut command = Command::new("cc");
    command.args(["-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-O1", "-g", "-Wall", "-Werror"]);
    command.args(inputs.iter().filter(|path| path.extension() == Some(OsStr::new("c"))));
    command.args(options).arg("-o").arg(&unfinished).args(["-Wl,--as-needed", "-lfabric"]);
    let result = command.output_in_time();
    assert!(result.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&result.stderr));
    fs::rename(unfinished, &output).expect("the compiler wrote its output");
    output
}
