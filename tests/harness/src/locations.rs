//! Where the sources and the built files are.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The root of the checkout, or of the copy at `RSRDMA_TEST_SOURCE`.
pub fn source_root() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
        let checkout = checkout.expect("the harness lives in tests/harness");
        env::var_os("RSRDMA_TEST_SOURCE").map_or_else(|| checkout.into(), PathBuf::from)
    });
    &ROOT
}

/// Cargo's directory for the running executable's profile, such as `target/debug`.
pub fn build_directory() -> PathBuf {
    let mut directory = env::current_exe().expect("the running executable has a path");
    directory.pop();
    if directory.ends_with("deps") || directory.ends_with("examples") {
        directory.pop();
    }
    directory
}

/// The `rsrdma` command under test. Panics if it has not been built.
pub fn rsrdma_binary() -> PathBuf {
    let binary = env::var_os("RSRDMA_TEST_BINARY")
        .map_or_else(|| build_directory().join("rsrdma"), PathBuf::from);
    binary.canonicalize().unwrap_or_else(|error| {
        panic!("{}: {error}; run `cargo build` first, or set RSRDMA_TEST_BINARY", binary.display())
    })
}
