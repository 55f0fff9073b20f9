//! An installed MPI: its launcher and its compilers.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::SystemTime;
use std::{env, fs, process};

use crate::{InTime, build_directory, source_root};

/// An installed MPI.
#[derive(Clone, Debug, Hash)]
pub struct Mpi {
    prefix: Option<PathBuf>,
    /// What Debian adds to the names of the commands of any MPI but its default.
    suffix: &'static str,
    has_standard_abi: bool,
    open_mpi_major: Option<u32>,
}

impl Mpi {
    /// The MPI under test: the one at `RSRDMA_TEST_MPI`, or else the one on `PATH`.
    pub fn selected() -> &'static Self {
        static SELECTED: LazyLock<Mpi> =
            LazyLock::new(|| Mpi::probe(env::var_os("RSRDMA_TEST_MPI").map(Into::into), ""));
        &SELECTED
    }

    /// The MPI that the preloaded library is tested on: the one at `RSRDMA_TEST_OTHER_MPI`, or else Debian's MPICH.
    pub fn other() -> &'static Self {
        static OTHER: LazyLock<Mpi> = LazyLock::new(|| {
            let mpi = env::var_os("RSRDMA_TEST_OTHER_MPI").map_or_else(Mpi::debians_mpich, Mpi::at);
            Mpi { has_standard_abi: env::var_os("RSRDMA_TEST_STANDARD_ABI").is_some(), ..mpi }
        });
        &OTHER
    }

    /// The one of the packages `mpich` and `libmpich-dev`.
    pub fn debians_mpich() -> Self {
        Self::probe(None, ".mpich")
    }

    /// The MPI whose commands are in `prefix/bin`.
    pub fn at(prefix: impl Into<PathBuf>) -> Self {
        Self::probe(Some(prefix.into()), "")
    }

    fn probe(prefix: Option<PathBuf>, suffix: &'static str) -> Self {
        let prefix = prefix
            .map(|prefix| std::path::absolute(prefix).expect("the MPI's prefix is not empty"));
        let mut mpi = Self { prefix, suffix, has_standard_abi: false, open_mpi_major: None };
        let launcher = mpi.tool("mpirun");
        let answer = Command::new(launcher).arg("--version").output_in_time().stdout;
        mpi.open_mpi_major = String::from_utf8_lossy(&answer)
            .split_once("(Open MPI) ")
            .and_then(|(_, version)| version.split('.').next()?.parse().ok());
        mpi
    }

    /// Where it is installed, unless it is the one on `PATH`.
    pub fn prefix(&self) -> Option<&Path> {
        self.prefix.as_deref()
    }

    /// The major version, if this is Open MPI. Any other MPI is taken to have MPICH's launcher.
    pub fn open_mpi_major(&self) -> Option<u32> {
        self.open_mpi_major
    }

    /// Whether C programs are built for `libmpi_abi`.
    pub fn has_standard_abi(&self) -> bool {
        self.has_standard_abi
    }

    /// The command of a compiler wrapper, such as `mpicc`.
    pub fn compiler(&self, wrapper: &str) -> Command {
        let mut command =
            Command::new(self.tool(if wrapper == "mpifort" { "mpif90" } else { wrapper }));
        if self.has_standard_abi {
            command.arg(if self.is_intels() { "-mpi_abi" } else { "-mpi-abi" });
        }
        // conda-forge's wrappers would otherwise look for conda's own compilers.
        command.envs([("OMPI_CC", "gcc"), ("MPICH_CC", "gcc")]);
        // Modules are read only by a gfortran as new as their own, which may be installed beside them.
        let fortran = Some(self.tool("gfortran")).filter(|own| own.exists());
        let fortran = fortran.unwrap_or_else(|| "gfortran".into());
        command.envs([("OMPI_FC", &fortran), ("MPICH_FC", &fortran)]);
        // And MPICH's leaves the library's folder out of the program.
        command.args(self.prefix().map(|prefix| format!("-Wl,-rpath,{}/lib", prefix.display())));
        if let Some(prefix) = self.prefix().filter(|_| self.is_intels()) {
            // The wrapper of its wheel looks for these in another folder.
            command.arg("-I").arg(prefix.join("include/mpi/gfortran/11.1.0"));
            // And its Fortran library does not find the C library, unless the program names that too.
            command.arg("-Wl,--no-as-needed");
        }
        command.envs(self.environment());
        command
    }

    /// What its commands need in the environment: Intel MPI's do not find their own prefix.
    pub fn environment(&self) -> Option<(&'static str, &Path)> {
        self.prefix().filter(|_| self.is_intels()).map(|prefix| ("I_MPI_ROOT", prefix))
    }

    /// Whether it is Intel MPI.
    pub fn is_intels(&self) -> bool {
        self.prefix.is_some() && self.tool("impi_info").exists()
    }

    /// One of this MPI's commands, such as `ompi_info`.
    pub fn tool(&self, name: &str) -> PathBuf {
        let name = PathBuf::from(format!("{name}{}", self.suffix));
        self.prefix.as_ref().map_or_else(|| name.clone(), |prefix| prefix.join("bin").join(&name))
    }

    /// Compiles `tests/programs/NAME.c`, `.cc` or `.f90` unless that is done already. Panics on any warning.
    pub fn compile(&self, name: &str) -> PathBuf {
        self.build(name, self.output_directory().join(name), &[])
    }

    /// As [`compile`](Self::compile), for a shared library called `file` that is alone in its directory.
    pub fn compile_library(&self, name: &str, file: &str) -> PathBuf {
        let directory = self.output_directory().join(name);
        fs::create_dir_all(&directory).expect("the build directory is writable");
        self.build(name, directory.join(file), &["-shared", "-fPIC"])
    }

    /// The folder that has the mock of NVIDIA's libraries.
    pub fn mock_cuda(&self) -> PathBuf {
        let driver = self.compile_library("mock_cuda", "libcuda.so.1");
        _ = std::os::unix::fs::symlink("libcuda.so.1", driver.with_file_name("libnvidia-ml.so.1"));
        driver.with_file_name("")
    }

    fn build(&self, name: &str, executable: PathBuf, options: &[&str]) -> PathBuf {
        static COMPILING: Mutex<()> = Mutex::new(());
        let _alone = COMPILING.lock().unwrap_or_else(PoisonError::into_inner);

        let (programs, include) =
            (source_root().join("tests/programs"), source_root().join("include"));
        let [fortran, cpp, c] =
            ["f90", "cc", "c"].map(|kind| programs.join(format!("{name}.{kind}")));
        let (source, compiler, flags) = if fortran.exists() {
            let flags = match name.ends_with("_legacy") {
                true => "-std=legacy -w",
                false => "-std=f2018 -Wno-unused-parameter -Wno-compare-reals",
            };
            (fortran, "mpifort", flags)
        } else if cpp.exists() {
            (cpp, "mpicc", KERNEL_FLAGS)
        } else {
            // GCC takes MPICH's `MPI_STATUSES_IGNORE` for an array without room.
            (c, "mpicc", "-std=gnu11 -pthread -D_GNU_SOURCE -Wno-stringop-overflow")
        };
        assert!(source.exists(), "there is no {}", source.display());

        let included =
            [&programs, &include, &source_root().join("gpu-cuda/kernel")].map(|all| headers(all));
        let newest_input =
            included.into_iter().flatten().map(|path| modified(&path)).max().flatten();
        if modified(&executable) > newest_input.max(modified(&source)) {
            return executable;
        }

        // Another test process may be running the old file.
        let unfinished = executable.with_extension(process::id().to_string());
        let mut command = self.compiler(compiler);
        command
            .current_dir(self.output_directory())
            .args(["-O1", "-g", "-Wall", "-Wextra", "-Werror"])
            .args(flags.split(' '))
            .args(name.ends_with("_openmp").then_some("-fopenmp"))
            .args(options);
        command
            .arg("-I")
            .arg(include)
            .arg(&source)
            .arg("-o")
            .arg(&unfinished)
            .args(["-ldl", "-lm"]);
        let output = command.output_in_time();
        assert!(
            output.status.success(),
            "{command:?}\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
        fs::rename(unfinished, &executable).expect("the compiler wrote its output");
        executable
    }

    fn output_directory(&self) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        let directory = build_directory().join(format!("programs/{:016x}", hasher.finish()));
        fs::create_dir_all(&directory).expect("the build directory is writable");
        directory
    }
}

/// For C++, which only the mock of a GPU is written in. As on a card, a misaligned access is fatal.
const KERNEL_FLAGS: &str = "-std=gnu++17 -pthread -Wno-unknown-pragmas -fno-strict-aliasing -ffp-contract=off \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,--push-state,--no-as-needed,-lstdc++,--pop-state";

fn headers(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| {
        ["h", "cuh", "cu", "f90"].iter().any(|kind| path.extension() == Some(kind.as_ref()))
    })
}

pub(crate) fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}
