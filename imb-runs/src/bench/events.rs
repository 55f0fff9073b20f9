//! The lines of `rsrdma bench --json`.

use serde::{Deserialize, Serialize};

use crate::results::{Memory, Status};

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    Job { library: String, one_host: bool },
    Start(Subject),
    Result(Record),
    End,
}

impl Event {
    /// MPI libraries write notices of their own before and between the lines.
    pub fn parse(line: &str) -> Option<Self> {
        serde_json::from_str(&line[line.find("{\"event")?..]).ok()
    }
}

/// A case at one size on one kind of memory.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub case: String,
    pub bytes: usize,
    pub memory: Option<Memory>,
}

impl Subject {
    pub fn needs_threads(&self) -> bool {
        self.case.starts_with("threads-")
    }
}

#[derive(Deserialize)]
pub struct Record {
    pub served_by: Option<String>,
    value: Option<f64>,
    failure: Option<Failure>,
}

impl Record {
    pub fn time(&self) -> Result<f64, Status> {
        self.value.ok_or(self.failure.as_ref().map_or(Status::Wrong, |failure| failure.kind))
    }
}

#[derive(Deserialize)]
struct Failure {
    kind: Status,
}
