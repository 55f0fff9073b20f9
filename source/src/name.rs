//! Turns addresses into functions and lines, from the program's files as they are now.

use std::{fmt, path::Path};

use addr2line::Loader;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{
    Binary, Location, PythonLine,
    demangle::{self, MAIN_PROGRAM},
};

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
    known: FxHashMap<Location, Vec<Name>>,
}

impl Namer {
    /// Of code that has been inlined, this is the user's innermost line.
    pub fn name(&mut self, location: &Location) -> Name {
        let frames = self.frames(location);
        frames.iter().find(|name| !name.is_wrapper).or(frames.last()).cloned().unwrap_or_default()
    }

    /// The frames of a stack that are not wrappers, with those that have been inlined, up to the main program.
    pub fn name_stack(&mut self, stack: impl IntoIterator<Item = Location>) -> Vec<Name> {
        let mut names = Vec::new();
        for location in stack {
            // The C library starts the program and its threads.
            if matches!(&location, Location::Call(binary, _) if file_name(&binary.path).starts_with("libc.so"))
            {
                break;
            }
            let frames = self.frames(&location);
            names.extend(frames.iter().filter(|name| !name.is_wrapper).cloned());
            let outermost = frames.last().filter(|name| name.offset.is_some());
            if let Some("main" | MAIN_PROGRAM) = outermost.and_then(|it| it.function.as_deref()) {
                break;
            }
        }
        names
    }

    /// The function at a location, after any that have been inlined into it there.
    fn frames(&mut self, location: &Location) -> &[Name] {
        let mut in_binary = |binary: &Binary, offset, instruction| {
            let open = || {
                (Binary::at(Path::new(&binary.path)) == *binary)
                    .then(|| Loader::new(&binary.path).ok())?
            };
            let mut frames = match self.binaries.entry(binary.clone()).or_insert_with(open) {
                Some(loader) => look_up(loader, instruction),
                None => vec![Name::default()],
            };
            frames.iter_mut().for_each(|name| name.offset = Some((binary.path.clone(), offset)));
            frames
        };
        self.known.entry(location.clone()).or_insert_with(|| match location {
            Location::Call(binary, offset) => in_binary(binary, *offset, offset.saturating_sub(1)),
            Location::Instruction(binary, offset) => in_binary(binary, *offset, *offset),
            Location::Python(PythonLine { file, function, line }) => {
                let (function, line) = (Some(function.clone()), Some((file.clone(), *line)));
                vec![Name { function, line, ..Name::default() }]
            }
            Location::Unknown => Vec::new(),
        })
    }

    /// The paths of the binaries that gave no names, since they are gone or have changed.
    pub fn unusable(&self) -> impl Iterator<Item = &str> {
        self.binaries.iter().filter(|(_, loader)| loader.is_none()).map(|(binary, _)| &*binary.path)
    }
}

fn look_up(loader: &Loader, instruction: u64) -> Vec<Name> {
    let mut inlined = Vec::new();
    let mut frames = loader.find_frames(instruction).ok();
    while let Some(frame) = frames.as_mut().and_then(|frames| frames.next().ok()?) {
        let line = frame.location.and_then(|place| Some((place.file?.to_owned(), place.line?)));
        let symbol = frame.function.and_then(|it| Some(it.raw_name().ok()?.into_owned()));
        inlined.push((symbol, line));
    }
    // The symbol table has the whole name, where debug information may leave out namespaces and modules. But only
    // debug information has the name of Fortran's `program`.
    let (symbol, line) = inlined.pop().unwrap_or_default();
    let listed = loader.find_symbol(instruction);
    let is_nameless = |listed: &&str| demangle::function(listed, None) == MAIN_PROGRAM;
    let symbol = listed.filter(|it| !is_nameless(it)).or(symbol.as_deref()).or(listed);
    let outermost = describe(symbol, line);
    if outermost.function.as_deref().is_some_and(passes_calls_on) {
        return vec![outermost];
    }
    let inlined = inlined.into_iter().map(|(symbol, line)| describe(symbol.as_deref(), line));
    inlined.chain([outermost]).collect()
}

fn describe(symbol: Option<&str>, line: Option<(String, u32)>) -> Name {
    const SYSTEM_FOLDERS: [&str; 3] = ["/include/c++/", "/usr/include/", "/rustc/"];
    let file = line.as_ref().map(|(file, _)| &**file);
    let function = symbol.map(|symbol| demangle::function(symbol, file));
    let is_generated = symbol == Some("main") && file.is_some_and(demangle::is_fortran);
    let is_wrapper = is_generated
        || function.iter().any(|name| passes_calls_on(name) || name.starts_with("std::"))
        || file.is_some_and(|file| SYSTEM_FOLDERS.iter().any(|folder| file.contains(folder)));
    Name { function, line, offset: None, is_wrapper }
}

fn passes_calls_on(function: &str) -> bool {
    let starts = ["MPI_", "PMPI_", "MPI::", "RSRDMA_", "rsrdma_", "rsrdma::", "<rsrdma"];
    starts.iter().any(|start| function.starts_with(start))
}
