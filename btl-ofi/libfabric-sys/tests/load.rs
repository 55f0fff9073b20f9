//! Loading happens once in a process, so it has a test program to itself.

use std::{env, fs, path::PathBuf};

use libfabric_sys::{FI_EAGAIN, Library, Version};

/// The signals that have handlers, as the kernel lists them.
fn caught_signals() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find(|line| line.starts_with("SigCgt")).unwrap().into()
}

#[test]
fn the_library_is_loaded_once_and_leaves_signal_handlers_alone() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("libfabric.so"), "it must not be linked");
    let directory = env::var_os("RSRDMA_TEST_MPI").map(|prefix| PathBuf::from(prefix).join("lib"));

    let before = caught_signals();
    let library = Library::load(directory.as_deref()).unwrap();
    assert_eq!(caught_signals(), before);
    assert!(library.version >= Version::new(1, 17));
    assert_eq!(library.describe(-FI_EAGAIN), "Resource temporarily unavailable");
    if let Some(nearby) = directory.map(|lib| lib.join("libfabric.so.1")).filter(|it| it.exists()) {
        assert_eq!(library.path, nearby);
    }

    let elsewhere = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    fs::write(elsewhere.join("libfabric.so.1"), "not a library").unwrap();
    assert_eq!(Library::load(Some(&elsewhere)).unwrap().path, library.path);
}
