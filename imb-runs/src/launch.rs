//! Starts a timed job: two ranks, each pinned to a core, on one or two test hosts.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rsrdma_harness::{Hosts, Outcome, Session};

use crate::peers::{Abi, Library, Peer, is_ours};
use crate::setup::Setup;

/// Test hosts would inherit the machine's TCP congestion control. Every kernel has this one, and it does not
/// pace: under BBR the times of large transfers jump between two levels.
const USE_RENO: &str = "echo reno >/proc/sys/net/ipv4/tcp_congestion_control";

/// A peer in one placement.
#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub setup: &'a Setup,
    pub peer: &'a Peer,
    pub hosts: usize,
    pub cores: [usize; 2],
    pub scratch: &'a Path,
    /// The command whose engine serves our jobs, if it is not the one that `setup` has.
    pub exec: Option<&'a Path>,
}

impl Launcher<'_> {
    pub fn is_ours(&self) -> bool {
        is_ours(self.peer.name)
    }

    /// The `rsrdma` command.
    pub fn rsrdma(&self) -> &Path {
        &self.setup.command
    }

    /// The file that collects the output of this launcher's jobs.
    pub fn log(&self) -> PathBuf {
        self.scratch.join(format!("{}-{}.log", self.peer.name, self.hosts))
    }

    /// Runs a program to its end, or for `time_limit`.
    pub fn run(
        &self,
        program: &Path,
        arguments: &[impl AsRef<OsStr>],
        time_limit: Duration,
    ) -> Result<Outcome> {
        self.finish(self.start(program, arguments)?, time_limit)
    }

    /// Starts a program. Ours runs it under `rsrdma exec`.
    pub fn start(&self, program: &Path, arguments: &[impl AsRef<OsStr>]) -> Result<Session> {
        let mut command = self.mpiexec();
        if self.is_ours() {
            command.arg(self.exec.unwrap_or(self.rsrdma())).arg("exec");
        }
        command.arg(program).args(arguments).current_dir(self.scratch);
        let hosts = Hosts { capture: true, time_limit: None, ..Hosts::new(self.hosts) };
        hosts.start(&command).context("cannot run test hosts")
    }

    /// Gives a program `time_limit` more to end, and logs its output.
    pub fn finish(&self, session: Session, time_limit: Duration) -> Result<Outcome> {
        let outcome = session.wait_for(time_limit)?;
        writeln!(File::options().create(true).append(true).open(self.log())?, "{outcome}")?;
        Ok(outcome)
    }

    /// The command line up to the program.
    fn mpiexec(&self) -> Command {
        let Peer { library, mca, environment, .. } = self.peer;
        let prefix = &self.setup.prefixes[library];
        let (hosts, each) = if self.hosts == 1 { ("h0", "2") } else { ("h0,h1", "1") };
        let mut command = Command::new(prefix.join("bin/mpiexec"));
        command.args(["-n", "2"]).envs(environment.iter().copied());
        match library.abi() {
            Abi::OpenMpi => {
                let slots: Vec<_> = hosts.split(',').map(|host| format!("{host}:{each}")).collect();
                command.args(["--host", &slots.join(","), "--bind-to", "none"])
            }
            Abi::Mpich => command.args(["-hosts", hosts, "-ppn", each]),
        };
        command.args(mca.iter().flat_map(|&(name, value)| ["--mca", name, value]));
        if *library == Library::IntelMpi {
            command.env("I_MPI_ROOT", prefix).env("FI_PROVIDER_PATH", prefix.join("lib"));
        }
        if self.hosts > 1 {
            // UCX would find shared memory between the hosts.
            command.env("UCX_TLS", "tcp,self");
        }

        // A launcher would give the first core of each host, which is the same one, to both ranks.
        let [first, second] = self.cores;
        let core = format!("$((${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}} ? {second} : {first}))");
        command.args(["sh", "-c", &format!("{USE_RENO} && exec taskset -c {core} \"$@\""), "pin"]);
        // Programs must use this library, whichever of its interface they were built with.
        command.arg("env").arg(format!("LD_LIBRARY_PATH={}", prefix.join("lib").display()));
        command
    }
}
