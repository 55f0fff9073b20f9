//! Finds out which MPI a command line will use, and so by which route the engine gets in.

#![forbid(unsafe_code)]

use std::{
    error::Error,
    ffi::{OsStr, OsString},
    fs::File,
    io::{BufRead, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use object::ReadCache;
use rsrdma_launch::Route;

use super::elf::Executable;
use crate::{installation, launcher::Launcher};

/// So many words may come before the program, as in `taskset -c 0 valgrind ./app`.
const WRAPPER_WORDS: usize = 16;

/// A text that only MPICH's family has, and one of Open MPI's. In lower case, or this command would have them too.
const MARKS: [&str; 2] = ["mpir_cvar_async_progress", "mpi_err_locktype: "];

/// An MPI library that a program will load.
struct Used {
    file: PathBuf,
    is_open_mpi: bool,
}

impl Used {
    /// A library that is known only by its place in an installation. Releases of Open MPI number theirs 40.
    fn installed(file: PathBuf) -> Self {
        let is_open_mpi =
            file.ends_with("libmpi.so.40") || file.with_file_name("libopen-pal.so.0").exists();
        Self { file, is_open_mpi }
    }
}

/// Fails if the program's MPI cannot be served.
pub fn route(command: &[OsString]) -> Result<Route, Box<dyn Error>> {
    let programs =
        command.iter().take(WRAPPER_WORDS).filter_map(|word| installation::find_program(word));
    let named =
        programs.map(|program| used_by(&program)).find_map(Result::transpose).transpose()?;
    // What loads its MPI late must load that of the launcher.
    let Some(Used { file, is_open_mpi }) =
        named.or_else(|| installation::default_library().map(Used::installed))
    else {
        return Ok(Route::Preload);
    };
    Launcher::check(is_open_mpi, &file)?;
    // One that loads only in its program is served all the same, or refused there with a reason.
    let library = is_open_mpi.then(|| installation::load(&file).ok()).flatten();
    Ok(library.map_or(Route::Preload, |library| Route::of(&library)))
}

fn used_by(program: &Path) -> Result<Option<Used>, String> {
    let program = &interpreter(program).unwrap_or(program.into());
    let Ok(file) = File::open(program).map(ReadCache::new) else { return Ok(None) };
    let Some(executable) = Executable::parse(program, &file) else { return Ok(None) };
    let libraries = executable.libraries();
    if let Some(file) = libraries.iter().find(|file| is_mpi(file)) {
        let is_open_mpi = libraries.iter().any(|file| name_of(file).starts_with("libopen-pal"));
        return Ok(Some(Used { file: file.clone(), is_open_mpi }));
    }
    if executable.has_any(&MARKS.map(str::to_uppercase)) {
        return Err(format!(
            "{} has its MPI linked statically, so nothing can take its one-sided calls; link it to the shared library",
            program.display()
        ));
    }
    Ok(of_python_environment(program).map(Used::installed))
}

/// The program that runs a script, by its first line.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let line = BufReader::new(File::open(script).ok()?.take(256)).split(b'\n').next()?.ok()?;
    let words = line.strip_prefix(b"#!")?.split(u8::is_ascii_whitespace).map(OsStr::from_bytes);
    words.filter(|word| !Path::new(word).ends_with("env")).find_map(installation::find_program)
}

/// mpi4py prefers the library of its interpreter's own virtual or conda environment.
fn of_python_environment(program: &Path) -> Option<PathBuf> {
    let program =
        path::absolute(program).ok().filter(|program| name_of(program).starts_with("python"))?;
    let prefix = program.ancestors().nth(2)?;
    let is_environment = ["pyvenv.cfg", "conda-meta"].iter().any(|mark| prefix.join(mark).exists());
    is_environment.then(|| installation::library_beside(&program, None))?
}

fn name_of(file: &Path) -> &str {
    file.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// Cray's names have the compiler and its version in them, as in `libmpi_gnu_123.so.12`.
fn is_mpi(file: &Path) -> bool {
    let stem = name_of(file).split(['.', '-']).next().unwrap_or_default();
    let mut parts = stem.split('_');
    matches!(parts.next(), Some("libmpi" | "libmpich"))
        && matches!(
            parts.next(),
            None | Some("abi" | "cray" | "gnu" | "intel" | "nvidia" | "aocc" | "amd")
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_told_from_its_bindings_and_its_namesakes() {
        for name in [
            "libmpi.so.0",
            "libmpich.so.12",
            "libmpi_abi.so.1",
            "libmpi_gnu_123.so.12",
            "libmpich_cray.so.3",
        ] {
            assert!(is_mpi(&Path::new("/lib").join(name)), "{name}");
        }
        for name in [
            "libmpi_mpifh.so.40",
            "libmpifort.so.12",
            "libmpi_gtl_cuda.so.0",
            "libmpir.so.23",
            "libmpiP.so",
        ] {
            assert!(!is_mpi(&Path::new("/lib").join(name)), "{name}");
        }
    }
}
