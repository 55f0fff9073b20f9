//! The report for a terminal.

use std::fmt::{self, Display, Formatter};

use super::{Report, units};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        self.circumstances().try_for_each(|(title, text)| writeln!(f, "{title}: {text}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))?;
        if !self.advice.is_empty() {
            writeln!(f, "\nAdvice, by the time at stake")?;
        }
        for advice in &self.advice {
            writeln!(f, "  {:>9}  {}", units::time(advice.nanos), advice.text)?;
        }
        for (title, rows) in self.tables().into_iter().filter(|(_, rows)| !rows.is_empty()) {
            let width = rows
                .iter()
                .map(|(label, _)| label.chars().count() + 2)
                .fold(title.len(), usize::max);
            let columns = |cells: [String; 5]| cells.map(|cell| format!("{cell:>12}")).concat();
            writeln!(f, "\n{title:width$}{}", columns(units::HEADINGS.map(String::from)))?;
            for (label, totals) in rows {
                writeln!(f, "{:width$}{}", format!("  {label}"), columns(units::cells(&totals)))?;
            }
        }
        if !self.sites.is_empty() {
            writeln!(f, "\nCall sites that take longest, from samples")?;
        }
        self.longest_sites()
            .try_for_each(|(site, nanos)| writeln!(f, "  {:>9}  {site}", units::time(nanos)))
    }
}
