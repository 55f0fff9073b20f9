//! One `mpirun` job, as a test describes it. Every failure here is a panic that shows the job's output.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::{Hosts, Mpi, Outcome, Session, rsrdma_binary, time_limit};

/// Ranks poll, so more jobs at once would only slow each other.
const JOBS_AT_ONCE: usize = 2;

#[derive(Clone, Debug)]
enum Program {
    Source(String),
    Executable(OsString),
}

/// A job to start: by default 2 ranks on one host, under `rsrdma exec`, for at most two minutes.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    program: Program,
    arguments: Vec<OsString>,
    wrapper: Vec<OsString>,
    mpi: Mpi,
    hosts: Hosts,
    ranks: usize,
    mca: BTreeMap<String, String>,
    environment: BTreeMap<OsString, OsString>,
    directory: Option<PathBuf>,
    is_round_robin: bool,
    through_exec: bool,
    exec_options: Vec<OsString>,
}

impl Job {
    /// Runs `tests/programs/NAME.c` or `NAME.f90`, compiled on demand.
    pub fn program(name: &str) -> Self {
        Self::new(Program::Source(name.into()))
    }

    /// Runs any executable.
    pub fn executable(path: impl AsRef<OsStr>) -> Self {
        Self::new(Program::Executable(path.as_ref().into()))
    }

    fn new(program: Program) -> Self {
        let wrapper = env::var("RSRDMA_TEST_WRAPPER").unwrap_or_default();
        Self {
            program,
            arguments: Vec::new(),
            wrapper: wrapper.split_whitespace().map(Into::into).collect(),
            mpi: Mpi::selected().clone(),
            hosts: Hosts { capture: true, ..Hosts::new(1) },
            ranks: 2,
            mca: BTreeMap::new(),
            environment: BTreeMap::new(),
            directory: None,
            is_round_robin: false,
            through_exec: true,
            exec_options: Vec::new(),
        }
        .time_limit(time_limit::DEFAULT)
    }

    /// Places the ranks: the first `ranks_per_host` on `h0`, and so on.
    pub fn on(self, hosts: usize, ranks_per_host: usize) -> Self {
        self.spread(hosts * ranks_per_host, hosts)
    }

    /// As [`Job::on`], where the last host may get fewer ranks than the others.
    pub fn spread(mut self, ranks: usize, hosts: usize) -> Self {
        self.hosts.count = hosts;
        self.ranks = ranks;
        self
    }

    /// Deals the ranks out to the hosts in turn.
    pub fn round_robin(mut self) -> Self {
        self.is_round_robin = true;
        self.mca("rmaps_base_mapping_policy", "node")
    }

    /// Joins the hosts by several networks: `eth0`, `eth1`, ...
    pub fn links(mut self, links: usize) -> Self {
        self.hosts.links = links;
        self
    }

    /// Limits each host's `/dev/shm`, for example to `64m`.
    pub fn shm_size(mut self, size: &str) -> Self {
        self.hosts.shm_size = size.into();
        self
    }

