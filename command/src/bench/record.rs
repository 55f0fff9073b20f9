//! What a run reports. With `--json`, each [`Event`] is one line.

use std::fmt::{Debug, Display};
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::memory::Memory;

/// One line of a run's JSON output.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    /// MPI has started.
    Job {
        library: String,
        ranks: i32,
        one_host: bool,
    },
    /// A case begins. If no result follows, it is the one that crashed or hung.
    Start(Subject),
    Result(Record),
    /// Every selected case has run.
    End,
}

impl Event {
    /// Writes it as a line of JSON.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all((serde_json::to_string(self)? + "\n").as_bytes())
    }
}

/// A case at one size on one kind of memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub case: String,
    pub bytes: usize,
    /// Absent where the window's memory plays no part.
    pub memory: Option<Memory>,
}

/// A subject's figure, or why it has none.
#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub subject: Subject,
    /// Absent where the case opens no window.
    pub served_by: Option<String>,
    /// In microseconds; for the `helper-` cases, in percent of a core.
    pub value: Option<f64>,
    pub failure: Option<Failure>,
}

/// Why a case has no figure.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", content = "detail", rename_all = "kebab-case")]
pub enum Failure {
    /// The MPI gave a wrong result.
    Wrong(String),
    /// The case cannot run here, such as shared memory between two hosts.
    Unavailable(String),
}

impl Failure {
    pub fn mismatch<T: Debug>(what: impl Display, found: T, expected: T) -> Self {
        Self::Wrong(format!("{what} is {found:?}, not {expected:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_of_version_1_is_read_and_written_alike() {
        let lines = [
            r#"{"event":"job","library":"Open MPI v4.1.4","ranks":2,"one_host":true}"#,
            r#"{"event":"start","case":"put","bytes":8,"memory":"alloc-mem"}"#,
            r#"{"event":"result","case":"put","bytes":8,"memory":"dynamic","served_by":"rsrdma/sm","value":1.875,"failure":null}"#,
            r#"{"event":"result","case":"cma","bytes":8,"memory":null,"served_by":null,"value":null,"failure":{"kind":"unavailable","detail":"why"}}"#,
            r#"{"event":"end"}"#,
        ];
        for line in lines {
            let event: Event = serde_json::from_str(line).unwrap();
            assert_eq!(serde_json::to_string(&event).unwrap(), line);
        }
    }
}
