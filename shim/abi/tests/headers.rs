//! Holds the tables against the real headers.

use std::{fs, process::Command};

use rsrdma_abi::{Abi, MPICH, OPEN_MPI, STANDARD};
use rsrdma_harness::{InTime, Mpi};

/// Those that differ from the header of `mpi`, or an empty text.
fn differences(abi: &Abi, mpi: &Mpi) -> String {
    let constants = abi.constants.all().into_iter();
    let claims = constants
        .map(|(name, value)| format!("CLAIM(MPI_{} == {value})", name.to_uppercase()))
        .chain(abi.handles.iter().map(|(name, value)| {
            // A library that lacks a datatype leaves it out, or calls it null.
            let handle = |name| format!("((size_t){name} & {:#x})", abi.handle_mask);
            let (handle, null) = (handle(*name), handle("MPI_DATATYPE_NULL"));
            format!("#ifdef {name}\nCLAIM({handle} == {value:#x} || {handle} == {null})\n#endif")
        }))
        .chain([
            format!("CLAIM(sizeof(MPI_Win) == {})", abi.handle_size()),
            format!("CLAIM(sizeof(MPI_Status) == 4 * {})", abi.status_len),
            format!("CLAIM(offsetof(MPI_Status, MPI_SOURCE) == 4 * {})", abi.status_source),
            format!("CLAIM(offsetof(MPI_Status, MPI_ERROR) == 4 * {} + 8)", abi.status_source),
            format!("CLAIM((size_t)MPI_STATUS_IGNORE == {})", abi.status_ignore),
        ]);
    let head = "#include <mpi.h>\n#include <stddef.h>\n#include <stdio.h>\n#define CLAIM(c) if (!(c)) puts(#c);";
    let body = claims.collect::<Vec<_>>().join("\n");

    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("claims.c"), folder.path().join("claims"));
    fs::write(&source, format!("{head}\nint main(void) {{\n{body}\n}}")).unwrap();
    let compiled = mpi.compiler("mpicc").arg(source).arg("-o").arg(&program).output_in_time();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    let output = Command::new(program).output_in_time();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn open_mpis_table_matches_its_header() {
    assert_eq!(differences(&OPEN_MPI, Mpi::selected()), "");
}

#[test]
fn the_other_mpis_table_matches_its_header() {
    let mpi = Mpi::other();
    let abi = match mpi.open_mpi_major() {
        Some(_) => &OPEN_MPI,
        None if mpi.has_standard_abi() => &STANDARD,
        None => &MPICH,
    };
    assert_eq!(differences(abi, mpi), "");
}

#[test]
fn a_wrong_table_is_noticed() {
    assert!(differences(&MPICH, Mpi::selected()).contains("MPI_PROC_NULL == -1"));
}
