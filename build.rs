//! Exports some of MPI's macros.

use std::error::Error;

use build_probe_mpi::Library;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let mpi = build_probe_mpi::probe().map_err(|faults| format!("found no MPI: {faults:?}"))?;
    remember_folders(&mpi);
    export_constants(mpi)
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

/// Lets the API's programs start without `LD_LIBRARY_PATH`, which still wins, where MPI is not the system's.
fn remember_folders(mpi: &Library) {
    for folder in mpi.lib_paths.iter().filter(|folder| !folder.starts_with("/usr/lib")) {
        for kind in ["tests", "examples", "benches"] {
            println!(
                "cargo::rustc-link-arg-{kind}=-Wl,--enable-new-dtags,-rpath,{}",
                folder.display()
            );
        }
    }
}
