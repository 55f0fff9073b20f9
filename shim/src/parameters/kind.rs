//! The kinds of value that a parameter can take, spelt as those of MCA parameters are.

use std::ops::RangeInclusive;

use osc_rdma::Sizes;

/// A way to read a parameter's text.
pub trait Kind {
    /// What the text stands for.
    type Value;

    /// What is accepted, as the end of "it takes ...".
    fn accepts(&self) -> String;

    /// Reads text that has no space around it.
    fn parse(&self, text: &str) -> Option<Self::Value>;
}

/// True or false.
pub struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn accepts(&self) -> String {
        "true or false".into()
    }

    fn parse(&self, text: &str) -> Option<bool> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "enabled" | "on" => Some(true),
            "false" | "f" | "no" | "n" | "disabled" | "off" => Some(false),
            number => number.parse::<i64>().ok().map(|number| number != 0),
        }
    }
}

/// A whole number: decimal, hexadecimal after `0x` or octal after `0`, times 1024 for each step of
/// a suffix `k`, `M` or `G`.
pub struct Number(pub RangeInclusive<usize>);

impl Kind for Number {
    type Value = usize;

    fn accepts(&self) -> String {
        format!("a number from {} to {}", abbreviate(*self.0.start()), abbreviate(*self.0.end()))
    }

    fn parse(&self, text: &str) -> Option<usize> {
        let text = text.to_ascii_lowercase();
        let (digits, unit) = SUFFIXES
            .iter()
            .flat_map(|&(suffix, unit)| ["", "b", "ib"].map(|bytes| (suffix, bytes, unit)))
            .find_map(|(suffix, bytes, unit)| {
                Some((text.strip_suffix(bytes)?.strip_suffix(suffix.to_ascii_lowercase())?, unit))
            })
            .unwrap_or((&text, 1));
        let number = match digits.strip_prefix("0x") {
            Some(digits) => usize::from_str_radix(digits, 16),
            None => usize::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        number.ok()?.checked_mul(unit).filter(|number| self.0.contains(number))
    }
}

const SUFFIXES: [(char, usize); 3] = [('G', 1 << 30), ('M', 1 << 20), ('k', 1 << 10)];

fn abbreviate(number: usize) -> String {
    match SUFFIXES.iter().find(|(_, unit)| number > 0 && number.is_multiple_of(*unit)) {
        Some((suffix, unit)) => format!("{}{suffix}", number / unit),
        None => number.to_string(),
    }
}

/// An alignment in bytes, spelt as a [`Number`].
pub struct Alignment;

impl Kind for Alignment {
    type Value = usize;

    fn accepts(&self) -> String {
        "a power of two up to 1G".into()
    }

    fn parse(&self, text: &str) -> Option<usize> {
        Number(1..=1 << 30).parse(text).filter(|bytes| bytes.is_power_of_two())
    }
}

/// Sizes in bytes, or `None` for `auto`. A range has its start and lacks its end, and a lone number starts one.
pub struct SizeRanges;

impl Kind for SizeRanges {
    type Value = Option<Sizes>;

    fn accepts(&self) -> String {
        format!("auto, none, all, or up to {} ranges of bytes such as 4k-1M,8M-", Sizes::MAX_RANGES)
    }

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let number = |text: &str| Number(0..=isize::MAX as usize).parse(text.trim());
        let range = |word: &str| {
            let (start, end) = word.split_once('-').unwrap_or((word, ""));
            let end = if end.is_empty() { usize::MAX } else { number(end)? };
            Some(number(start)?..end).filter(|range| !range.is_empty())
        };
        match OneOf(&["auto", "none", "all"]).parse(text) {
            Some("auto") => Some(None),
            Some("none") => Some(Some(Sizes::NONE)),
            Some(_) => Some(Some(Sizes::ALL)),
            None => {
                let ranges: Vec<_> = words(text).map(range).collect::<Option<_>>()?;
                Sizes::union(ranges).filter(|&sizes| sizes != Sizes::NONE).map(Some)
            }
        }
    }
}

/// One of some words.
pub struct OneOf(pub &'static [&'static str]);

impl Kind for OneOf {
    type Value = &'static str;

    fn accepts(&self) -> String {
        self.0.join(" or ")
    }

    fn parse(&self, text: &str) -> Option<&'static str> {
        self.0.iter().copied().find(|word| word.eq_ignore_ascii_case(text))
    }
}

/// At least one of some words, or after a `^` all but those. They keep our order, not the user's.
pub struct SomeOf(pub &'static [&'static str]);

impl Kind for SomeOf {
    type Value = Vec<&'static str>;

    fn accepts(&self) -> String {
        format!("a list from {}, or ^ and those to leave out", self.0.join(","))
    }

