//! What the tests share.

use std::{env, process::Command};

const INSIDE: &str = "BTL_SM_TEST_INSIDE";

/// The command that runs the current test again, in a process of its own.
pub fn this_test_again(message: &str) -> Command {
    let mut command = osc_testkit::this_test_alone();
    command.args(["--include-ignored", "--nocapture"]).env(INSIDE, message);
    command
}

/// What [`this_test_again`] was given, if it started this process.
pub fn message_from_parent() -> Option<String> {
    env::var(INSIDE).ok()
}

/// Runs `test` in a process of its own, for it changes or measures the whole process.
pub fn alone(test: impl FnOnce()) {
    let _watchdog = osc_testkit::Watchdog::start();
    if message_from_parent().is_some() {
        return test();
    }
    let output = this_test_again("").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
}
