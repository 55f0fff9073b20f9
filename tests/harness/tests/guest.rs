//! rsrdma as a guest in the application's process, and among Open MPI's other components.

use std::fs;

use rsrdma_harness::{Job, Mpi, source_root};
use tempfile::TempDir;

/// Makes a module that runs a check on two ranks: on one host, and on two.
macro_rules! on_one_host_and_two {
    ($($check:ident),* $(,)?) => {$(
        mod $check {
            #[test]
            fn one_host() {
                super::$check(1);
            }

            #[test]
            fn two_hosts() {
                super::$check(2);
            }
        }
    )*};
}

on_one_host_and_two!(
    thread_locals_fault_handlers_and_the_environment,
    a_target_without_descriptors_does_not_spin,
    another_component_serves_what_we_cannot,
    valgrind_finds_nothing_of_ours,
    leak_sanitizer_finds_nothing_of_ours,
);

fn thread_locals_fault_handlers_and_the_environment(hosts: usize) {
    Job::program("guest").spread(2, hosts).succeeds();
}

#[test]
fn libraries_that_open_mpi_tries_are_not_loaded_again_for_libfabric() {
    let logs = TempDir::new().unwrap();
    let output = format!("LD_DEBUG_OUTPUT={}/log", logs.path().display());
    let job = Job::program("guest").spread(2, 2);
    job.wrapper(["env", "-u", "OMPI_MCA_pml", "LD_DEBUG=files", &output]).succeeds();
    let read = |entry: std::io::Result<fs::DirEntry>| fs::read_to_string(entry.unwrap().path());
    let log: String = fs::read_dir(&logs).unwrap().map(|entry| read(entry).unwrap()).collect();
    let loads = |name: &str| {
        log.lines().filter(|line| line.contains("calling init:") && line.contains(name)).count()
    };
    assert_eq!(loads("/libfabric.so"), 2);
    assert!(loads("/libinfinipath.so") <= 2 && loads("/libpsm2.so") <= 2);
}

fn a_target_without_descriptors_does_not_spin(hosts: usize) {
    let job = Job::program("guest").env("ONLY", "a_target_without_descriptors_does_not_spin");
    let job = job.spread(2, hosts);
    print!("{}", job.succeeds().stdout);
    if hosts > 1 {
        print!("{}", job.param("ofi_provider_include", "tcp;ofi_rxm").succeeds().stdout);
    }
}

fn another_component_serves_what_we_cannot(hosts: usize) {
    let job = Job::program("handed_over").spread(2, hosts);
    let (job, other, cause) = match (hosts, Mpi::selected().open_mpi_major()) {
        (1, _) => (job, "sm", "osc_rsrdma_max_attach"),
        (_, Some(4)) => (job.param("ofi_provider_include", "pigeon"), "pt2pt", "pigeon"),
        _ => (job.param("ofi_provider_include", "pigeon"), "rdma", "pigeon"),
    };
    let spoil = if hosts == 1 { "export OMPI_MCA_osc_rsrdma_max_attach=lots" } else { ":" };
    let script = format!(r#"[ "$OMPI_COMM_WORLD_RANK" = 0 ] || {spoil}; exec "$@""#);
    let job = job.wrapper(["sh", "-c", &script, "sh"]);
    job.fails().assert_says(&["cannot create the window"]);

    let outcome = job.wrapper(["env", &format!("OMPI_MCA_osc=rsrdma,{other}")]).succeeds();
    outcome.assert_says(&[cause, "another osc component serves it"]);
    assert_eq!(outcome.stderr.matches("rsrdma: ").count(), 1, "{outcome}");
}

/// Runs `tidy.c` under a checker. `wrapper` takes the start of its logs' paths.
///
/// Open MPI has faults of its own, so only the reports that name the component or the program's data count.
fn assert_tidy(hosts: usize, wrapper: impl Fn(&str) -> Vec<String>) {
    let folder = TempDir::new().unwrap();
    let words = wrapper(&format!("{}/log", folder.path().display()));
    let job = Job::program("tidy").spread(2, hosts).wrapper(words);
    job.directory(source_root().join("share")).succeeds();

    let logs: Vec<_> = fs::read_dir(&folder).unwrap().map(|log| log.unwrap().path()).collect();
    assert_eq!(logs.len(), 2);
    for log in logs {
        let log = fs::read_to_string(log).unwrap();
        assert!(log.contains("leak_on_purpose"), "{log}");
        for ours in ["_rsrdma.so", "mca_osc_rsrdma::", "rsrdma_shim::", "osc_rdma::", "check_bytes"]
        {
            assert!(!log.contains(ours), "{ours} is in {log}");
        }
    }
}

fn valgrind_finds_nothing_of_ours(hosts: usize) {
    // Without its fair scheduler, a thread that polls keeps its turn.
    let command = "valgrind -q --fair-sched=yes --leak-check=full --num-callers=30";
    assert_tidy(hosts, |log| {
        let files = ["--suppressions=valgrind.supp".into(), format!("--log-file={log}.%p")];
        command.split(' ').map(String::from).chain(files).collect()
    });
}

fn leak_sanitizer_finds_nothing_of_ours(hosts: usize) {
    let options = "LSAN_OPTIONS=suppressions=lsan.supp:fast_unwind_on_malloc=0:exitcode=0";
    assert_tidy(hosts, |log| {
        vec!["env".into(), "LD_PRELOAD=liblsan.so.0".into(), format!("{options}:log_path={log}")]
    });
}
