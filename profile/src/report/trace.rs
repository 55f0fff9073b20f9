//! The timeline, in the Chrome trace format. Its times are in microseconds.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use serde_json::json;

use super::Report;

impl Report {
    /// Writes each rank's longest calls, and the share of each interval that it spent in calls.
    pub fn write_trace(&self, mut file: impl Write) -> io::Result<()> {
        let first =
            self.profiles.iter().map(|(profile, _)| profile.header.started).min().unwrap_or(0);
        let mut separator = "{\"traceEvents\":[\n";
        for (profile, windows) in &self.profiles {
            let (header, activity) = (&profile.header, &profile.activity);
            let at = |moment: f64| ((header.started - first) as f64 + moment) / 1e3;
            let name = format!("rank {} on {}", header.rank, header.host);
            let title = json!({"ph": "M", "pid": header.rank, "name": "process_name", "args": {"name": name}});
            // Perfetto takes thread 0 for the one numbered as its process, and a number for one thread of the whole trace.
            let tid = |thread: u32| {
                (u64::from(thread) + 1) * u64::from(header.ranks) + u64::from(header.rank)
            };
            let spans = || profile.spans.iter().chain(&profile.unfinished);
            let threads = BTreeSet::from_iter(spans().map(|span| span.thread)).into_iter().map(|thread| {
                json!({"ph": "M", "pid": header.rank, "tid": tid(thread), "name": "thread_name", "args": {"name": format!("thread {thread}")}})
            });
            let calls = spans().map(|span| {
                json!({
                    "ph": "X", "pid": header.rank, "tid": tid(span.thread), "name": span.call,
                    "ts": at(span.start as f64), "dur": span.nanos as f64 / 1e3,
                    "args": {"window": span.window.and_then(|index| Some(&windows.get(index)?.label)), "target": span.target},
                })
            });
            let interval = activity.interval.max(1) as f64;
            let shares = activity.nanos.iter().chain([&0]).enumerate().map(|(index, &nanos)| {
                json!({
                    "ph": "C", "pid": header.rank, "name": "in one-sided calls",
                    "ts": at(index as f64 * interval), "args": {"percent": 100.0 * nanos as f64 / interval},
                })
            });
            for event in [title].into_iter().chain(threads).chain(calls).chain(shares) {
                write!(file, "{}{event}", std::mem::replace(&mut separator, ",\n"))?;
            }
        }
        writeln!(file, "\n]}}")
    }
}
