//! Private hosts `h0`, `h1`, ... on this machine, made of Linux namespaces by `hosts.sh`.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use tempfile::TempDir;

use crate::source_root;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A set of hosts to boot. Each has its own name, network interfaces, `/dev/shm` and `TMPDIR`.
///
/// Link `L` of host `N` is `ethL`, with the address `10.213.L.(N+1)`. Root is not needed.
#[derive(Clone, Debug)]
pub struct Hosts {
    /// How many hosts, from 1 to 254.
    pub count: usize,
    /// How many separate networks join them.
    pub links: usize,
    /// The size of each `/dev/shm`, as `mount` takes it: `64m`, `50%`.
    pub shm_size: String,
    /// When to end the command and everything that it started.
    pub time_limit: Option<Duration>,
    /// Whether to collect the command's output. Otherwise it shares ours, and our input.
    pub capture: bool,
}

impl Hosts {
    /// `count` hosts with one link each and no time limit.
    pub fn new(count: usize) -> Self {
        Self { count, links: 1, shm_size: "50%".into(), time_limit: None, capture: false }
    }

    /// Boots the hosts and starts `command` on `h0`, where launchers can use `h0`, `h1`, ... as host names.
    ///
    /// Of `command`, the program, the arguments, the environment and the directory count.
    /// The hosts end with the calling thread at the latest.
    pub fn start(&self, command: &Command) -> io::Result<Session> {
        // Launchers put Unix sockets in here, and their paths must be short.
        let scratch = TempDir::with_prefix_in("hosts-", "/tmp")?;
        for role in ["boot", "power-on", "rsh", "link"] {
            let script = source_root().join("tests/harness/src/hosts.sh");
            symlink(script, scratch.path().join(format!("test-hosts-{role}")))?;
        }

        let mut boot = Command::new("setpriv");
        boot.args(["--pdeathsig", "KILL", "unshare"]);
        if !is_root()? {
            boot.args(["--user", "--map-root-user"]);
        }
        boot.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
            .arg(scratch.path().join("test-hosts-boot"))
            .args([&self.count.to_string(), &self.links.to_string(), &self.shm_size])
            .arg(command.get_program())
            .args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => boot.env(name, value),
                None => boot.env_remove(name),
            };
        }
        if let Some(directory) = command.get_current_dir() {
            boot.current_dir(directory);
        }
        if self.capture {
            boot.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        }

        let mut child = boot.spawn()?;
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        Ok(Session {
            command: words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" "),
            stdout: Capture::of(child.stdout.take()),
            stderr: Capture::of(child.stderr.take()),
            started: Instant::now(),
            time_limit: self.time_limit,
            child,
            scratch,
        })
    }
}

fn is_root() -> io::Result<bool> {
    Ok(fs::metadata("/proc/self")?.uid() == 0)
}

/// A command that is running on test hosts. Dropping it ends the hosts and all their processes.
pub struct Session {
    command: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
    started: Instant,
    time_limit: Option<Duration>,
    scratch: TempDir,
}

impl Session {
    /// Waits for `text` in the captured standard output. False if the command ends or runs out of time first.
    pub fn await_output(&mut self, text: &str) -> io::Result<bool> {
        while !self.stdout.text().contains(text) {
            if self.child.try_wait()?.is_some() || self.is_overdue() {
                return Ok(self.stdout.text().contains(text));
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(true)
    }

    /// As [`Self::wait`], with a time limit that starts now.
    pub fn wait_for(mut self, limit: Duration) -> io::Result<Outcome> {
        self.time_limit = Some(self.started.elapsed() + limit);
        self.wait()
    }

    /// Waits until the command ends or runs out of time.
    pub fn wait(mut self) -> io::Result<Outcome> {
        let mut status = self.child.try_wait()?;
        while status.is_none() && !self.is_overdue() {
            thread::sleep(POLL_INTERVAL);
            status = self.child.try_wait()?;
        }
        let elapsed = self.started.elapsed();
        self.power_off();
        let record = |name| fs::read_to_string(self.scratch.path().join(name)).unwrap_or_default();
        Ok(Outcome {
            command: self.command.clone(),
            status,
            elapsed,
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
            files_left: record("files-left").lines().map(String::from).collect(),
            traffic: record("traffic"),
        })
    }

    fn is_overdue(&self) -> bool {
        self.time_limit.is_some_and(|limit| self.started.elapsed() > limit)
    }

    /// Ending `unshare` ends process 1 of its namespace, and the kernel then ends all the others.
    fn power_off(&mut self) {
        // Both fail only if the child has been reaped already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.stdout.finish();
        self.stderr.finish();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.power_off();
    }
}

/// How a command on test hosts ended. `Display` shows all of it, for a failing test's message.
#[derive(Debug)]
pub struct Outcome {
    command: String,
    /// `None` if the command ran out of time.
    pub status: Option<ExitStatus>,
    /// From boot to the command's end.
    pub elapsed: Duration,
    /// Empty unless captured.
    pub stdout: String,
    /// Empty unless captured.
    pub stderr: String,
    /// Files that the command left in any host's `/dev/shm` or `TMPDIR`, as `host:path`.
    pub files_left: Vec<String>,
    traffic: String,
}

impl Outcome {
    /// Whether the command ended in time with status 0.
    pub fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// Panics unless one line of the standard error has all these words.
    #[track_caller]
    pub fn assert_says(&self, words: &[&str]) {
        let has_all = |line: &str| words.iter().all(|word| line.contains(word));
        assert!(self.stderr.lines().any(has_all), "no line says {words:?}: {self}");
    }

    /// How many bytes a host sent over one of its links. `None` without such a link, or if time ran out.
    pub fn bytes_sent(&self, host: usize, link: usize) -> Option<u64> {
        // The first counter in /proc/net/dev is what the switch's port received.
        let port = format!("h{host}-{link}:");
        let counters =
            self.traffic.lines().find_map(|line| line.trim_start().strip_prefix(&port))?;
        counters.split_whitespace().next()?.parse().ok()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.command)?;
        match self.status {
            Some(status) => writeln!(f, "{status} after {:.1?}", self.elapsed)?,
            None => writeln!(f, "out of time after {:.1?}", self.elapsed)?,
        }
        write!(f, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}

/// Drains a pipe in the background.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    fn of(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&bytes);
        let reader = pipe.map(|mut pipe| {
            thread::spawn(move || {
                let mut chunk = [0; 4096];
                while let Ok(len @ 1..) = pipe.read(&mut chunk) {
                    sink.lock().unwrap().extend_from_slice(&chunk[..len]);
                }
            })
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        // Open MPI 5.0 ends its own messages with a NUL, which then starts the next line.
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).replace('\0', "")
    }

    /// Returns once every writer has gone.
    fn finish(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.join().expect("the reader does not panic");
        }
    }
}
