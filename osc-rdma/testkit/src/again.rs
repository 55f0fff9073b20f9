//! Runs a test in a process of its own.

use std::{env, process::Command, thread};

/// The command that runs only the current test. It goes through `RSRDMA_TEST_WRAPPER`, such as an emulator.
pub fn this_test_alone() -> Command {
    let wrapper = env::var("RSRDMA_TEST_WRAPPER").unwrap_or_default();
    let program = env::current_exe().unwrap().into_os_string();
    let mut words = wrapper.split_whitespace().map(Into::into).chain([program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", thread::current().name().unwrap()]);
    command
}
