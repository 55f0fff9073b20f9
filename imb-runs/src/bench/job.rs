//! One job of `rsrdma bench --driver`, which sleeps until it is asked for a case.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rsrdma_harness::Session;

use super::Timing;
use super::events::{Event, Record, Subject};
use crate::launch::Launcher;
use crate::results::Status;

const SOCKET: &str = "driver";
const RANKS: usize = 2;

/// How long a launcher may take to start a job, or to end one.
const LAUNCH_LIMIT: Duration = Duration::from_secs(30);

pub struct Job<'a> {
    launcher: Launcher<'a>,
    session: Session,
    ranks: Vec<UnixStream>,
    origin: BufReader<UnixStream>,
    /// The MPI's name and version.
    pub library: String,
}

impl<'a> Job<'a> {
    /// Starts a job, and asks it for `first`.
    pub fn start(launcher: Launcher<'a>, timing: Timing, first: &Subject) -> Result<Self> {
        // A socket's path has to be short.
        let scratch = File::open(launcher.scratch)?;
        let socket = format!("/proc/self/fd/{}/{SOCKET}", scratch.as_raw_fd());
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let arguments = [
            "bench".into(),
            format!("--driver={SOCKET}"),
            format!("--budget={}", timing.budget_ms),
            format!("--time-limit={}", timing.patience.as_secs()),
        ];
        let (session, began) = (launcher.start(launcher.rsrdma(), &arguments)?, Instant::now());
        let mut ranks = Vec::new();
        while ranks.len() < RANKS && began.elapsed() < LAUNCH_LIMIT {
            thread::sleep(Duration::from_millis(1));
            ranks.extend(listener.accept().map(|(rank, _)| rank));
        }
        fs::remove_file(socket)?;

        ask(&ranks, first);
        let mut greeting = None;
        for rank in &ranks {
            // The benchmark ends a case that hangs. This is for a launcher that does.
            rank.set_read_timeout(Some(timing.patience + LAUNCH_LIMIT))?;
            let mut reader = BufReader::new(rank.try_clone()?);
            if let Some(Event::Job { library, one_host }) = next_event(&mut reader) {
                greeting = Some((reader, library, one_host));
            }
        }
        let (peer, hosts) = (launcher.peer.name, launcher.hosts);
        let Some((origin, library, one_host)) = greeting else {
            launcher.finish(session, Duration::ZERO)?;
            anyhow::bail!("{peer} did not start; see {}", launcher.log().display());
        };
        ensure!(one_host == (hosts == 1), "{peer} did not place its ranks on {hosts} host(s)");
        Ok(Self { launcher, session, ranks, origin, library })
    }

    pub fn ask(&self, subject: &Subject) {
        ask(&self.ranks, subject);
    }

    /// The result of the case that was asked for, unless that has ended the job.
    pub fn answer(&mut self) -> Option<Record> {
        loop {
            if let Event::Result(record) = next_event(&mut self.origin)? {
                return Some(record);
            }
        }
    }

    /// Lets the job end, and tells how it has.
    pub fn finish(self) -> Result<Status> {
        self.ranks.iter().for_each(|rank| _ = rank.shutdown(Shutdown::Write));
        let outcome = self.launcher.finish(self.session, LAUNCH_LIMIT)?;
        Ok(match outcome.status {
            _ if outcome.succeeded() => Status::Ok,
            Some(_) if !outcome.stderr.contains("rsrdma bench: hung") => Status::Crashed,
            _ => Status::Hung,
        })
    }
}

/// A rank that has gone shows when no answer comes.
fn ask(ranks: &[UnixStream], subject: &Subject) {
    let line = serde_json::to_string(subject).expect("plain data serialises") + "\n";
    ranks.iter().for_each(|mut rank| _ = rank.write_all(line.as_bytes()));
}

fn next_event(reader: &mut impl BufRead) -> Option<Event> {
    Event::parse(&reader.lines().next()?.ok()?)
}
