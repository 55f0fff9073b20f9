//! The report as one page, which has no script and loads nothing.

use std::io::{self, Write};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Report, sum_by, units};
use crate::format::Totals;

/// Beyond so many ranks, a cell of the heat map stands for several.
const MOST_CELLS: u32 = 64;

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 62em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.35em } h2 { font-size: 1.1em; margin: 1.8em 0 .5em }
h1, td, li, p { overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
td, th { padding: .2em .6em; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
.number { text-align: right; white-space: nowrap; width: 6em; font-variant-numeric: tabular-nums }
.note { background: #fff4d6; padding: .5em .8em }
.bar { background: #0072b2; height: 1em; min-width: 1px }
svg { width: 100%; max-width: 40em; font-size: 16px }";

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
                    @for note in &self.notes { p.note { (note) } }
                    @if !self.advice.is_empty() {
                        h2 { "Advice, by the time at stake" }
                        ol { @for advice in &self.advice { li { b { (units::time(advice.nanos)) } " " (advice.text) } } }
                    }
                    @if !self.pairs.is_empty() { (self.heat_map()) (self.histograms()) }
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
        const SIDE: f64 = 560.0;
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
                "The darkest cell has " (units::time(most)) ". Point at a cell for its numbers."
                @if per_cell > 1 { " Each stands for " (per_cell) " by " (per_cell) " ranks." }
            }
            svg viewBox="-80 -50 660 620" role="img" aria-label="Heat map of time by origin and target" {
                rect width=(SIDE) height=(SIDE) fill="#f4f4f4" {}
                text x=(SIDE / 2.0) y="-32" text-anchor="middle" { "target" }
                text transform="rotate(-90)" x=(-SIDE / 2.0) y="-62" text-anchor="middle" { "origin" }
                @for cell in (0..across).step_by(across.div_ceil(8) as usize) {
                    text x=(place(cell) + side / 2.0) y="-8" text-anchor="middle" { (cell * per_cell) }
                    text x="-8" y=(place(cell) + side / 2.0 + 5.0) text-anchor="end" { (cell * per_cell) }
                }
                @for &((origin, target), totals) in &cells {
                    @let shade = 0.08 + 0.92 * (totals.nanos as f64 / most as f64).sqrt();
                    rect x=(place(target)) y=(place(origin)) width=(side) height=(side) fill="#b33c00" fill-opacity=(format!("{shade:.2}")) {
                        title {
                            (ranks(origin)) " to " (ranks(target)) ": " (totals.operations) " operations, "
                            (units::bytes(totals.bytes)) ", " (units::time(totals.nanos))
                        }
                    }
                }
            }
        }
    }

    fn histograms(&self) -> Markup {
        let most = |of: fn(&Totals) -> u64| {
            self.by_size.iter().map(|(_, totals)| of(totals)).max().unwrap_or(0)
        };
        let (operations, nanos) = (most(|totals| totals.operations), most(|totals| totals.nanos));
        let bar = |part, whole| html! { td { div.bar style={ "width:" (units::share(part, whole)) } {} } };
        html! {
            h2 { "Sizes" }
            table style="table-layout: fixed" {
                tr { th.number { "up to" } th.number { "operations" } th {} th.number { "time" } th {} }
                @for (size, totals) in &self.by_size {
                    tr {
                        td.number { (units::bytes(*size)) }
                        td.number { (totals.operations) } (bar(totals.operations, operations))
                        td.number { (units::time(totals.nanos)) } (bar(totals.nanos, nanos))
                    }
                }
            }
        }
    }
}

fn table(title: &str, rows: &[(String, Totals)]) -> Markup {
    html! {
        h2 { (title) }
        table {
            tr { th {} @for heading in units::HEADINGS { th.number { (heading) } } }
            @for (label, totals) in rows {
                tr { td { (label) } @for cell in units::cells(totals) { td.number { (cell) } } }
            }
        }
    }
}
