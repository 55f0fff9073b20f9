//! The findings that the user has asked not to hear of.

use wildmatch::WildMatch;

use crate::{Category, Finding, Place};

/// The rules of a suppression file: lines such as `race:heat.c:12`.
#[derive(Debug, Default)]
pub struct Suppressions(Vec<(Category, WildMatch)>);

impl Suppressions {
    /// Reads a file's contents. The error names the line and the cure.
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let (text, ..) = encoding_rs::UTF_8.decode(file);
        let lines = text.lines().flat_map(|line| line.split('\r')).zip(1..);
        let rules = lines.filter_map(|(line, number)| {
            let line = line.split('#').next().map(str::trim).filter(|line| !line.is_empty())?;
            let form = "write race:PATTERN or misuse:PATTERN, where PATTERN is a function, a file or FILE:LINE";
            Some(rule(line).ok_or_else(|| format!("line {number}: cannot read {line:?}: {form}")))
        });
        rules.collect::<Result<_, _>>().map(Self)
    }

    /// Whether a rule matches either side of a finding, or the constructor of its window.
    pub fn hide(&self, finding: &Finding) -> bool {
        let window = finding.memory.as_ref().and_then(|memory| memory.window.as_ref());
        let places = finding.sides.iter().map(|side| &side.place);
        // A function that makes a window mostly uses others too, so only its line stands for the window.
        let names: Vec<_> =
            places.flat_map(names).chain(window.into_iter().flat_map(lines)).collect();
        let mut patterns = self.0.iter().filter(|(category, _)| *category == finding.category);
        patterns.any(|(_, pattern)| names.iter().any(|name| pattern.matches(name)))
    }
}

fn rule(line: &str) -> Option<(Category, WildMatch)> {
    let (category, pattern) = line.split_once(':')?;
    let category = [Category::Race, Category::Misuse, Category::Note]
        .into_iter()
        .find(|known| known.to_string().eq_ignore_ascii_case(category.trim()))?;
    let pattern = pattern.trim().trim_matches(['"', '\'']).trim_start_matches("./");
    let is_text = !pattern.is_empty() && !pattern.contains(['\0', char::REPLACEMENT_CHARACTER]);
    is_text.then(|| (category, WildMatch::new(pattern)))
}

/// A path, and each part of it that follows a slash.
fn tails(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once(path).chain(path.match_indices('/').map(|(at, _)| &path[at + 1..]))
}

fn lines(place: &Place) -> impl Iterator<Item = String> {
    place
        .name
        .line
        .iter()
        .flat_map(|(file, line)| tails(file).map(move |file| format!("{file}:{line}")))
}

fn names(place: &Place) -> impl Iterator<Item = String> {
    let Place { call, name } = place;
    let files =
        name.line.iter().map(|(file, _)| file).chain(name.offset.iter().map(|(binary, _)| binary));
    let offsets = (name.offset.iter()).flat_map(|(binary, offset)| {
        tails(binary).map(move |binary| format!("{binary}+{offset:#x}"))
    });
    let words =
        files.flat_map(|file| tails(file)).chain(name.function.as_deref()).chain([call.as_str()]);
    words.map(String::from).chain(lines(place)).chain(offsets)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::tests::race;

    fn hides(file: impl AsRef<[u8]>) -> bool {
        Suppressions::parse(file.as_ref()).unwrap().hide(&race())
    }

    #[test]
    fn a_rule_matches_a_whole_name_of_either_side() {
        for pattern in [
            "exchange",
            "exch*",
            "heat.c",
            "my app/heat.c:30",
            "heat.c:7",
            "heat",
            "heat+0x1001",
            "MPI_Put",
        ] {
            assert!(hides(format!("race:{pattern}")), "{pattern}");
        }
        for rule in
            ["race:exch", "race:heat.c:1", "race:eat.c", "misuse:exchange", "# race:exchange", ""]
        {
            assert!(!hides(rule), "{rule}");
        }
    }

    #[test]
    fn a_file_may_be_saved_by_any_editor() {
        let wide: Vec<_> =
            "\u{feff}race:exchange\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(hides(wide) && hides(b"# caf\xe9\nrace:exchange"));
        for text in [
            "\u{feff}race:exchange\r\n",
            "#\rrace:exchange\r",
            "\n\t Race : \"exchange\"\u{a0} # known\n\n",
        ] {
            assert!(hides(text), "{text:?}");
        }
    }

    #[test]
    fn a_line_that_is_no_rule_is_named() {
        for text in ["\r\nexchange", "\nraces:exchange", "race:a\nrace:"] {
            assert!(
                Suppressions::parse(text.as_bytes()).unwrap_err().starts_with("line 2: "),
                "{text:?}"
            );
        }
    }
}
