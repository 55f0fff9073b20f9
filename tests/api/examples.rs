//! The programs in `examples/`, which check their own answers, with nothing but `mpirun` to set them up.

use rsrdma_harness::{Job, build_directory};

use crate::{has_engine, is_open_mpi};

fn runs(name: &str, hosts: usize) {
    let program = build_directory().join("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples` first");
    let path = if has_engine() { ["mapped", "ofi"][hosts - 1] } else { "MPI" };
    let ranks_per_host = if has_engine() && is_open_mpi() { 4 - hosts } else { 2 / hosts };
    let outcome = Job::executable(program).without_exec().on(hosts, ranks_per_host).succeeds();
    assert!(outcome.stdout.contains(&format!("(via {path})")), "{outcome}");
}

macro_rules! examples {
    ($($name:ident),*) => {$(
        mod $name {
            #[test]
            fn one_host() {
                super::runs(stringify!($name), 1);
            }

            #[test]
            fn two_hosts() {
                super::runs(stringify!($name), 2);
            }
        }
    )*};
}
examples!(hash_table, heat, histogram, pipeline, search, work_queue);
