//! Results as Markdown tables: for the terminal, for results/README.md, and for docs/performance.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rsrdma_harness::source_root;

use crate::peers::{ENTRANTS, OURS, PEERS, PRELOADED, STOCK, is_ours};
use crate::ratio::Ratio;
use crate::results::{Results, Row, Setting, size};
use crate::{groups, plots, setup};

/// The cases that the manual shows in each setting.
const SHOWN: [&str; 13] = [
    "accumulate 4 B",
    "accumulate 4 MiB",
    "burst 1 KiB",
    "put 8 B",
    "get 4 MiB",
    "put-strided 16 KiB",
    "fetch-add",
    "lock 4 B",
    "fence 4 B",
    "passive 4 B",
    "short-window 4 KiB",
    "create 4 MiB",
    "turns",
];

/// From this speed-up on, a case is level.
const LEVEL: f64 = 0.85;

/// Redraws the published plots, and rewrites the tables beside them and in the manual.
pub fn publish(results: &Results) -> Result<()> {
    plots::draw_all(results, &setup::results_directory())?;
    let facts = results.facts.iter().map(|(name, value)| vec![name.clone(), value.clone()]);
    fill_in(
        &setup::results_directory().join("README.md"),
        &[
            ("machine", table(&["", ""], facts)),
            ("imb", imb(results) + &preloaded(results, is_headline)),
            (
                "compared",
                by_setting(results, |row| row.memory.is_some() && groups::is_compared(row)),
            ),
            (
                "others",
                by_case(results, |row| !groups::is_compared(row) && !plots::is_plotted(&row.case)),
            ),
            ("overhead", by_setting(results, |row| row.memory.is_none())),
            ("limits", limits(results)),
            ("losses", losses(results)),
            ("failures", failures(results)),
        ],
    )?;
    fill_in(
        &source_root().join("docs/performance.md"),
        &[
            ("tally", tally(results)),
            ("memory", by_case(results, |row| SHOWN.contains(&&*row.label()))),
            ("imb", imb(results) + &preloaded(results, is_headline)),
        ],
    )
}

/// Redraws the plot of whole programs, and rewrites their table in the manual.
pub fn publish_programs(results: &Results) -> Result<()> {
    plots::draw_programs(results, &setup::program_results_directory().join("programs.svg"))?;
    fill_in(&source_root().join("docs/performance.md"), &[("programs", programs(results))])
}

/// Whole programs, in seconds.
pub fn programs(results: &Results) -> String {
    let peers = ENTRANTS.map(|peer| peer.name);
    let line = |ours: &Row| {
        let cell = |peer| match results.of(peer).find(|row| row.is_same_case(ours)) {
            Some(row) => row.time().map_or(format!("{:?}", row.status).to_lowercase(), |time| {
                format!("{:.2}", time / 1e6)
            }),
            None => String::new(),
        };
        let speed_up = with_interval(results.speed_up(ours));
        [vec![ours.case.clone(), ours.hosts.to_string()], peers.map(cell).into(), vec![speed_up]]
            .concat()
    };
    table(&[&["Program", "Hosts"], &peers[..], &["Speed-up"]].concat(), results.of(OURS).map(line))
}

fn fill_in(path: &Path, sections: &[(&str, String)]) -> Result<()> {
    let mut page = fs::read_to_string(path)?;
    for (name, text) in sections {
        page = replace_section(&page, name, text)
            .with_context(|| format!("{} lacks the markers of `{name}`", path.display()))?;
    }
    Ok(fs::write(path, page)?)
}

