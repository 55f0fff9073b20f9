//! Turns addresses into functions and lines, from the program's files as they are now.

use std::{fmt, path::Path};

use addr2line::Loader;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Binary, Location, PythonLine, demangle};

/// A place, for people. It prints as `solve (heat.c:12)`, or as `solve (heat+0x1a2b)` without debug information.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    /// Demangled, and without parameters.
    pub function: Option<String>,
    /// The path of the source file, and the line.
    pub line: Option<(String, u32)>,
    /// The path of the binary, and the address in that file. Python has none.
    pub offset: Option<(String, u64)>,
    /// Whether it only passes the user's call on, as the functions of `rsrdma.h` and a tool's `MPI_Put` do.
    #[serde(skip)]
    pub is_wrapper: bool,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (&self.line, &self.offset) {
            (Some((file, line)), _) => format!("{}:{line}", file_name(file)),
            (None, Some((binary, offset))) => format!("{}+{offset:#x}", file_name(binary)),
            (None, None) => "an unknown place".into(),
        };
        let text = match &self.function {
            Some(function) => format!("{function} ({place})"),
            None => place,
        };
        f.pad(&text.replace(char::is_control, " "))
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Names locations, and keeps what it has read.
#[derive(Default)]
pub struct Namer {
    /// `None` if the file is not the one that ran.
    binaries: FxHashMap<Binary, Option<Loader>>,
    known: FxHashMap<Location, Name>,
}

impl Namer {
    /// Of code that has been inlined, this is the user's innermost line.
    pub fn name(&mut self, location: &Location) -> Name {
        let (binary, offset, instruction) = match location {
            Location::Call(binary, offset) => (binary, *offset, offset.saturating_sub(1)),
            Location::Instruction(binary, offset) => (binary, *offset, *offset),
            Location::Python(PythonLine { file, function, line }) => {
                let (function, line) = (Some(function.clone()), Some((file.clone(), *line)));
                return Name { function, line, ..Name::default() };
            }
            Location::Unknown => return Name::default(),
        };
        if let Some(known) = self.known.get(location) {
            return known.clone();
        }
        let open = || {
            (Binary::at(Path::new(&binary.path)) == *binary)
                .then(|| Loader::new(&binary.path).ok())?
        };
        let loader = self.binaries.entry(binary.clone()).or_insert_with(open);
        let found = loader.as_ref().map(|loader| look_up(loader, instruction));
        let name =
            Name { offset: Some((binary.path.clone(), offset)), ..found.unwrap_or_default() };
        self.known.insert(location.clone(), name.clone());
        name
    }

    /// The frames of a stack that are not wrappers, up to the main program.
    pub fn name_stack(&mut self, stack: impl IntoIterator<Item = Location>) -> Vec<Name> {
        let mut names = Vec::new();
        for location in stack {
            let name = self.name(&location);
            let is_main = name.offset.is_some()
                && matches!(name.function.as_deref(), Some("main" | demangle::MAIN_PROGRAM));
            names.extend(Some(name).filter(|name| !name.is_wrapper));
            if is_main {
                break;
            }
        }
        names
    }

    /// The paths of the binaries that gave no names, since they are gone or have changed.
    pub fn unusable(&self) -> impl Iterator<Item = &str> {
        self.binaries.iter().filter(|(_, loader)| loader.is_none()).map(|(binary, _)| &*binary.path)
    }
}

fn look_up(loader: &Loader, instruction: u64) -> Name {
    let mut inlined = Vec::new();
    let mut frames = loader.find_frames(instruction).ok();
    while let Some(frame) = frames.as_mut().and_then(|frames| frames.next().ok()?) {
        let line = frame.location.and_then(|place| Some((place.file?.to_owned(), place.line?)));
        let symbol = frame.function.and_then(|it| Some(it.raw_name().ok()?.into_owned()));
        inlined.push((symbol, line));
    }
    // The symbol table has the whole name, where debug information may leave out namespaces and modules.
    let (symbol, line) = inlined.pop().unwrap_or_default();
    let outermost = describe(loader.find_symbol(instruction).or(symbol.as_deref()), line);
    if outermost.function.as_deref().is_some_and(passes_calls_on) {
        return outermost;
    }
    let mut inlined = inlined.into_iter().map(|(symbol, line)| describe(symbol.as_deref(), line));
    inlined.find(|name| !name.is_wrapper).unwrap_or(outermost)
}

fn describe(symbol: Option<&str>, line: Option<(String, u32)>) -> Name {
    const SYSTEM_FOLDERS: [&str; 3] = ["/include/c++/", "/usr/include/", "/rustc/"];
    let file = line.as_ref().map(|(file, _)| &**file);
    let function = symbol.map(|symbol| demangle::function(symbol, file));
    let is_wrapper = function.iter().any(|name| passes_calls_on(name) || name.starts_with("std::"))
        || file.is_some_and(|file| SYSTEM_FOLDERS.iter().any(|folder| file.contains(folder)));
    Name { function, line, offset: None, is_wrapper }
}

fn passes_calls_on(function: &str) -> bool {
    let starts = ["MPI_", "PMPI_", "MPI::", "RSRDMA_", "rsrdma_", "rsrdma::", "<rsrdma"];
    starts.iter().any(|start| function.starts_with(start))
}
