//! Numbers for people.

use crate::format::Totals;

pub(super) const HEADINGS: [&str; 5] = ["calls", "operations", "bytes", "time", "waiting"];

pub(super) fn cells(
    &Totals { calls, operations, bytes: moved, nanos, waiting }: &Totals,
) -> [String; 5] {
    [calls.to_string(), operations.to_string(), bytes(moved), time(nanos), time(waiting)]
}

pub(super) fn time(nanos: u64) -> String {
    scaled(nanos, 1000.0, &["ns", "µs", "ms", "s"])
}

pub(super) fn bytes(bytes: u64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub(super) fn share(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn scaled(number: u64, step: f64, units: &[&str]) -> String {
    let (mut number, mut unit) = (number as f64, 0);
    while number >= step && unit + 1 < units.len() {
        (number, unit) = (number / step, unit + 1);
    }
    let decimals = usize::from(number < 100.0 && number.fract() != 0.0);
    format!("{number:.decimals$} {}", units[unit])
}
