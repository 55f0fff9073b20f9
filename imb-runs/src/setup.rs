//! Finds or installs each MPI, and builds the `rsrdma` command.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rsrdma_harness::{build_directory, source_root};

use crate::imb_binary::{self, Binary, Suite};
use crate::peers::{Abi, Library};

/// Where things are. What is not named is installed or built.
#[derive(clap::Args)]
#[command(next_help_heading = "Locations")]
pub struct Locations {
    /// IMB-RMA and IMB-EXT binaries built with Open MPI, or directories that hold them
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    imb_openmpi: Vec<PathBuf>,
    /// The same built with MPICH, which also run on Intel MPI
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    imb_mpich: Vec<PathBuf>,
    /// Open MPI 4.1 [default: Debian's]
    #[arg(long, value_name = "PREFIX")]
    openmpi4: Option<PathBuf>,
    /// Open MPI 5.0 [default: conda-forge's, under target/]
    #[arg(long, value_name = "PREFIX")]
    openmpi5: Option<PathBuf>,
    /// MPICH [default: conda-forge's, under target/]
    #[arg(long, value_name = "PREFIX")]
    mpich: Option<PathBuf>,
    /// Intel MPI [default: conda-forge's, under target/]
    #[arg(long, value_name = "PREFIX")]
    intel_mpi: Option<PathBuf>,
    /// The rsrdma command [default: a release build of this checkout]
    #[arg(long, value_name = "FILE")]
    rsrdma: Option<PathBuf>,
}

/// Everything that the jobs of some libraries need.
pub struct Setup {
    pub prefixes: BTreeMap<Library, PathBuf>,
    pub command: PathBuf,
}

impl Locations {
    pub fn prepare(&self, libraries: impl IntoIterator<Item = Library>) -> Result<Setup> {
        output(Command::new("make").args(["--silent", "test-packages"]))?;
        let prefixes = libraries.into_iter().map(|library| Ok((library, self.prefix(library)?)));
        Ok(Setup { prefixes: prefixes.collect::<Result<_>>()?, command: self.command()? })
    }

    /// The user's IMB binaries for `abi`.
    pub fn imb(&self, abi: Abi) -> Result<Vec<Binary>> {
        let paths = if abi == Abi::OpenMpi { &self.imb_openmpi } else { &self.imb_mpich };
        let found: Result<Vec<_>> =
            paths.iter().map(|path| Binary::find(&existing(path)?)).collect();
        Ok(found?.concat())
    }

    /// The user's IMB-RMA without checks. Open MPI's must be there if `cases` asks for IMB.
    pub fn imb_for_timing(&self, abi: Abi, cases: &[String]) -> Result<Option<Binary>> {
        let found =
            self.imb(abi)?.into_iter().find(|binary| binary.suite == Suite::Rma && !binary.checks);
        ensure!(
            found.is_some() || abi != Abi::OpenMpi || !imb_binary::is_among(cases),
            "`--cases imb` needs --imb-openmpi, with an IMB-RMA built without -DCHECK"
        );
        Ok(found)
    }

    pub fn prefix(&self, library: Library) -> Result<PathBuf> {
        let (given, conda) = match library {
            Library::OpenMpi4 => (&self.openmpi4, None),
            Library::OpenMpi5 => (&self.openmpi5, Some(["openmpi5", "openmpi=5.0"])),
            Library::Mpich => (&self.mpich, Some(["mpich", "mpich=5.0"])),
            Library::IntelMpi => (&self.intel_mpi, Some(["intel-mpi", "impi_rt=2021"])),
        };
        let prefix = match (given, conda) {
            (Some(prefix), _) => existing(prefix)?,
            (None, Some(package)) => {
                output(Command::new(source_root().join("scripts/need-conda")).args(package))?.into()
            }
            (None, None) => "/usr".into(),
        };
        ensure!(
            prefix.join("bin/mpiexec").exists(),
            "{} has no bin/mpiexec for {}",
            prefix.display(),
            library.title()
        );
        Ok(prefix)
    }

    fn command(&self) -> Result<PathBuf> {
        if let Some(given) = &self.rsrdma {
            return existing(given);
        }
        let target = target_directory();
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--release", "--bin", "rsrdma"]);
        // `cargo run` describes this package to us. Build scripts watch those variables, and would run again.
        for (name, _) in env::vars_os() {
            if name.to_str().is_some_and(|name| {
                name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
            }) {
                cargo.env_remove(name);
            }
        }
        output(cargo.arg("--target-dir").arg(&target))?;
        Ok(target.join("release/rsrdma"))
    }
}

pub fn existing(path: &Path) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
}

/// Runs `command` in the checkout, and returns its trimmed output.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.current_dir(source_root()).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

pub fn target_directory() -> PathBuf {
    build_directory().parent().expect("a profile's directory is inside the target directory").into()
}

/// Where the published results are.
pub fn results_directory() -> PathBuf {
    source_root().join("imb-runs/results")
}

pub fn program_results_directory() -> PathBuf {
    results_directory().join("programs")
}

/// Makes an empty directory for the logs and the unpublished results of `command`.
pub fn fresh_scratch(command: &str) -> Result<PathBuf> {
    let directory = target_directory().join("imb-runs").join(command);
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir_all(&directory)?;
    Ok(directory)
}
