//! Time limits for the commands that a test runs outside test hosts.

use std::env;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use process_control::{ChildExt, Control};

pub(crate) const DEFAULT: Duration = Duration::from_secs(120);

/// Multiplies a limit by `RSRDMA_TEST_PATIENCE`.
pub(crate) fn with_patience(limit: Duration) -> Duration {
    let patience = env::var("RSRDMA_TEST_PATIENCE").map_or(Ok(1), |factor| factor.parse());
    limit * patience.expect("RSRDMA_TEST_PATIENCE is a whole number")
}

/// As [`Child::wait_with_output`], but kills a child that takes over two minutes, and panics.
#[track_caller]
pub fn wait_in_time(child: Child) -> Output {
    let limit = with_patience(DEFAULT);
    let output = child.controlled_with_output().time_limit(limit).terminate_for_timeout().wait();
    match output.expect("cannot wait for the command") {
        Some(output) => output.into_std_lossy(),
        None => panic!("the command is out of time after {limit:?}"),
    }
}

/// Runs a command under a time limit.
pub trait InTime {
    /// As [`Command::output`], through [`wait_in_time`]. Panics if the command cannot start.
    fn output_in_time(&mut self) -> Output;
}

impl InTime for Command {
    #[track_caller]
    fn output_in_time(&mut self) -> Output {
        let child = self.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        wait_in_time(child.unwrap_or_else(|error| panic!("cannot run {self:?}: {error}")))
    }
}