    /// Sets the time after which the job counts as hung, before `RSRDMA_TEST_PATIENCE` multiplies it.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.hosts.time_limit = Some(time_limit::with_patience(limit));
        self
    }

    /// Adds arguments for the program.
    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Puts a command such as `prlimit --nofile=64` before each rank's program.
    pub fn wrapper(mut self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.wrapper.splice(..0, words.into_iter().map(|word| word.as_ref().into()));
        self
    }

    /// Sets one of the component's parameters, named without `osc_rsrdma_`.
    pub fn param(self, name: &str, value: impl ToString) -> Self {
        self.mca(&format!("osc_rsrdma_{name}"), value)
    }

    /// Sets any MCA parameter. Under another MPI than Open MPI, only rsrdma sees it.
    pub fn mca(mut self, name: &str, value: impl ToString) -> Self {
        self.mca.insert(name.into(), value.to_string());
        self
    }

    /// Sets an environment variable for the ranks, but not for the launcher.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.insert(name.into(), value.as_ref().into());
        self
    }

    /// Sets the ranks' working directory.
    pub fn directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.directory = Some(directory.into());
        self
    }

    /// Uses another MPI than the selected one.
    pub fn mpi(mut self, mpi: &Mpi) -> Self {
        self.mpi = mpi.clone();
        self
    }

    /// Gives `rsrdma exec` its option `--share-heap`.
    pub fn share_heap(mut self) -> Self {
        self.exec_options.push("--share-heap".into());
        self
    }

    /// Gives the ranks a mock of the CUDA driver.
    pub fn mock_cuda(self) -> Self {
        // From 5.0 on, Open MPI would load the driver itself.
        self.env("LD_LIBRARY_PATH", Mpi::selected().mock_cuda()).mca("accelerator", "null")
    }

    /// Gives `rsrdma exec` its option `--profile`.
    pub fn profile(mut self, directory: impl AsRef<OsStr>) -> Self {
        self.exec_options.extend(["--profile".into(), directory.as_ref().into()]);
        self
    }

    /// Gives `rsrdma exec` its option `--check`, and these others.
    pub fn check(mut self, options: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.exec_options.push("--check".into());
        self.exec_options.extend(options.into_iter().map(|option| option.as_ref().into()));
        self
    }

    /// Starts the program directly, and not through `rsrdma exec`.
    pub fn without_exec(mut self) -> Self {
        self.through_exec = false;
        self
    }

    /// Runs the job, which must end with status 0.
    #[track_caller]
    pub fn succeeds(&self) -> Outcome {
        self.start().succeeds()
    }

    /// Runs the job, which must end in time, but with another status than 0.
    #[track_caller]
    pub fn fails(&self) -> Outcome {
        self.start().fails()
    }

    /// Runs the job, and leaves the verdict to the caller.
    pub fn outcome(&self) -> Outcome {
        self.start().outcome()
    }

    /// Starts the job, for a test that interferes with it.
    pub fn start(&self) -> Running {
        let command = self.command();
        let slot = Slot::take();
        Running {
            session: self.hosts.start(&command).expect("cannot start the test hosts"),
            _slot: slot,
        }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.mpi.tool("mpirun"));
        command.envs(self.mpi.environment());
        let slots = self.ranks.div_ceil(self.hosts.count);
        let hosts: Vec<_> = (0..self.hosts.count).map(|host| format!("h{host}:{slots}")).collect();
        command.args(["-n", &self.ranks.to_string()]);
        if let Some(major) = self.mpi.open_mpi_major() {
            command.args(["--host", &hosts.join(","), "--oversubscribe", "--bind-to", "none"]);
            let mut mca = BTreeMap::from([
                ("pml", "ob1"),
                ("btl", if major < 5 { "self,vader,tcp" } else { "self,sm,tcp" }),
                ("mpi_yield_when_idle", "1"),
            ]);
            if major == 6 {
                // With fast boxes, 6.0.0rc2 hangs when threads send at once, with or without rsrdma.
                mca.insert("btl_sm_fbox_max", "0");
            }
            mca.extend(self.mca.iter().map(|(name, value)| (name.as_str(), value.as_str())));
            command.args(mca.into_iter().flat_map(|(name, value)| ["--mca", name, value]));
        } else {
            let names: Vec<_> = (0..self.hosts.count).map(|host| format!("h{host}")).collect();
            let in_a_row = if self.is_round_robin { 1 } else { slots };
            // Intel MPI's waits would never yield.
            command.env("I_MPI_THREAD_YIELD", "2");
            command.args(["-hosts", &names.join(","), "-ppn", &in_a_row.to_string()]);
            command.envs(self.mca.iter().map(|(name, value)| (format!("OMPI_MCA_{name}"), value)));
        }
        if self.hosts.count > 1 {
            // UCX would find shared memory between the hosts.
            command.env("UCX_TLS", "tcp,self");
        }
        if let Some(directory) = &self.directory {
            command.current_dir(directory);
        }

        let mut environment = self.environment.clone();
        if self.mpi.open_mpi_major().is_none() {
            let preloads = environment.entry("LD_PRELOAD".into()).or_default();
            preloads.push(if preloads.is_empty() { "" } else { ":" });
            preloads.push(self.mpi.compile_library("mpich_on_test_hosts", "libtest_hosts.so"));
        }
        command.arg("env");
        command.args(
            environment.iter().map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("="))),
        );
        if self.through_exec {
            command.arg(rsrdma_binary()).arg("exec").args(&self.exec_options);
        }
        command.args(&self.wrapper);
        match &self.program {
            Program::Source(name) => command.arg(self.mpi.compile(name)),
            Program::Executable(path) => command.arg(path),
        };
        command.args(&self.arguments);
        command
    }
}

/// A job under way. Dropping it ends all its processes.
pub struct Running {
    session: Session,
    _slot: Slot,
}

impl Running {
    /// Waits until the job has printed `text`.
    #[track_caller]
    pub fn await_output(mut self, text: &str) -> Self {
        if !self.session.await_output(text).expect("cannot watch the job") {
            panic!("the job never printed {text:?}: {}", self.outcome());
        }
        self
    }

    /// As [`Job::succeeds`].
    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        let outcome = self.outcome();
        assert!(outcome.succeeded(), "the job should have succeeded: {outcome}");
        outcome
    }

    /// As [`Job::fails`].
    #[track_caller]
    pub fn fails(self) -> Outcome {
        let outcome = self.outcome();
        assert!(
            outcome.status.is_some_and(|status| !status.success()),
            "the job should have failed: {outcome}"
        );
        outcome
    }

    /// As [`Job::outcome`].
    pub fn outcome(self) -> Outcome {
        self.session.wait().expect("cannot wait for the job")
    }
}

/// The right to run one of the [`JOBS_AT_ONCE`].
struct Slot;

static SLOTS_TAKEN: Mutex<usize> = Mutex::new(0);
static SLOT_FREED: Condvar = Condvar::new();

impl Slot {
    fn take() -> Self {
        *SLOT_FREED
            .wait_while(SLOTS_TAKEN.lock().unwrap(), |taken| *taken == JOBS_AT_ONCE)
            .unwrap() += 1;
        Self
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *SLOTS_TAKEN.lock().unwrap() -= 1;
        SLOT_FREED.notify_one();
    }
}
