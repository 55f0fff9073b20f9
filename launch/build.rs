//! Builds the libraries of `shim/`, so that this package can carry them.
//!
//! `RSRDMA_COMPONENT` may name a component that is built already, to be carried instead, as are the two
//! preloaded libraries beside it.

use std::{
    env,
    error::Error,
    fs,
    hash::{DefaultHasher, Hasher},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

/// What the libraries are built from, in the checkout.
const SOURCES: [&str; 10] = [
    "Cargo.toml",
    "Cargo.lock",
    "shim",
    "osc-rdma",
    "btl-sm",
    "btl-ofi",
    "gpu-cuda",
    "check",
    "profile",
    "source",
];

/// Their packages, each with its folder.
const PACKAGES: [(&str, &str); 3] = [
    ("rsrdma-ompi", "shim/ompi"),
    ("rsrdma-pmpi", "shim/pmpi"),
    ("rsrdma-check-preload", "check/preload"),
];

const BUILT_PRELOADED: &str = "librsrdma_pmpi.so";
const BUILT_CHECKER: &str = "librsrdma_check_preload.so";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=RSRDMA_COMPONENT");
    let given = env::var_os("RSRDMA_COMPONENT").filter(|path| !path.is_empty()).map(PathBuf::from);
    let beside = given
        .as_ref()
        .map(|file| file.with_file_name(BUILT_PRELOADED))
        .filter(|file| file.exists() && file.with_file_name(BUILT_CHECKER).exists());
    given
        .iter()
        .chain(&beside)
        .for_each(|file| println!("cargo::rerun-if-changed={}", file.display()));
    let preloaded = match beside {
        Some(file) => file,
        None => build(&out)?.join(BUILT_PRELOADED),
    };
    let component = given.unwrap_or(preloaded.with_file_name("libmca_osc_rsrdma.so"));
    let mut all = build_allocator(&out)?;
    let checker = preloaded.with_file_name(BUILT_CHECKER);
    for (name, file) in [
        ("mca_osc_rsrdma.so", component),
        ("librsrdma.so", preloaded),
        ("librsrdma.check.so", checker),
    ] {
        let bytes =
            fs::read(&file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        fs::write(out.join(name), &bytes)?;
        all.extend(bytes);
    }
    println!("cargo::rustc-env=RSRDMA_DIGEST={:016x}", digest(&all));
    Ok(())
}

/// The allocator of `rsrdma exec --share-heap`. The compiler must not turn its code into calls of itself.
fn build_allocator(out: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    const SOURCE: &str = "src/share_heap.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    let (library, mut compiler) =
        (out.join("share_heap.so"), cc::Build::new().try_get_compiler()?.to_command());
    let versions = out.join("share_heap.map");
    fs::write(&versions, "GLIBC_2.2.5 {}; GLIBC_2.17 {};")?;
    compiler.arg(format!("-Wl,--version-script={}", versions.display()));
    compiler.args(["-O2", "-fno-builtin", "-shared", SOURCE, "-ldl", "-o"]).arg(&library);
    if !compiler.status()?.success() {
        return Err(format!("{SOURCE} did not compile").into());
    }
    Ok(fs::read(library)?)
}

/// Runs a second cargo, since a package cannot yet depend on another's shared library. Returns their folder.
fn build(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let sources = package.parent().ok_or("this package is in no folder")?;
    // As a dependency, the package may come without its lock file.
    for source in SOURCES.map(|source| sources.join(source)).iter().filter(|source| source.exists())
    {
        println!("cargo::rerun-if-changed={}", source.display());
    }
    let target = env::var("TARGET")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    let directory = match is_vendored_by_dependent(out, sources) {
        true => use_vendored_packages(&mut cargo, out, sources)?,
        false => shared_directory(out, sources),
    };
    // The engine is optimised in every profile: a debug build of an application wants it fast too.
    cargo.args(["build", "--release", "--target", &target]);
    cargo.args(PACKAGES.iter().flat_map(|(name, _)| ["--package", name]));
    cargo.arg("--target-dir").arg(&directory).env("CARGO_BUILD_BUILD_DIR", &directory);
    // The engine turns panics into MPI errors, whatever the application does with its own.
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind");
    // Under `cargo clippy` these would lint the engine, and so build it anew.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CLIPPY_ARGS");
    if !cargo.stdout(std::io::stderr()).status()?.success() {
        return Err(
            "the engine did not build, for the reason that cargo gives above. The Rust API \
                    alone needs none: turn off the feature `engine`"
                .into(),
        );
    }
    Ok(directory.join(target).join("release"))
}

/// Whether a crate that depends on this one has run `cargo vendor`. Our own workspace cannot be built then:
/// it has been taken apart, or its lock file names packages that were not vendored.
fn is_vendored_by_dependent(out: &Path, sources: &Path) -> bool {
    let uses_vendor = |folder: &Path| {
        let config = fs::read_to_string(folder.join(".cargo/config.toml"));
        config.is_ok_and(|text| text.contains("[source.vendored-sources]"))
    };
    !is_checkout(sources) || (!uses_vendor(sources) && out.ancestors().any(uses_vendor))
}

fn is_checkout(folder: &Path) -> bool {
    PACKAGES.iter().all(|(_, path)| folder.join(path).exists())
}

/// Points `cargo` at a new workspace that depends on the libraries, and returns its target folder.
fn use_vendored_packages(
    cargo: &mut Command,
    out: &Path,
    sources: &Path,
) -> Result<PathBuf, Box<dyn Error>> {
    const MANIFEST: &str = r#"
        package = { name = "rsrdma-component", edition = "2024" }
        lib.path = "lib.rs"
        profile.release.lto = "thin"
        workspace = {}
    "#;
    // Made anew each time, since cargo takes vendored files never to change.
    let workspace = out.join("component");
    if workspace.exists() {
        fs::remove_dir_all(&workspace)?;
    }
    fs::create_dir_all(&workspace)?;
    // A dependency by path stays where it is. Cargo finds the dependent's settings above `out`.
    if !is_checkout(sources) {
        // Our packages lie among the others. Cargo refuses a second source with the same path, hence the link.
        symlink(sources, workspace.join("vendor"))?;
        cargo.args(["--config", "source.crates-io.replace-with = 'rsrdma-vendor'"]);
        cargo.args(["--config", "source.rsrdma-vendor.directory = 'vendor'"]);
    }
    let dependencies = PACKAGES.map(|(name, path)| match is_checkout(sources) {
        true => format!("dependencies.{name} = {{ path = {:?} }}\n", sources.join(path)),
        false => format!("dependencies.{name} = '*'\n"),
    });
    let manifest = format!("{MANIFEST}{}", dependencies.concat());
    fs::write(workspace.join("Cargo.toml"), manifest)?;
    fs::write(workspace.join("lib.rs"), "")?;
    cargo.current_dir(&workspace);
    Ok(workspace.join("target"))
}

/// One folder for all profiles and commands: `out` is `TARGET/PROFILE/build/PACKAGE/out`.
///
/// As a dependency, each copy of the sources gets its own. Cargo takes the files that it has fetched never
/// to change, so it would find one revision's engine fresh for the next.
fn shared_directory(out: &Path, sources: &Path) -> PathBuf {
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    let target = build.and_then(|build| build.ancestors().nth(2)).unwrap_or(out);
    if target.starts_with(sources) {
        return target.join("rsrdma-component");
    }
    target.join(format!("rsrdma-component-{:016x}", digest(sources.as_os_str().as_encoded_bytes())))
}

fn digest(bytes: &[u8]) -> u64 {
    let mut digest = DefaultHasher::new();
    digest.write(bytes);
    digest.finish()
}
