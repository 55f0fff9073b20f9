//! Reads a file of MCA parameters.

/// A line that is neither blank nor a comment.
#[derive(Debug, PartialEq, Eq)]
pub struct Line<'a> {
    /// Counted from 1.
    pub number: usize,
    /// The name and the value, unless the line has another form.
    pub setting: Option<(&'a [u8], &'a [u8])>,
}

/// Reads as Open MPI does: `name = value` or `--mca name value`, outside comments.
pub fn lines(file: &[u8]) -> impl Iterator<Item = Line<'_>> {
    let mut in_comment = false;
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    file.split(|&byte| byte == b'\n').zip(1..).filter_map(move |(line, number)| {
        let line = line.trim_ascii();
        if in_comment || line.starts_with(b"/*") {
            in_comment = !line.windows(2).any(|pair| pair == b"*/");
            return None;
        }
        let is_empty = line.is_empty() || line.starts_with(b"#") || line.starts_with(b"//");
        (!is_empty).then(|| Line { number, setting: setting(line) })
    })
}

fn setting(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let option = line.strip_prefix(b"--mca").or(line.strip_prefix(b"-mca"));
    let (words, end) = match option.map(<[u8]>::trim_ascii_start) {
        Some(words) => (words, words.iter().position(u8::is_ascii_whitespace)?),
        None => (line, line.iter().position(|&byte| byte == b'=')?),
    };
    let name = words[..end].trim_ascii();
    let is_name =
        !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_name.then(|| (name, words[end + 1..].trim_ascii()))
}