/// Every figure of ours against the best peer's.
pub fn summary(results: &Results) -> String {
    let sections = [
        by_setting(results, |_| true),
        imb(results),
        preloaded(results, |row| !row.is_imb() || is_headline(row)),
        limits(results),
        failures(results),
        tally(results),
    ];
    sections
        .into_iter()
        .filter(|text| text != NOTHING && !text.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}

fn replace_section(page: &str, name: &str, text: &str) -> Option<String> {
    let (begin, end) = (format!("<!-- begin {name} -->\n"), format!("<!-- end {name} -->"));
    let (before, rest) = page.split_once(&begin)?;
    let (_, after) = rest.split_once(&end)?;
    Some(format!("{before}{begin}\n{text}\n{end}{after}"))
}

const NOTHING: &str = "None.\n";

/// A Markdown table, padded so that it also reads as plain text. Empty columns are left out.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut lines = vec![headings.iter().map(|heading| heading.to_string()).collect::<Vec<_>>()];
    lines.extend(rows);
    if lines.len() == 1 {
        return NOTHING.into();
    }
    let is_used = |column: &usize| lines[1..].iter().any(|cells| !cells[*column].is_empty());
    let width =
        |column: usize| lines.iter().map(|cells| cells[column].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let columns: Vec<_> = (0..headings.len()).filter(is_used).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let line = |cells: &Vec<String>| {
        let cell = |&column: &usize| format!("| {:1$} ", cells[column], widths[column]);
        columns.iter().map(cell).collect::<String>() + "|\n"
    };
    lines.iter().map(line).collect()
}

/// Three significant digits, or all of a whole number's.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 4.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

fn status(row: &Row) -> String {
    format!("{:?}", row.status).to_lowercase()
}

/// How many times as long the first time is as the second.
fn ratio(slower: Option<f64>, faster: Option<f64>) -> String {
    let times = slower.zip(faster.filter(|&faster| faster > 0.0));
    times.map(|(slower, faster)| format!("{}x", figure(slower / faster))).unwrap_or_default()
}

fn factor(ratio: Option<Ratio>) -> String {
    ratio.map(|ratio| format!("{}x", figure(ratio.median))).unwrap_or_default()
}

fn with_interval(ratio: Option<Ratio>) -> String {
    let interval = ratio.and_then(|ratio| ratio.interval).map(|ends| ends.map(figure));
    factor(ratio) + &interval.map(|[low, high]| format!(" ({low} to {high})")).unwrap_or_default()
}

/// The columns that every comparison starts with.
const COMPARISON: [&str; 5] = ["Case", "rsrdma", "Best peer", "Which", "Speed-up"];

fn comparison(results: &Results, ours: &Row) -> Vec<String> {
    let rival = results.best_rival(ours);
    let is_time = ours.is_time();
    vec![
        ours.label() + if is_time { "" } else { " (% of a core)" },
        ours.time().map_or_else(|| status(ours), figure),
        rival.and_then(Row::time).map(figure).unwrap_or_default(),
        rival.map(|row| row.peer.clone()).unwrap_or_default(),
        with_interval(results.speed_up(ours).filter(|_| is_time)),
    ]
}

fn settings(results: &Results) -> BTreeSet<Setting> {
    results.of(OURS).map(Row::setting).collect()
}

/// A table for each setting, of our rows that are `wanted`.
fn by_setting(results: &Results, wanted: impl Fn(&Row) -> bool) -> String {
    let line = |ours: &Row| {
        let limit = groups::limit(ours).and_then(|(case, bytes)| {
            let measured =
                |row: &&Row| (row.hosts, &*row.case, row.bytes) == (ours.hosts, case, bytes);
            Some(format!(
                "{} {case}",
                ratio(Some(ours.time()?), Some(results.rows.iter().find(measured)?.time()?))
            ))
        });
        [comparison(results, ours), vec![limit.unwrap_or_default()]].concat()
    };
    let section = |setting: Setting| {
        let rows: Vec<_> =
            results.of(OURS).filter(|row| row.setting() == setting && wanted(row)).collect();
        let headings = [&COMPARISON[..], &["Over the limit"]].concat();
        let table = table(&headings, rows.iter().map(|row| line(row)));
        let title = setting.to_string();
        let title = title[..1].to_uppercase() + &title[1..];
        let means = mean(results, "main cases", groups::is_main, &rows)
            + &mean(results, "application patterns", groups::is_pattern, &rows);
        (!rows.is_empty()).then(|| format!("### {title}\n\n{table}{means}"))
    };
    settings(results).into_iter().filter_map(section).collect::<Vec<_>>().join("\n")
}

/// A sentence on the geometric mean of some speed-ups among `rows`, which are of one setting.
fn mean(results: &Results, name: &str, includes: fn(&Row) -> bool, rows: &[&Row]) -> String {
    let included = rows.iter().filter(|row| includes(row));
    let logs: Vec<_> =
        included.filter_map(|row| Some(results.speed_up(row)?.median.ln())).collect();
    if logs.len() < 2 {
        return String::new();
    }
    let mean = (logs.iter().sum::<f64>() / logs.len() as f64).exp();
    let (count, mean) = (logs.len(), figure(mean));
    format!("\nGeometric mean of the speed-ups in the {count} {name}: {mean}x.\n")
}

fn is_headline(row: &Row) -> bool {
    row.case == "IMB Accumulate" && groups::IMB_SIZES.contains(&row.bytes)
}

/// The preloaded library against its MPI's own best and against the component, if it has run a `wanted` case.
fn preloaded(results: &Results, wanted: impl Fn(&Row) -> bool) -> String {
    let library = |name: &str| PEERS.iter().find(|peer| peer.name == name).map(|peer| peer.library);
    let line = |ours: &Row| {
        let alike = || results.rows.iter().filter(|row| row.is_same_case(ours));
        let own =
            alike().filter(|row| !is_ours(&row.peer) && library(&row.peer) == library(&ours.peer));
        let own = own.filter_map(|row| Some((row, row.over(ours)?)));
        let (own, speed_up) = own.min_by(|a, b| a.1.median.total_cmp(&b.1.median)).unzip();
        let component = alike().find(|row| row.peer == OURS);
        vec![
            library(&ours.peer).map_or("", |library| library.title()).into(),
            ours.setting().to_string(),
            ours.label(),
            ours.time().map_or_else(|| status(ours), figure),
            own.and_then(Row::time).map(figure).unwrap_or_default(),
            factor(speed_up),
            factor(component.and_then(|component| ours.over(component))),
        ]
    };
    let rows = PRELOADED.into_iter().flat_map(|peer| results.of(peer)).filter(|row| wanted(row));
    let headings =
        ["Under", "Setting", "Case", "rsrdma", "Its own", "Speed-up", "Over rsrdma under Open MPI"];
    Some(table(&headings, rows.map(line)))
        .filter(|text| text != NOTHING)
        .map_or(String::new(), |text| format!("\n{text}"))
}

fn imb(results: &Results) -> String {
    let rows = results.of(OURS).filter(|row| is_headline(row));
    let line = |ours: &Row| {
        let stock = results.of(STOCK).find(|row| row.is_same_case(ours));
        let against_stock = vec![
            stock.and_then(Row::time).map(figure).unwrap_or_default(),
            factor(stock.and_then(|stock| stock.over(ours))),
        ];
        [vec![ours.hosts.to_string()], comparison(results, ours), against_stock].concat()
    };
    table(&[&["Hosts"], &COMPARISON[..], &["Stock 5.0", "Speed-up"]].concat(), rows.map(line))
}

/// Our time and speed-up in each setting, for the cases that are `wanted`.
fn by_case(results: &Results, wanted: impl Fn(&Row) -> bool) -> String {
    let settings: Vec<_> =
        settings(results).into_iter().filter(|setting| setting.memory.is_some()).collect();
    let cases =
        results.of(OURS).filter(|row| Some(&row.setting()) == settings.first() && wanted(row));
    let line = |case: &Row| {
        let cell = |setting: &Setting| {
            let ours = results
                .of(OURS)
                .find(|row| row.setting() == *setting && row.label() == case.label())?;
            let speed_up = results.speed_up(ours);
            let is_clear = speed_up.is_none_or(|ratio| ratio.is_win() || ratio.is_loss());
            let time = ours.time().map_or_else(|| status(ours), figure);
            Some(format!("{time} ({}{})", if is_clear { "" } else { "≈" }, factor(speed_up)))
        };
        [case.label()]
            .into_iter()
            .chain(settings.iter().map(|setting| cell(setting).unwrap_or_default()))
            .collect()
    };
    let titles: Vec<_> = settings.iter().map(Setting::to_string).collect();
    table(
        &["Case"].into_iter().chain(titles.iter().map(String::as_str)).collect::<Vec<_>>(),
        cases.map(line),
    )
}

/// The limits are the cases that open no window. TCP's are those between two hosts.
fn limits(results: &Results) -> String {
    let is_limit = |row: &&Row| {
        row.memory.is_none() && row.served_by.is_empty() && (row.case == "tcp") == (row.hosts > 1)
    };
    table(
        &["Limit", "Time"],
        results
            .of(STOCK)
            .filter(is_limit)
            .filter_map(|row| Some(vec![row.label(), figure(row.time()?)])),
    )
}

/// Every case with a window in which some peer is faster beyond doubt, with the sizes of one case on one line.
fn losses(results: &Results) -> String {
    let mut lost: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ours in results.of(OURS).filter(|row| row.memory.is_some()) {
        if let Some(ratio) = results.speed_up(ours).filter(|ratio| ratio.is_loss()) {
            lost.entry((ours.setting(), &ours.case)).or_default().push((ratio.median, ours));
        }
    }
    let line = |rows: Vec<(f64, &Row)>| {
        let sizes: Vec<_> =
            rows.iter().filter(|(_, row)| row.bytes > 0).map(|(_, row)| size(row.bytes)).collect();
        let (_, worst) = rows.into_iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(
            [vec![worst.setting().to_string()], comparison(results, worst), vec![sizes.join(", ")]]
                .concat(),
        )
    };
    let headings = [&["Setting"], &COMPARISON[..], &["All sizes lost"]].concat();
    table(&headings, lost.into_values().filter_map(line))
}

/// How many cases with a window are won and lost in each setting.
fn tally(results: &Results) -> String {
    let line = |setting: Setting| {
        let rows = results.of(OURS).filter(|row| row.setting() == setting);
        let ratios: Vec<_> = rows.filter_map(|row| results.speed_up(row)).collect();
        let count = |counts: fn(Ratio) -> bool| ratios.iter().filter(|&&one| counts(one)).count();
        let (won, lost) = (count(Ratio::is_win), count(Ratio::is_loss));
        let behind = count(|ratio| ratio.is_loss() && ratio.median < LEVEL);
        let counts = [won, ratios.len() - won - lost, lost - behind, behind].map(|n| n.to_string());
        [vec![setting.to_string()], counts.into()].concat()
    };
    let settings = settings(results).into_iter().filter(|setting| setting.memory.is_some());
    let headings = ["Setting", "Won", "Undecided", "Lost, but level", "Lost"];
    table(&headings, settings.map(line))
}

fn failures(results: &Results) -> String {
    let mut failed: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for row in results.rows.iter().filter(|row| row.status.is_failure()) {
        let label = if row.case == "all" { "every later case".into() } else { row.label() };
        failed.entry((&row.peer, row.setting(), status(row))).or_default().push(label);
    }
    let lines = failed.into_iter().map(|((peer, setting, status), cases)| {
        vec![peer.clone(), setting.to_string(), status, cases.join(", ")]
    });
    table(&["Peer", "Setting", "Outcome", "Cases"], lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Memory, Status};

    #[test]
    fn a_case_is_held_against_the_best_peer_and_the_machines_limit() {
        let setting = Setting { hosts: 1, memory: Some(Memory::AllocMem) };
        let row = |peer, case, time| Row::new(peer, setting, case, 4, time);
        let rows = vec![
            row(OURS, "accumulate", Ok(0.05)),
            row(OURS, "lock", Ok(0.1)),
            row(OURS, "fence", Err(Status::Hung)),
            row("a", "accumulate", Ok(0.6)),
            row("a", "lock", Ok(2.0)),
            row("b", "lock", Ok(0.9)),
            Row::new(STOCK, Setting { hosts: 1, memory: None }, "locked-add", 0, Ok(0.01)),
        ];
        let text = by_setting(&Results { rows, facts: Vec::new() }, |_| true).replace(' ', "");
        assert!(text.contains("|accumulate4B|0.0500|0.600|a|12.0x|5.00xlocked-add|"), "{text}");
        assert!(text.contains("|lock4B|0.100|0.900|b|9.00x|10.0xlocked-add|"), "{text}");
        assert!(text.contains("|fence4B|hung|||||"), "{text}");
    }

    #[test]
    fn patterns_have_their_own_mean_and_types_meet_only_open_mpi() {
        let setting = Setting { hosts: 1, memory: Some(Memory::Malloc) };
        let times = [
            (OURS, "indexed-get", 1.0),
            (STOCK, "indexed-get", 2.0),
            ("mpich-ucx", "indexed-get", 0.1),
            (OURS, "large-get", 1.0),
            (STOCK, "large-get", 9.0),
            ("mpich-ucx", "large-get", 8.0),
        ];
        let rows = times.map(|(peer, case, time)| Row::new(peer, setting, case, 8, Ok(time)));
        let text = by_setting(&Results { rows: rows.into(), facts: Vec::new() }, |_| true);
        assert!(text.contains("2 application patterns: 4.00x."), "{text}");
    }

    #[test]
    fn the_preloaded_library_is_held_against_its_own_mpi_and_the_component() {
        let times = [
            (OURS, 1.0),
            (PRELOADED[0], 2.0),
            ("mpich-ucx", 8.0),
            ("mpich-ofi", 6.0),
            ("intel-mpi", 3.0),
        ];
        let rows = times.map(|(peer, time)| {
            Row::new(peer, Setting { hosts: 1, memory: None }, "put", 8, Ok(time))
        });
        let text =
            preloaded(&Results { rows: rows.into(), facts: Vec::new() }, |_| true).replace(' ', "");
        assert!(text.contains("|MPICH|onehost|put8B|2.00|6.00|3.00x|2.00x|"), "{text}");
    }

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let page = "a\n<!-- begin x -->\nold\n<!-- end x -->\nb";
        assert_eq!(
            replace_section(page, "x", "new\n").unwrap(),
            "a\n<!-- begin x -->\n\nnew\n\n<!-- end x -->\nb"
        );
        assert_eq!(replace_section(page, "y", "new\n"), None);
    }
}
