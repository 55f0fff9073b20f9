//! SVG plots of time against size. Each library is one line: the best of its launch settings at each size.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::imb;
use crate::peers::{Library, OURS, PEERS, STOCK, is_ours};
use crate::results::{Memory, Results, Row, Setting, size};

const SWEPT: [&str; 3] = ["accumulate", "put", "get"];
const PANEL: (u32, u32) = (460, 400);
const LEGEND_HEIGHT: u32 = 44;
const FONT: &str = "sans-serif";

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const VERMILION: RGBColor = RGBColor(213, 94, 0);
const LIBRARY_COLOURS: [RGBColor; 4] =
    [RGBColor(86, 180, 233), RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

/// Whether a case's sizes are shown in a plot.
pub fn is_plotted(case: &str) -> bool {
    SWEPT.contains(&case) || case.starts_with("IMB ")
}

struct Panel {
    title: String,
    setting: Setting,
    case: String,
}

struct Line {
    title: String,
    peers: Vec<&'static str>,
    style: ShapeStyle,
}

fn lines() -> Vec<Line> {
    let line = |title: &str, peers, colour: RGBColor, width| Line {
        title: title.into(),
        peers,
        style: colour.stroke_width(width),
    };
    let mut lines = vec![
        line(OURS, vec![OURS], VERMILION, 4),
        line("Stock Open MPI 5.0", vec![STOCK], RGBColor(40, 40, 40), 2),
    ];
    for (library, colour) in Library::ALL.into_iter().zip(LIBRARY_COLOURS) {
        let peers = PEERS.iter().filter(|peer| peer.library == library && !is_ours(peer.name));
        let peers: Vec<_> = peers.map(|peer| peer.name).collect();
        let title = format!("{}{}", library.title(), if peers.len() > 1 { ", best" } else { "" });
        lines.push(line(&title, peers, colour, 2));
    }
    lines
}

impl Line {
    /// The best time at each size, by the size's binary logarithm.
    fn points(&self, results: &Results, panel: &Panel) -> Vec<(f64, f64)> {
        let mut best = BTreeMap::new();
        let is_mine = |row: &&Row| {
            row.setting() == panel.setting
                && row.case == panel.case
                && self.peers.contains(&&*row.peer)
        };
        for (bytes, time) in
            results.rows.iter().filter(is_mine).filter_map(|row| Some((row.bytes, row.time()?)))
        {
            // IMB prints hundredths of a microsecond, and a logarithmic axis has no zero.
            let time = time.max(0.005);
            best.entry(bytes).and_modify(|best: &mut f64| *best = best.min(time)).or_insert(time);
        }
        best.into_iter().map(|(bytes, time)| ((bytes as f64).log2(), time)).collect()
    }
}

/// Draws every plot that `results` has figures for.
pub fn draw_all(results: &Results, directory: &Path) -> Result<()> {
    let imb_panel = |hosts, benchmark: &str| Panel {
        title: format!("IMB-RMA {benchmark}, {}", Setting { hosts, memory: None }),
        setting: Setting { hosts, memory: Some(Memory::AllocMem) },
        case: format!("IMB {benchmark}"),
    };
    let mut plots =
        vec![("headline".into(), vec![imb_panel(1, "Accumulate"), imb_panel(2, "Accumulate")])];
    for hosts in [1, 2] {
        let panels = imb::TIMED.map(|benchmark| imb_panel(hosts, benchmark));
        plots.push((format!("imb {}", Setting { hosts, memory: None }), panels.into()));
    }
    for setting in results.rows.iter().map(Row::setting).collect::<BTreeSet<_>>() {
        let panels = SWEPT.map(|case| Panel {
            title: format!("{case}, {setting}"),
            setting,
            case: case.into(),
        });
        plots.push((format!("bench {setting}"), panels.into()));
    }

    let lines = lines();
    for (name, mut panels) in plots {
        panels.retain(|panel| lines[0].points(results, panel).len() > 1);
        if !panels.is_empty() {
            let file = name.replace(", ", "-").replace(' ', "-") + ".svg";
            draw(results, &lines, &panels, &directory.join(file))?;
        }
    }
    Ok(())
}

fn draw(results: &Results, lines: &[Line], panels: &[Panel], path: &Path) -> Result<()> {
    let width = PANEL.0 * panels.len().max(2) as u32;
    let root = SVGBackend::new(path, (width, PANEL.1 + LEGEND_HEIGHT)).into_drawing_area();
    root.fill(&WHITE)?;
    let (charts, legend) = root.split_vertically(PANEL.1);
    for (panel, area) in panels.iter().zip(charts.split_evenly((1, panels.len()))) {
        draw_panel(results, lines, panel, &area)?;
    }

    let entry_width = |line: &Line| 44 + 7 * line.title.len() as i32;
    let mut x = (width as i32 - lines.iter().map(entry_width).sum::<i32>()) / 2 + 8;
    for line in lines {
        legend.draw(&PathElement::new([(x, 18), (x + 20, 18)], line.style))?;
        legend.draw(&Text::new(&*line.title, (x + 25, 12), (FONT, 16)))?;
        x += entry_width(line);
    }
    Ok(root.present()?)
}

fn draw_panel(
    results: &Results,
    lines: &[Line],
    panel: &Panel,
    area: &DrawingArea<SVGBackend, Shift>,
) -> Result<()> {
    let series: Vec<_> = lines.iter().map(|line| line.points(results, panel)).collect();
    let decades = series.iter().flatten().map(|(_, time)| time.log10());
    let lowest = decades.clone().fold(f64::MAX, f64::min).floor() as i32;
    let highest = decades.fold(f64::MIN, f64::max).floor() as i32 + 1;

    // Both axes count in hundredths of a doubling or a decade, so that labels fall on round figures.
    let sizes = (200..2200).with_key_points((200..=2200).step_by(400).collect());
    let times = (lowest * 100..highest * 100)
        .with_key_points((lowest..=highest).map(|decade| decade * 100).collect());
    let mut chart = ChartBuilder::on(area)
        .caption(&panel.title, (FONT, 20))
        .margin(12)
        .margin_right(28)
        .x_label_area_size(26)
        .y_label_area_size(58)
        .build_cartesian_2d(sizes, times)?;
    chart
        .configure_mesh()
        .label_style((FONT, 15))
        .light_line_style(TRANSPARENT)
        .bold_line_style(RGBColor(225, 225, 225))
        .x_label_formatter(&|doublings: &i32| size(1usize << (doublings / 100)))
        .y_label_formatter(&|decades| time_label(decades / 100))
        .draw()?;
    // Ours is first, and is drawn last, on top.
    for (line, points) in lines.iter().zip(series).rev() {
        let points = points
            .into_iter()
            .map(|(size, time)| ((size * 100.0) as i32, (time.log10() * 100.0).round() as i32));
        chart.draw_series(LineSeries::new(points, line.style))?;
    }
    Ok(())
}

/// A bar for each whole program: its speed-up over the best peer, on a logarithmic axis.
pub fn draw_programs(results: &Results, path: &Path) -> Result<()> {
    let bar = |row: &Row| {
        Some((format!("{}, {}", row.case, row.setting()), results.speed_up(row)?.median))
    };
    let bars: Vec<_> = results.of(OURS).filter_map(bar).collect();
    let most = bars.iter().map(|(_, ratio)| ratio * 1.5).fold(2.0, f64::max);
    let root = SVGBackend::new(path, (2 * PANEL.0, PANEL.1)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .caption("Speed-up over the best peer", (FONT, 20))
        .margin(12)
        .x_label_area_size(26)
        .y_label_area_size(280)
        .build_cartesian_2d(
            (0.5..most).log_scale().base(2.0),
            (0..bars.len().saturating_sub(1)).into_segmented(),
        )?;
    let name = |place: &SegmentValue<usize>| match *place {
        SegmentValue::CenterOf(index) => bars[bars.len() - 1 - index].0.clone(),
        _ => String::new(),
    };
    let mut mesh = chart.configure_mesh();
    mesh.label_style((FONT, 15))
        .disable_y_mesh()
        .light_line_style(TRANSPARENT)
        .y_labels(bars.len());
    mesh.x_label_formatter(&|ratio| format!("{ratio}x")).y_label_formatter(&name).draw()?;
    // Not a `Histogram`, which draws its bars in the order of a hash map.
    chart.draw_series(bars.iter().rev().enumerate().map(|(place, &(_, ratio))| {
        let corners = [(1.0, SegmentValue::Exact(place)), (ratio, SegmentValue::Exact(place + 1))];
        let mut bar = Rectangle::new(corners, VERMILION.filled());
        bar.set_margin(6, 6, 0, 0);
        bar
    }))?;
    Ok(root.present()?)
}

/// Ten to the power `decade`, in microseconds, with a fitting unit.
fn time_label(decade: i32) -> String {
    let unit = (decade.div_euclid(3) + 1).clamp(0, 3);
    format!("{} {}", 10f64.powi(decade - 3 * (unit - 1)), ["ns", "µs", "ms", "s"][unit as usize])
}
