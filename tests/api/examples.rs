//! The programs in `examples/`, which check their own answers, with nothing but `mpirun` to set them up.

use rsrdma_harness::{Job, build_directory};

use crate::has_engine;

fn runs(name: &str, hosts: usize) {
    let program = build_directory().join("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples` first");
    let (ranks_per_host, path) = match (has_engine(), hosts) {
        (true, 1) => (3, "mapped"),
        (true, _) => (2, "ofi"),
        (false, _) => (2 / hosts, "MPI"),
    };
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
