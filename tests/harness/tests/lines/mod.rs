//! What a program like `lines.c` must be told, in any language.

use std::{fs, process::Command};

use rsrdma_harness::{InTime, Job, build_directory, rsrdma_binary, source_root};

/// Its error, its stall and its profile must name the lines of `file`, in its `main` and its `exchange`.
pub fn are_named(job: Job, file: &str, main: &str, exchange: &str) {
    let source = fs::read_to_string(source_root().join("tests/programs").join(file)).unwrap();
    let place = |function: &str, comment: &str| {
        let is_marked = |line: &str| {
            let before = line.trim_end_matches(" */").strip_suffix(comment);
            before.is_some_and(|text| text.trim_end().ends_with(['*', '!', '#']))
        };
        format!("{function} ({file}:{})", source.lines().position(is_marked).unwrap() + 1)
    };
    let [first, second] = ["first", "second"].map(|it| format!("made in {}", place(main, it)));
    let [fails, stalls] = ["fails", "stalls"].map(|it| place(exchange, it));

    let directory = tempfile::tempdir_in(build_directory()).unwrap();
    let outcome = job.on(1, 2).param("stall_seconds", 1).profile(directory.path()).succeeds();
    outcome.assert_says(&[
        "rsrdma: rank 1: ",
        &format!(", on the window {first}; called in {fails}, from {main} ({file}:"),
    ]);
    assert!(!outcome.stderr.contains("libc.so"), "{outcome}");
    outcome.assert_says(&[
        "rsrdma: rank 0: still waiting",
        &format!("in MPI_Win_fence on the window {second}; called in {stalls}, from {main} ("),
    ]);
    let output = Command::new(rsrdma_binary()).arg("report").arg(directory.path()).output_in_time();
    let report = String::from_utf8(output.stdout).unwrap();
    for words in [format!("\n  {first} "), format!("\n  {second} "), format!("fence in {stalls}")] {
        assert!(report.contains(&words), "{words} is not in {report}");
    }
    let command = report.lines().find(|line| line.starts_with("Command: "));
    assert!(command.is_some_and(|line| line.contains("/lines")), "{report}");
}
