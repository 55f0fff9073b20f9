//! What an executable file says of the code that it will run.

#![forbid(unsafe_code)]

use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use object::{
    Object, ObjectSection, ReadCache,
    read::elf::{ElfFile64, ProgramHeader},
};

/// An executable in the ELF format.
pub struct Executable<'a> {
    path: &'a Path,
    elf: ElfFile64<'a, object::Endianness, &'a ReadCache<File>>,
}

impl<'a> Executable<'a> {
    /// `file` must be the open `path`.
    pub fn parse(path: &'a Path, file: &'a ReadCache<File>) -> Option<Self> {
        Some(Self { path, elf: ElfFile64::parse(file).ok()? })
    }

    /// The files of all libraries that it starts with, in the order of the search for a symbol.
    ///
    /// Its own dynamic loader is asked, which runs none of their code. If one is missing there are none, and
    /// starting the program will say so.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let listing = self.listing().unwrap_or_default();
        // `libmpi.so.12 => /opt/lib/libmpi.so.12 (0x7f12)`, or for a preloaded one only the part after the arrow.
        let file = |line: &[u8]| {
            let line = &line[..memchr::memmem::rfind(line, b" (0x")?];
            let start = memchr::memmem::find(line, b" => ").map_or(0, |arrow| arrow + 4);
            Some(OsStr::from_bytes(line[start..].trim_ascii_start()).into())
        };
        listing.split(|&byte| byte == b'\n').filter_map(file).collect()
    }

    fn listing(&self) -> Option<Vec<u8>> {
        let (endian, data) = (self.elf.endian(), self.elf.data());
        let loader = self
            .elf
            .elf_program_headers()
            .iter()
            .find_map(|header| header.interpreter(endian, data).ok()?)?;
        // `$ORIGIN` is the folder of the file itself, and not that of a link to it.
        let mut list = Command::new(OsStr::from_bytes(loader));
        list.arg("--list").arg(self.path.canonicalize().ok()?);
        let mut child =
            list.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
        let mut listing = Vec::new();
        let read = child.stdout.take().map(|mut output| output.read_to_end(&mut listing));
        // If our parent had us ignore `SIGCHLD`, there is no status.
        let _ = child.wait();
        read?.ok().map(|_| listing)
    }

    /// Whether its constants have any of these texts. Stripping a file leaves them.
    pub fn has_any(&self, texts: &[String]) -> bool {
        let constants = self.elf.section_by_name(".rodata").and_then(|section| section.data().ok());
        texts.iter().any(|text| {
            memchr::memmem::find(constants.unwrap_or_default(), text.as_bytes()).is_some()
        })
    }
}
