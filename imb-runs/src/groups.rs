//! The groups in which cases are reported, and which of the machine's limits bounds each case.

use crate::results::{Memory, Row, Setting};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The sizes at which IMB's Accumulate is shown.
pub const IMB_SIZES: [usize; 3] = [4, 4 * KIB, 4 * MIB];

const MAIN_CASES: [(&str, &[usize]); 11] = [
    ("accumulate", &[4, 4 * KIB, 64 * KIB, 4 * MIB]),
    ("burst", &[KIB]),
    ("accumulate-strided", &[64 * KIB]),
    ("fetch-add", &[0]),
    ("compare-and-swap", &[0]),
    ("put", &[8, 4 * MIB]),
    ("put-strided", &[16 * KIB]),
    ("get", &[8, 4 * MIB]),
    ("lock", &[4]),
    ("fence", &[4]),
    ("pscw", &[4]),
];

const PATTERNS: [&str; 12] = [
    "random-accumulate",
    "random-get",
    "random-flush-local",
    "random-rget",
    "indexed-get",
    "indexed-accumulate",
    "subarray-get",
    "get-stream",
    "large-get",
    "short-window",
    "window-cycle",
    "alloc-churn",
];

/// Cases of progress, threads and set-up, which count in no mean.
const SIDE_CASES: [&str; 15] = [
    "passive",
    "put-arrival",
    "burst-arrival",
    "fetch-add-beside-put",
    "fetch-add-beside-get",
    "fetch-add-beside-accumulate",
    "turns",
    "threads-put",
    "threads-accumulate",
    "create",
    "flush",
    "flush-all",
    "flush-local-all",
    "helper-computing",
    "helper-idle",
];

pub fn is_main(row: &Row) -> bool {
    MAIN_CASES.iter().any(|(case, sizes)| *case == row.case && sizes.contains(&row.bytes))
}

pub fn is_pattern(row: &Row) -> bool {
    PATTERNS.contains(&&*row.case)
}

/// Whether it gets a line with the best peer in each setting.
pub fn is_compared(row: &Row) -> bool {
    is_main(row) || is_pattern(row) || SIDE_CASES.contains(&&*row.case)
}

/// The case and size, among the machine's limits, that the path of `row` cannot do without.
pub fn limit(row: &Row) -> Option<(&'static str, usize)> {
    let Setting { hosts, memory } = row.setting();
    let is_mapped = matches!(memory?, Memory::Allocate | Memory::AllocMem);
    match (&*row.case, row.bytes) {
        _ if !is_main(row) => None,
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