    fn parse(&self, text: &str) -> Option<Vec<&'static str>> {
        let (list, wanted) = text.strip_prefix('^').map_or((text, true), |list| (list, false));
        let named: Vec<_> =
            words(list).map(|word| OneOf(self.0).parse(word)).collect::<Option<_>>()?;
        let chosen: Vec<_> =
            self.0.iter().copied().filter(|word| named.contains(word) == wanted).collect();
        (!chosen.is_empty()).then_some(chosen)
    }
}

/// Any names, in order.
pub struct Names;

impl Kind for Names {
    type Value = Vec<String>;

    fn accepts(&self) -> String {
        "a list of names".into()
    }

    fn parse(&self, text: &str) -> Option<Vec<String>> {
        (!text.contains('^')).then(|| words(text).map(Into::into).collect())
    }
}

/// Network interfaces. Nothing is refused, since the settings that these follow only warn of an item that it cannot read.
pub struct Interfaces;

impl Kind for Interfaces {
    type Value = Vec<String>;

    fn accepts(&self) -> String {
        "a list of names or subnets".into()
    }

    fn parse(&self, text: &str) -> Option<Vec<String>> {
        Some(words(text).map(Into::into).collect())
    }
}

/// The items of a list with commas.
pub fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|word| !word.is_empty())
}

/// A directory, or none.
pub struct Directory;

impl Kind for Directory {
    type Value = Option<std::path::PathBuf>;

    fn accepts(&self) -> String {
        "a directory that exists".into()
    }

    fn parse(&self, text: &str) -> Option<Self::Value> {
        match text {
            "" => Some(None),
            _ => std::path::absolute(text).ok().filter(|path| path.is_dir()).map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_take_many_spellings() {
        for text in ["1", "-3", "true", "t", "yes", "y", "enabled", "TRUE"] {
            assert_eq!(Flag.parse(text), Some(true), "{text}");
        }
        for text in ["0", "00", "false", "f", "no", "n", "disabled", "No"] {
            assert_eq!(Flag.parse(text), Some(false), "{text}");
        }
        for text in ["", "maybe", "1x", "0.5"] {
            assert_eq!(Flag.parse(text), None, "{text}");
        }
    }

    #[test]
    fn numbers_take_suffixes_and_bases() {
        let any = Number(0..=usize::MAX);
        let good = [("0", 0), ("64k", 65536), ("1M", 1 << 20), ("2g", 2 << 30), ("4KiB", 4096)];
        for (text, number) in good.into_iter().chain([("1MB", 1 << 20), ("0x1b", 27), ("010", 8)]) {
            assert_eq!(any.parse(text), Some(number), "{text}");
        }
        for text in ["", "k", "-1", "1.5M", "12x", "1 k", "1kk", "09", "99999999999G", "١"] {
            assert_eq!(any.parse(text), None, "{text}");
        }
        assert_eq!(Number(1..=8).parse("9"), None);
        assert_eq!(Number(1..=1 << 20).accepts(), "a number from 1 to 1M");
        assert_eq!((Alignment.parse("4k"), Alignment.parse("48")), (Some(4096), None));
    }

    #[test]
    fn sizes_are_words_thresholds_or_ranges() {
        let from_4k = Some(Some(Sizes::starting_at(4096)));
        for text in ["4k", "4096-", "4k - 1M, 8M-, 512KiB-9m,"] {
            assert_eq!(SizeRanges.parse(text), from_4k, "{text}");
        }
        assert_eq!(SizeRanges.parse("0-8,1M-"), Some(Sizes::union([0..8, 1 << 20..usize::MAX])));
        let words = ["Auto", "none", "ALL", "0"].map(|text| SizeRanges.parse(text).unwrap());
        assert_eq!(words, [None, Some(Sizes::NONE), Some(Sizes::ALL), Some(Sizes::ALL)]);
        for text in ["-1", "-", ",", "8-4", "4-4", "1-2-3", "1.5M", "big", "1-2,3-4,5-6,7-8,9-"] {
            assert_eq!(SizeRanges.parse(text), None, "{text}");
        }
    }

    #[test]
    fn lists_include_or_exclude() {
        let btls = SomeOf(&["sm", "ofi"]);
        assert_eq!(btls.parse("ofi, sm,"), Some(vec!["sm", "ofi"]));
        assert_eq!(btls.parse("^sm"), Some(vec!["ofi"]));
        for text in ["tcp", "sm,tcp", "^sm,ofi", "sm,^ofi", ","] {
            assert_eq!(btls.parse(text), None, "{text}");
        }
        assert_eq!(Names.parse("tcp;ofi_rxm, net").unwrap(), ["tcp;ofi_rxm", "net"]);
        assert_eq!(Names.parse("^tcp"), None);
    }
}
