//! `rsrdma install` and `rsrdma uninstall`.
//!
//! An installation keeps a list of the files and folders that it made, written before they are. Only
//! what is on the list is ever replaced or removed.

#![forbid(unsafe_code)]

use std::{
    collections::BTreeSet,
    env,
    error::Error,
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{self, Component, Path, PathBuf},
    process::{self, ExitCode},
};

use clap_complete::Shell;
use rsrdma_launch::{COMPONENT, MPOOL_FILE, PRELOADED};
use serde::{Deserialize, Serialize};

use crate::Outcome;

const LIST: &str = "share/rsrdma/installed.json";
const COMPONENTS: &str = "lib/openmpi";
const MODULES: &str = "share/modulefiles";

const INSTALL_EXAMPLES: &str = "\
Examples:
  rsrdma install --prefix ~/rsrdma            with a module in ~/rsrdma/share/modulefiles
  rsrdma install --prefix \"$CONDA_PREFIX\"     into Open MPI's own prefix, which needs no module

Jobs then ask for it with `rsrdma exec`, or under Open MPI with: mpirun --mca osc rsrdma ./app";

/// Installs the command, its libraries, the C header, a module, man pages and completions
#[derive(clap::Args)]
#[command(after_help = INSTALL_EXAMPLES)]
pub struct Install {
    /// The folder to hold bin, lib, include and share
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

/// Removes what `rsrdma install` wrote, and nothing else
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rsrdma uninstall --prefix ~/rsrdma")]
pub struct Uninstall {
    /// The folder that was given to `rsrdma install`
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

#[derive(PartialEq)]
enum Content {
    File(Vec<u8>),
    Link(PathBuf),
}

impl Content {
    /// What is at `path`, if anything is.
    fn at(path: &Path) -> io::Result<Option<Self>> {
        match fs::read_link(path).map(Self::Link).or_else(|_| fs::read(path).map(Self::File)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// Replaces `path` in one step, so that running jobs keep the old file whole.
    fn write(&self, path: &Path, mode: u32) -> io::Result<()> {
        // `MPI_Init` fails if a name goes while it lists the components.
        let is_component = path.parent().is_some_and(|folder| folder.ends_with(COMPONENTS));
        let folder = if is_component { ".." } else { "." };
        let draft = path.with_file_name(format!("{folder}/.rsrdma-draft-{}", process::id()));
        let written = match self {
            Self::File(bytes) => fs::write(&draft, bytes)
                .and_then(|()| fs::set_permissions(&draft, Permissions::from_mode(mode))),
            Self::Link(target) => symlink(target, &draft),
        };
        written
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

/// What installations have made, relative to the prefix.
#[derive(Default, Deserialize, Serialize)]
struct List {
    files: BTreeSet<PathBuf>,
    folders: BTreeSet<PathBuf>,
    /// How many of the prefix and its ancestors.
    prefix_folders: usize,
}

impl List {
    fn read(prefix: &Path) -> Result<Option<Self>, Box<dyn Error>> {
        let path = prefix.join(LIST);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(cannot("read", &path))?,
        };
        let damaged =
            |why: &dyn ToString| format!("{} is damaged: {}", path.display(), why.to_string());
        let list: Self = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
        let mut steps = list.files.iter().chain(&list.folders).flat_map(|path| path.components());
        if !steps.all(|step| matches!(step, Component::Normal(_))) {
            return Err(damaged(&"it names something outside the prefix").into());
        }
        Ok(Some(list))
    }
}

fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> String {
    move |error| format!("cannot {verb} {}: {error}", path.display())
}

/// A file's name under the prefix, its content and its mode.
type Entry = (PathBuf, Content, u32);

fn entries(prefix: &Path, cli: clap::Command) -> Result<Vec<Entry>, Box<dyn Error>> {
    let code = |name: PathBuf, bytes: &[u8]| (name, Content::File(bytes.into()), 0o755);
    let text = |name: &str, bytes: &[u8]| (name.into(), Content::File(bytes.into()), 0o644);
    let (components, command) = (Path::new(COMPONENTS), env::current_exe()?);
    let mut entries = vec![
        code("bin/rsrdma".into(), &fs::read(&command).map_err(cannot("read", &command))?),
        code(Path::new("lib").join(PRELOADED.name), PRELOADED.bytes),
        code(components.join(COMPONENT.name), COMPONENT.bytes),
        (components.join(MPOOL_FILE), Content::Link(COMPONENT.name.into()), 0),
        text("include/rsrdma.h", include_bytes!("../include/rsrdma.h")),
        text("include/rsrdma.f90", include_bytes!("../include/rsrdma.f90")),
        text("include/rsrdma_device.cuh", include_bytes!("../include/rsrdma_device.cuh")),
        text("share/rsrdma/valgrind.supp", include_bytes!("../share/valgrind.supp")),
        text("share/rsrdma/lsan.supp", include_bytes!("../share/lsan.supp")),
        text(&format!("{MODULES}/rsrdma"), module_file(prefix)?.as_bytes()),
    ];
    for (shell, name) in [
        (Shell::Bash, "share/bash-completion/completions/rsrdma"),
        (Shell::Fish, "share/fish/vendor_completions.d/rsrdma.fish"),
        (Shell::Zsh, "share/zsh/site-functions/_rsrdma"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut cli.clone(), "rsrdma", &mut script);
        entries.push(text(name, &script));
    }
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    for command in [&cli].into_iter().chain(cli.get_subcommands()) {
        let (manual, mut page) = (clap_mangen::Man::new(command.clone()), Vec::new());
        manual.render(&mut page)?;
        entries.push(text(&format!("share/man/man1/{}", manual.get_filename()), &page));
    }
    Ok(entries)
}

/// The man pages and the completions are made from the help of `cli`.
pub fn install(Install { prefix }: Install, cli: clap::Command) -> Outcome {
    let prefix: PathBuf = path::absolute(prefix)?.components().collect();
    let files = entries(&prefix, cli)?;
    let mut list = List::read(&prefix)?.unwrap_or_default();
    for (name, content, _) in &files {
        let path = prefix.join(name);
        match Content::at(&path).map_err(cannot("read", &path))? {
            None => drop(list.files.insert(name.clone())),
            // Such as the command itself, after `cargo install --root`. It stays the other's to remove.
            Some(found) if found == *content || list.files.contains(name) => {}
            Some(_) => {
                let path = path.display();
                return Err(
                    format!("{path} is not from `rsrdma install`; move it away first").into()
                );
            }
        }
    }
    let folders = list.files.iter().map(PathBuf::as_path).chain([Path::new(LIST)]);
    let folders =
        folders.flat_map(|file| file.ancestors().skip(1)).filter(|folder| *folder != Path::new(""));
    let missing: BTreeSet<_> =
        folders.filter(|folder| !prefix.join(folder).exists()).map(PathBuf::from).collect();
    list.prefix_folders += prefix.ancestors().take_while(|folder| !folder.exists()).count();
    list.folders.extend(missing.clone());

    fs::create_dir_all(&prefix).map_err(cannot("make", &prefix))?;
    for folder in missing.iter().map(|folder| prefix.join(folder)) {
        fs::create_dir(&folder).map_err(cannot("make", &folder))?;
    }
    let listed = (LIST.into(), Content::File(serde_json::to_vec_pretty(&list)?), 0o644);
    let ours = files.iter().filter(|(name, ..)| list.files.contains(name));
    for (name, content, mode) in [&listed].into_iter().chain(ours) {
        let path = prefix.join(name);
        content.write(&path, *mode).map_err(cannot("write", &path))?;
        println!("wrote {}", path.display());
    }
    println!("To use it: module use {}", prefix.join(MODULES).display());
    println!("           module load rsrdma");
    println!("           mpiexec -n 2 rsrdma exec ./app");
    Ok(ExitCode::SUCCESS)
}

pub fn uninstall(Uninstall { prefix }: Uninstall) -> Outcome {
    let prefix: PathBuf = path::absolute(prefix)?.components().collect();
    let list = List::read(&prefix)?
        .ok_or_else(|| format!("nothing is installed in {}: it has no {LIST}", prefix.display()))?;
    for path in list.files.iter().map(|file| prefix.join(file)).chain([prefix.join(LIST)]) {
        match fs::remove_file(&path) {
            Ok(()) => println!("removed {}", path.display()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(cannot("remove", &path)(error).into()),
        }
    }
    let folders = list.folders.iter().rev().map(|folder| prefix.join(folder));
    for folder in folders.chain(prefix.ancestors().take(list.prefix_folders).map(PathBuf::from)) {
        // One that has gained other files stays.
        let _ = fs::remove_dir(folder);
    }
    Ok(ExitCode::SUCCESS)
}

/// For Environment Modules and Lmod, which both read Tcl.
fn module_file(prefix: &Path) -> Result<String, String> {
    let prefix = prefix
        .to_str()
        .filter(|text| !text.contains([':', '{', '}', '\\', '\n']))
        .ok_or_else(|| {
            format!(
                "{} cannot go into a search path: choose a prefix with a plainer name",
                prefix.display()
            )
        })?;
    Ok(format!(
        include_str!("modulefile.tcl"),
        prefix = prefix,
        version = env!("CARGO_PKG_VERSION")
    ))
}
