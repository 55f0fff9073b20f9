//! An MCA parameter file, in which each path has a section between two marks. All else in it is the user's.

use std::{
    fs::{self, OpenOptions},
    io::Read,
    path::{Path, PathBuf},
};

pub struct ParameterFile {
    path: PathBuf,
    text: String,
}

impl ParameterFile {
    /// Fails now, before anything is measured, if the file cannot be written.
    pub fn open(path: &Path) -> Result<Self, String> {
        let mut text = String::new();
        if path.exists() && !path.is_file() {
            return Err(format!("{} is not a plain file", path.display()));
        }
        let file = OpenOptions::new().read(true).append(true).create(true).open(path);
        file.and_then(|mut file| file.read_to_string(&mut text))
            .map_err(|cause| format!("cannot use {}: {cause}", path.display()))?;
        Ok(Self { path: path.into(), text })
    }

    /// Replaces a section, or adds it at the end, where its settings override earlier ones.
    pub fn set(&mut self, name: &str, lines: &[String]) -> Result<(), String> {
        self.text = with_section(&self.text, name, lines);
        fs::write(&self.path, &self.text)
            .map_err(|cause| format!("cannot write {}: {cause}", self.path.display()))
    }
}

fn with_section(text: &str, name: &str, lines: &[String]) -> String {
    let [begin, end] = ["begin", "end"].map(|word| format!("# rsrdma tune: {word} {name}"));
    let section = format!("{begin}\n{}\n{end}", lines.join("\n"));
    // The last begin before the end, since one whose end was deleted may have the user's lines behind it.
    let around =
        text.split_once(&end).and_then(|(rest, after)| Some((rest.rsplit_once(&begin)?.0, after)));
    match around {
        Some((before, after)) => format!("{before}{section}{after}"),
        None if text.is_empty() || text.ends_with('\n') => format!("{text}{section}\n"),
        None => format!("{text}\n{section}\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_paths_own_section_is_replaced() {
        let set = |text: &str, name, line: &str| with_section(text, name, &[line.into()]);
        let first = set("btl = self,tcp\r\n# rsrdma tune: begin sm\nmine = 1", "sm", "a = 1");
        let both = set(&first, "ofi", "b = 1") + "last = 1\n";
        assert!(both.starts_with("btl = self,tcp\r\n# rsrdma tune: begin sm\nmine = 1\n#"));
        assert_eq!(set(&both, "sm", "a = 2"), both.replace("a = 1", "a = 2"));
        assert_eq!(set(&both, "ofi", "b = 2"), both.replace("b = 1", "b = 2"));
    }
}
