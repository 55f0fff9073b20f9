//! Exports some of MPI's macros, and builds the component from `shim/` so that this package can carry it.
//!
//! `RSRDMA_COMPONENT` may name a component that is built already, to be carried instead.

use std::{
    env,
    error::Error,
    fs,
    hash::{DefaultHasher, Hasher},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use build_probe_mpi::Library;

/// What the component is built from.
const SOURCES: [&str; 8] =
    ["Cargo.toml", "Cargo.lock", "shim", "osc-rdma", "btl-sm", "btl-ofi", "gpu-cuda", "profile"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let mpi = build_probe_mpi::probe().map_err(|faults| format!("found no MPI: {faults:?}"))?;
    remember_folders(&mpi);
    export_constants(mpi)?;
    if env::var_os("CARGO_FEATURE_ENGINE").is_none() {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=RSRDMA_COMPONENT");
    let component = match env::var_os("RSRDMA_COMPONENT").filter(|path| !path.is_empty()) {
        Some(prebuilt) => PathBuf::from(prebuilt),
        None => build(&out)?,
    };
    let preloaded = component.with_file_name("librsrdma_pmpi.so");
    let mut all = build_preload(&out)?;
    for (built, name) in [(component, "mca_osc_rsrdma.so"), (preloaded, "librsrdma.so")] {
        if env::var_os("RSRDMA_COMPONENT").is_some() {
            println!("cargo::rerun-if-changed={}", built.display());
        }
        let bytes = fs::read(&built)
            .map_err(|error| format!("cannot read {}: {error}", built.display()))?;
        all.extend(&bytes);
        fs::write(out.join(name), bytes)?;
    }
    println!("cargo::rustc-env=RSRDMA_COMPONENT_DIGEST={:016x}", digest(&all));
    Ok(())
}

/// The allocator of `rsrdma exec --share-heap`. The compiler must not turn its code into calls of itself.
fn build_preload(out: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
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

/// Compiles against the MPI that mpi-sys finds.
fn export_constants(mpi: Library) -> Result<(), Box<dyn Error>> {
    const SOURCE: &str = "src/sys/constants.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut build = cc::Build::new();
    if let Some(wrapper) = mpi.mpicc {
        build.compiler(wrapper);
    }
    Ok(build.file(SOURCE).includes(mpi.include_paths).try_compile("rsrdma_constants")?)
}

/// Lets our programs start without `LD_LIBRARY_PATH`, which still wins, where MPI is not the system's.
fn remember_folders(mpi: &Library) {
    for folder in mpi.lib_paths.iter().filter(|folder| !folder.starts_with("/usr/lib")) {
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{}", folder.display());
    }
}

/// Runs a second cargo, since a package cannot yet depend on another's shared library.
fn build(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    // As a dependency, the package may come without its lock file.
    for source in SOURCES.into_iter().filter(|source| Path::new(source).exists()) {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = env::var("TARGET")?;
    let sources = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    let directory = match is_vendored_by_dependent(out, &sources) {
        true => use_vendored_packages(&mut cargo, out, &sources)?,
        false => shared_directory(out, &sources),
    };
    // The component is optimised in every profile: a debug build of an application wants it fast too.
    cargo.args([
        "build",
        "--release",
        "--package",
        "rsrdma-ompi",
        "--package",
        "rsrdma-pmpi",
        "--target",
        &target,
    ]);
    cargo.arg("--target-dir").arg(&directory).env("CARGO_BUILD_BUILD_DIR", &directory);
    // The component turns panics into MPI errors, whatever the application does with its own.
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind");
    // Under `cargo clippy` these would lint the component, and so build it anew.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CLIPPY_ARGS");
    if !cargo.stdout(std::io::stderr()).status()?.success() {
        return Err(
            "the component did not build, for the reason that cargo gives above. The Rust API \
                    alone needs no component: turn off the feature `engine`"
                .into(),
        );
    }
    Ok(directory.join(target).join("release/libmca_osc_rsrdma.so"))
}

/// Whether a crate that depends on this one has run `cargo vendor`. Our own workspace cannot be built then:
/// it has been taken apart, or its lock file names packages that were not vendored.
fn is_vendored_by_dependent(out: &Path, sources: &Path) -> bool {
    let uses_vendor = |folder: &Path| {
        let config = fs::read_to_string(folder.join(".cargo/config.toml"));
        config.is_ok_and(|text| text.contains("[source.vendored-sources]"))
    };
    !sources.join("shim").exists() || (!uses_vendor(sources) && out.ancestors().any(uses_vendor))
}

/// Points `cargo` at a new workspace that depends on the component, and returns its target folder.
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
    let shim = sources.join("shim");
    let dependencies = if shim.exists() {
        // A dependency by path stays where it is. Cargo finds the dependent's settings above `out`.
        ["ompi", "pmpi"].map(|face| format!("{{ path = {:?} }}", shim.join(face)))
    } else {
        // Our packages lie among the others. Cargo refuses a second source with the same path, hence the link.
        symlink(sources.join(".."), workspace.join("vendor"))?;
        cargo.args(["--config", "source.crates-io.replace-with = 'rsrdma-vendor'"]);
        cargo.args(["--config", "source.rsrdma-vendor.directory = 'vendor'"]);
        ["'*'".into(), "'*'".into()]
    };
    let [ompi, pmpi] = dependencies;
    let manifest =
        format!("{MANIFEST}dependencies = {{ rsrdma-ompi = {ompi}, rsrdma-pmpi = {pmpi} }}");
    fs::write(workspace.join("Cargo.toml"), manifest)?;
    fs::write(workspace.join("lib.rs"), "")?;
    cargo.current_dir(&workspace);
    Ok(workspace.join("target"))
}

/// One folder for all profiles and commands: `out` is `TARGET/PROFILE/build/PACKAGE/out`.
///
/// As a dependency, each copy of the sources gets its own. Cargo takes the files that it has fetched never
/// to change, so it would find one revision's component fresh for the next.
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
