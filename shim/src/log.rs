//! Lines on stderr, tagged by rank: our messages, and `tracing`'s events.

#![forbid(unsafe_code)]

use std::{
    fmt::{self, Write as _},
    io::{self, Write as _},
    sync::LazyLock,
};

use rsrdma_abi::launcher;
use tracing::{
    Event, Metadata, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
};

/// The rank in the job.
pub(crate) static RANK: LazyLock<u32> = LazyLock::new(|| launcher::rank().unwrap_or(0));

/// Whether this is the rank to print what all ranks would.
pub fn is_first_rank() -> bool {
    *RANK == 0
}

/// Prints a message with one write, so that the lines of several ranks do not mix.
pub fn say(message: impl fmt::Display) {
    let tagged = |line| format!("rsrdma: rank {}: {line}\n", *RANK);
    let lines: String = message.to_string().lines().map(tagged).collect();
    // A closed stderr is no reason to fail.
    let _ = io::stderr().write_all(lines.as_bytes());
}

/// Prints `tracing`'s events from now on. At 0 there is no subscriber, and an event costs one load.
pub(crate) fn start(verbose: usize) {
    let level = match verbose {
        0 => return,
        1 => LevelFilter::INFO,
        2 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    };
    // This library has its own copy of `tracing`, so this fails only when MPI starts a second time.
    let _ = tracing::subscriber::set_global_default(Printer(level));
}

struct Printer(LevelFilter);

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.level() <= &self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        say(line.trim_start());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
