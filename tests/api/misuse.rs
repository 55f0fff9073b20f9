//! Compiles `forbidden.rs`, which must fail on exactly the lines marked `//~`, with the codes given there.
//!
//! That takes one run of rustc. Rustdoc ignores error codes on stable Rust, and trybuild would build MPI's
//! bindings again.

use std::{collections::BTreeSet, env, fs, path::PathBuf, process::Command};

use rsrdma_harness::source_root;

#[test]
fn each_misuse_is_refused_for_its_own_reason() {
    let source = source_root().join("tests/api/forbidden.rs");
    let text = fs::read_to_string(&source).unwrap();
    let marks = (1..)
        .zip(text.lines())
        .filter_map(|(number, line)| Some((number, line.split_once(" //~ ")?.1)));
    let expected: BTreeSet<(usize, &str)> = marks.collect();

    let dependencies = env::current_exe().unwrap().with_file_name("");
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--error-format=short", "--emit=metadata"])
        .args(["--out-dir", env!("CARGO_TARGET_TMPDIR"), "-Awarnings", "-L"])
        .arg(&dependencies)
        .arg(format!("--extern=rsrdma={}", newest_library(dependencies).display()))
        .arg(&source)
        .output()
        .unwrap();
    let report = String::from_utf8(output.stderr).unwrap();

    // PATH:LINE:COLUMN: error[CODE]: ..., where errors about lifetimes alone have no code.
    let errors = report.lines().filter_map(|line| {
        let (place, error) = line.split_once(": error")?;
        let code = error.strip_prefix('[').map_or_else(|| error.split(' ').nth(1), |e| e.get(..5));
        Some((place.rsplit(':').nth(1)?.parse().ok()?, code?))
    });
    assert!(!expected.is_empty());
    assert_eq!(errors.collect::<BTreeSet<_>>(), expected, "{report}");
}

/// Cargo keeps one for each set of features. The newest is never from older sources than this test's.
fn newest_library(directory: PathBuf) -> PathBuf {
    let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap());
    let libraries = files.filter(|file| {
        file.file_name()
            .to_str()
            .is_some_and(|n| n.starts_with("librsrdma-") && n.ends_with(".rlib"))
    });
    libraries.max_by_key(|file| file.metadata().unwrap().modified().unwrap()).unwrap().path()
}
