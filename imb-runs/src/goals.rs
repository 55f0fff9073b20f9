//! What the project sets out to reach in each case, and which of the machine's limits bounds it.

use std::fmt;

use crate::results::{Memory, Row, Setting};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// What our figure should be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// At least so many times as fast as the best peer.
    SpeedUp(f64),
    /// At most this, whatever the peers do.
    AtMost(f64),
}

impl Goal {
    /// `None` if the goal is about a peer, and none has a time.
    pub fn is_met(self, ours: f64, rival: Option<f64>) -> Option<bool> {
        match self {
            Self::SpeedUp(factor) => rival.map(|rival| rival >= ours * factor),
            Self::AtMost(bound) => Some(ours <= bound),
        }
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SpeedUp(factor) => write!(f, "{factor}x"),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
        }
    }
}

/// Within what two runs of the same code differ by.
const LEVEL: f64 = 0.85;

/// Cases whose speed-ups are summed up in a geometric mean.
pub struct Mean {
    pub name: &'static str,
    pub includes: fn(&Row) -> bool,
    pub goal: fn(Setting) -> Option<f64>,
}

pub const MEANS: [Mean; 2] = [
    Mean {
        name: "main cases",
        includes: |row| speed_up(row).is_some(),
        goal: |Setting { hosts, memory }| {
            (hosts == 1 && memory == Some(Memory::Allocate)).then_some(1.1)
        },
    },
    Mean {
        name: "application patterns",
        includes: |row| pattern_speed_up(row).is_some(),
        goal: |Setting { hosts, memory }| match (hosts, memory?) {
            (1, Memory::Allocate) => Some(1.4),
            (1, Memory::Malloc) => Some(1.7),
            (1, Memory::DynamicAllocMem) => Some(2.8),
            (1, _) => None,
            _ => Some(2.7),
        },
    },
];

/// IMB's Accumulate on one host should beat stock Open MPI 5.0 by this, at these sizes.
pub const IMB_ACCUMULATE: (Goal, [usize; 3]) = (Goal::SpeedUp(10.0), [4, 4 * KIB, 4 * MIB]);

/// A case, its size, and the speed-up to reach: on alloc-mem, allocate, malloc and dynamic, then on two hosts.
const SPEED_UPS: [(&str, usize, [f64; 5]); 16] = [
    ("accumulate", 4, [10.0, 1.0, 1.5, 1.3, 1.0]),
    ("accumulate", 4 * KIB, [10.0, 1.0, 1.5, 1.3, 1.0]),
    ("accumulate", 64 * KIB, [4.0, 1.0, 1.5, 1.3, 1.2]),
    ("accumulate", 4 * MIB, [3.0, 1.0, 1.5, 1.3, 1.7]),
    ("burst", KIB, [3.0, 1.0, 1.5, 1.3, 2.5]),
    ("accumulate-strided", 64 * KIB, [3.0, 1.0, 1.5, 1.3, 1.2]),
    ("fetch-add", 0, [8.0, 1.0, 1.0, 1.0, 1.0]),
    ("compare-and-swap", 0, [6.0, 1.0, 1.0, 1.0, 1.0]),
    ("put", 8, [10.0, 1.0, 1.0, 1.0, 1.0]),
    ("put", 4 * MIB, [1.5, 1.0, 1.0, 1.0, 1.0]),
    ("put-strided", 16 * KIB, [5.0, 1.0, 1.0, 1.0, 1.0]),
    ("get", 8, [10.0, 1.0, 1.0, 1.0, 1.0]),
    ("get", 4 * MIB, [1.3, 1.0, 1.0, 1.0, 1.0]),
    ("lock", 4, [10.0, 1.0, 1.0, 1.0, 2.0]),
    ("fence", 4, [3.0, 1.0, 1.0, 1.0, 1.4]),
    ("pscw", 4, [2.0, 1.0, 1.0, 1.0, 1.1]),
];

/// The speed-up to reach, if `row` is one of the main cases.
pub fn speed_up(row: &Row) -> Option<f64> {
    let (.., factors) =
        SPEED_UPS.iter().find(|(case, bytes, _)| (*case, *bytes) == (&row.case, row.bytes))?;
    let [on_one_host @ .., on_two] = factors;
    if row.hosts == 1 { on_one_host.get(row.memory? as usize).copied() } else { Some(*on_two) }
}

/// The speed-up to reach, if `row` is one of the application patterns.
fn pattern_speed_up(row: &Row) -> Option<f64> {
    Some(match &*row.case {
        "random-accumulate" if row.bytes > MIB => 3.0,
        "random-accumulate" => 2.0,
        "random-get" if row.hosts > 1 => 10.0,
        "random-get" if row.served_by == "rsrdma/mapped" => 2.0,
        // The best peer there neither zeroes a window's memory nor gives it back.
        "window-cycle" if row.hosts > 1 => 0.4,
        "random-get" | "random-flush-local" | "random-rget" | "indexed-get"
        | "indexed-accumulate" | "subarray-get" | "get-stream" | "large-get" | "window-cycle"
        | "alloc-churn" => LEVEL,
        _ => return None,
    })
}

pub fn goal(row: &Row) -> Option<Goal> {
    match &*row.case {
        "passive" => Some(Goal::AtMost(1000.0)),
        "put-arrival" | "burst-arrival" => Some(Goal::AtMost(300.0)),
        "fetch-add-beside-put" | "fetch-add-beside-get" => {
            Some(Goal::AtMost(if row.hosts == 1 { 100.0 } else { 2000.0 }))
        }
        "threads-put" => Some(Goal::SpeedUp(LEVEL)),
        "threads-accumulate" => Some(Goal::SpeedUp(1.5)),
        "create" => Some(Goal::SpeedUp(0.25)),
        "flush" | "flush-all" | "flush-local-all" => Some(Goal::AtMost(0.01)),
        "helper-computing" | "helper-idle" => Some(Goal::AtMost(1.0)),
        "ping-pong" | "allreduce" | "sendrecv-replace" | "idle-windows" => {
            Some(Goal::SpeedUp(0.97))
        }
        _ => speed_up(row).or(pattern_speed_up(row)).map(Goal::SpeedUp),
    }
}

/// The case and size, among the machine's limits, that the path of `row` cannot do without.
pub fn limit(row: &Row) -> Option<(&'static str, usize)> {
    let Setting { hosts, memory } = row.setting();
    let is_mapped = matches!(memory?, Memory::Allocate | Memory::AllocMem);
    speed_up(row)?;
    match (&*row.case, row.bytes) {
        // A burst's figure is for one of many operations, and a small copy is too quick to time.
        ("burst", _) => None,
        (_, bytes) if hosts > 1 => Some(("tcp", bytes.max(8))),
        ("put" | "get", 8) if is_mapped => None,
        ("fence" | "pscw", _) => Some(("cache-line", 0)),
        (_, bytes @ 4096..) => Some(("memcpy", bytes)),
        _ if is_mapped => Some(("locked-add", 0)),
        _ => Some(("cache-line", 0)),
    }
}
