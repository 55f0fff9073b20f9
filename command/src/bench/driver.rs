//! The program that `--driver` names. It has the jobs of several MPIs take turns at each case.
//!
//! It sends every rank the same subjects, one on each line, and the origin answers with the events of `--json`.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::catalog::{CASES, Case};
use super::record::{Event, Subject};

pub struct Driver(UnixStream);

impl Driver {
    pub fn connect(socket: &Path) -> Result<Self, String> {
        let stream = UnixStream::connect(socket);
        stream.map(Self).map_err(|error| format!("{}: {error}", socket.display()))
    }

    /// Waits for each request, until the driver hangs up or names no case.
    pub fn requests(&self) -> impl Iterator<Item = (&'static Case, Subject)> {
        let subjects = serde_json::Deserializer::from_reader(BufReader::new(&self.0)).into_iter();
        subjects.map_while(|subject: Result<Subject, _>| {
            let subject = subject.ok()?;
            Some((CASES.iter().find(|case| case.name == subject.case)?, subject))
        })
    }

    pub fn tell(&self, event: &Event) -> io::Result<()> {
        event.write(&mut &self.0)
    }

    /// Says that this rank is not the origin.
    pub fn only_listen(&self) -> io::Result<()> {
        self.0.shutdown(Shutdown::Write)
    }
}
