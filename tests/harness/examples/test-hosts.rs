//! Runs a command among private test hosts.

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::Parser;
use rsrdma_harness::Hosts;

/// As `timeout` has them.
const OUT_OF_TIME: u8 = 124;
const CANNOT_START: u8 = 125;

/// Runs COMMAND on h0, the first of N private hosts h0, h1, ...
///
/// Each host has its own name, network and /dev/shm, and can reach only the others. The launchers of
/// Open MPI, MPICH and Intel MPI find the hosts by name. Nothing outlives COMMAND. Root is not needed.
#[derive(Parser)]
#[command(after_help = "On the hosts, `test-hosts-rsh h1 WORD...` runs a command on another host,
and `test-hosts-link h1 0 down` (or `up`) pulls (or plugs) a cable.

Example: test-hosts 2 mpirun --host h0:2,h1:2 rsrdma exec ./app")]
struct Arguments {
    /// Separate networks between the hosts: eth0, eth1, ...
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    links: u8,
    /// Size of each host's /dev/shm, such as 64m
    #[arg(long, value_name = "SIZE")]
    shm_size: Option<String>,
    /// End everything after this long, with status 124
    #[arg(long, value_name = "SECONDS")]
    time_limit: Option<u64>,
    /// How many hosts
    #[arg(value_name = "N", value_parser = clap::value_parser!(u8).range(1..=254))]
    count: u8,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let mut hosts = Hosts::new(arguments.count.into());
    hosts.links = arguments.links.into();
    hosts.shm_size = arguments.shm_size.unwrap_or(hosts.shm_size);
    hosts.time_limit = arguments.time_limit.map(Duration::from_secs);

    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    match hosts.start(&command).and_then(|session| session.wait()).map(|outcome| outcome.status) {
        Ok(Some(status)) => {
            status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
        }
        Ok(None) => {
            eprintln!("test-hosts: out of time");
            ExitCode::from(OUT_OF_TIME)
        }
        Err(error) => {
            eprintln!("test-hosts: cannot start the hosts: {error}");
            ExitCode::from(CANNOT_START)
        }
    }
}
