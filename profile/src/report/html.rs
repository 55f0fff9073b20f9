//! The report as one page, which has no script and loads nothing.

use std::io::{self, Write};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Report, sum_by, units};
use crate::format::Totals;

/// Beyond so many ranks, a cell of the heat map stands for several.
const MOST_CELLS: u32 = 64;

/// The heat map's side, in its own units, and its colour.
const SIDE: f64 = 560.0;
const HEAT: &str = "#b33c00";

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 68em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.35em } h2 { font-size: 1.1em; margin: 1.8em 0 .5em }
h1, td, li, p, dd { overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
td, th { padding: .2em .6em; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
.number { text-align: right; white-space: nowrap; width: 6em; font-variant-numeric: tabular-nums }
.note { background: #fff4d6; padding: .5em .8em }
.bar { background: linear-gradient(#cfe5f3, #cfe5f3) no-repeat content-box right top / var(--share) 1.45em }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2em 1em } dt { color: #555 } dd { margin: 0 }
svg { width: 100%; max-width: 46em; font-size: 16px }";

impl Report {
    /// Writes the page.
    pub fn write_html(&self, mut file: impl Write) -> io::Result<()> {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "rsrdma: " (self.program) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (self.headline()) }
                    dl { @for (title, text) in self.circumstances() { dt { (title) } dd { (text) } } }
                    @for note in &self.notes { p.note { (note) } }
                    @if !self.advice.is_empty() {
                        h2 { "Advice, by the time at stake" }
                        ol { @for advice in &self.advice { li { b { (units::time(advice.nanos)) } " " (advice.text) } } }
                    }
                    @if !self.pairs.is_empty() { (self.heat_map()) }
                    @for (title, rows) in self.tables() { @if !rows.is_empty() { (table(title, &rows)) } }
                    h2 { "Call sites that take longest, from samples" }
                    table {
                        @for (site, nanos) in self.longest_sites() {
                            tr { td.number { (units::time(nanos)) } td { (site) } }
                        }
                    }
                }
            }
        };
        file.write_all(page.into_string().as_bytes())
    }

    fn heat_map(&self) -> Markup {
        let per_cell = self.ranks.div_ceil(MOST_CELLS);
        let across = self.ranks.div_ceil(per_cell);
        let cells =
            sum_by(self.pairs.iter().map(|&((origin, target), totals)| {
                ((origin / per_cell, target / per_cell), totals)
            }));
        let (side, most) = (SIDE / f64::from(across), cells[0].1.nanos.max(1));
        let ranks = |cell: u32| match (
            cell * per_cell,
            (cell * per_cell).saturating_add(per_cell).min(self.ranks) - 1,
        ) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}–{last}"),
        };
        let place = |cell: u32| f64::from(cell) * side;
        html! {
            h2 { "Time from each origin to each target" }
            p {
                "Point at a cell for its numbers. Grey ones had no operations."
                @if per_cell > 1 { " Each stands for " (per_cell) " by " (per_cell) " ranks." }
            }
            svg shape-rendering="crispEdges" viewBox="-80 -50 780 630" role="img" aria-label="Heat map of time by origin and target" {
                rect width=(SIDE) height=(SIDE) fill="#f4f4f4" {}
                text x=(SIDE / 2.0) y="-32" text-anchor="middle" { "target" }
                text transform="rotate(-90)" x=(-SIDE / 2.0) y="-62" text-anchor="middle" { "origin" }
                @for cell in (0..across).step_by(across.div_ceil(8) as usize) {
                    text x=(place(cell) + side / 2.0) y="-8" text-anchor="middle" { (cell * per_cell) }
                    text x="-8" y=(place(cell) + side / 2.0 + 5.0) text-anchor="end" { (cell * per_cell) }
                }
                @for &((origin, target), totals) in &cells {
                    rect x=(place(target)) y=(place(origin)) width=(side) height=(side) fill=(HEAT) fill-opacity=(opacity(totals.nanos as f64 / most as f64)) {
                        title {
                            (ranks(origin)) " to " (ranks(target)) ": " (totals.operations) " operations, "
                            (units::bytes(totals.bytes)) ", " (units::time(totals.nanos))
                        }
                    }
                }
                (colour_scale(most))
            }
        }
    }
}

/// The root keeps small shares of the longest time apart.
fn opacity(share: f64) -> String {
    format!("{:.2}", 0.08 + 0.92 * share.sqrt())
}

/// A column beside the heat map, from the `most` time down to none.
fn colour_scale(most: u64) -> Markup {
    const STEPS: u32 = 40;
    const TICKS: u32 = 4;
    let (left, height) = (SIDE + 24.0, SIDE / f64::from(STEPS));
    let share = |from_top: f64| (1.0 - from_top / SIDE).powi(2);
    html! {
        g role="img" aria-label="Colour scale" {
            text x=(left) y="-16" { "time" }
            rect x=(left) width="20" height=(SIDE) fill="#f4f4f4" {}
            @for top in (0..STEPS).map(|step| f64::from(step) * height) {
                rect x=(left) y=(top) width="20" height=(height) fill=(HEAT) fill-opacity=(opacity(share(top + height / 2.0))) {}
            }
            @for y in (0..=TICKS).map(|tick| f64::from(tick) * SIDE / f64::from(TICKS)) {
                text x=(left + 28.0) y=(y + 5.0) { (units::time((share(y) * most as f64) as u64)) }
            }
        }
    }
}

/// The bar behind each number is its share of the column's largest.
fn table(title: &str, rows: &[(String, Totals)]) -> Markup {
    let numbers = |it: &Totals| [it.calls, it.operations, it.bytes, it.nanos, it.waiting];
    let largest = |column: usize| rows.iter().map(|(_, it)| numbers(it)[column]).max().unwrap_or(0);
    html! {
        h2 { (title) }
        table {
            tr { th {} @for heading in units::HEADINGS { th.number { (heading) } } }
            @for (label, totals) in rows {
                tr {
                    td { (label) }
                    @for (column, cell) in units::cells(totals).iter().enumerate() {
                        td.number.bar style={ "--share:" (units::share(numbers(totals)[column], largest(column))) } { (cell) }
                    }
                }
            }
        }
    }
}
