//! The component as Open MPI sees it: how it is chosen, set and observed.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rsrdma_harness::{InTime, Job, Mpi, Outcome, build_directory, rsrdma_binary, source_root};
use tempfile::TempDir;

/// One case of `component.c`.
fn case(name: &str) -> Job {
    Job::program("component").env("ONLY", name)
}

#[track_caller]
fn says(outcome: &Outcome, words: &str) {
    assert!(outcome.stderr.contains(words), "{words:?} is missing: {outcome}");
}

fn output_of(command: &mut Command) -> String {
    let output = command.output_in_time();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_log_the_report_and_mpi_t_tell_what_happened() {
    let job = case("counters_are_performance_variables");
    let outcome = job.clone().param("report", "yes").param("verbose", 1).succeeds();
    says(&outcome, "rsrdma: rank 1: report: path mapped: 2000 operations, 8000 bytes");
    says(&outcome, "rsrdma: rank 0: report: path sm: 2000 operations, 8000 bytes");
    says(&outcome, "advice: 2000 operations went to windows on private memory");
    says(&outcome, r#"rsrdma: rank 1: window=1 peer=0 path="sm" why="#);
    assert!(!job.succeeds().stderr.contains("rsrdma:"));
}

#[test]
fn ompi_info_lists_the_parameters_of_the_manual() {
    let mut ompi_info = Command::new(rsrdma_binary());
    ompi_info.arg("exec").arg(Mpi::selected().tool("ompi_info"));
    let listing = output_of(ompi_info.args(["--param", "osc", "rsrdma"]));
    let manual = fs::read_to_string(source_root().join("docs/parameters.md")).unwrap();
    let tables = manual.split("\n\n").filter(|block| block.starts_with("| Name | Default"));
    let rows: Vec<_> = tables.flat_map(|table| table.lines().skip(2)).collect();
    assert!(rows.len() > 40, "{rows:?}");
    for name in rows.iter().map(|row| row.split('`').nth(1).unwrap()) {
        assert!(listing.contains(&format!("parameter \"osc_rsrdma_{name}\"")), "{name}: {listing}");
    }
}

#[test]
fn stock_settings_hold_unless_ours_are_set() {
    let home = TempDir::new().unwrap();
    fs::create_dir(home.path().join(".openmpi")).unwrap();
    let file = "osc_rdma_minimum_memory_alignment = 8k\n";
    fs::write(home.path().join(".openmpi/mca-params.conf"), file).unwrap();
    case("settings_take_effect")
        .env("HOME", home.path())
        // From 5.0 on, mpirun reads its own user's file and tells the ranks not to.
        .wrapper(["env", "-u", "OPAL_USER_PARAMS_GIVEN"])
        .mca("osc_rdma_no_locks", "enabled")
        .mca("osc_rdma_max_attach", 100)
        .param("max_attach", "0x2")
        .succeeds();
}

#[test]
fn one_ranks_bad_or_different_setting_fails_every_rank() {
    let with_rank_1_setting = |setting: &str| {
        let script =
            format!("[ $OMPI_COMM_WORLD_RANK = 1 ] && export OMPI_MCA_{setting}; exec \"$0\"");
        case("every_rank_is_refused").wrapper(["sh", "-c", &script]).succeeds()
    };
    let bad = with_rank_1_setting("osc_rsrdma_max_attach=lots");
    says(
        &bad,
        r#"rank 1: cannot create the window: osc_rsrdma_max_attach is "lots", but it takes a number"#,
    );
    says(&bad, "rank 0: cannot create the window: its rank 1 has a bad setting");
    says(&with_rank_1_setting("osc_rsrdma_btls=ofi"), "RSRDMA_BTLS");
}

#[test]
fn a_misspelt_parameter_gets_one_warning() {
    let outcome = case("who_serves").param("verbos", 1).param("max_attach", 9).succeeds();
    says(&outcome, "no parameter osc_rsrdma_verbos; did you mean osc_rsrdma_verbose?");
    assert_eq!(outcome.stderr.matches("rsrdma: ").count(), 1, "{outcome}");
    assert!(outcome.stdout.contains("our window"), "{outcome}");
}

#[test]
fn an_installed_component_serves_only_jobs_that_ask_for_it() {
    let prefix = TempDir::new().unwrap();
    output_of(Command::new(rsrdma_binary()).args(["install", "--prefix"]).arg(prefix.path()));
    let path = format!("{}/lib/openmpi:SYSTEM_DEFAULT", prefix.path().display());
    let job = case("who_serves").without_exec().env("OMPI_MCA_opal_mca_base_component_path", path);
    for (job, expected) in [
        (job.clone().mca("osc", "rsrdma"), "our window, shareable memory"),
        (
            job.clone().mca("osc", "rsrdma").param("shareable_alloc", 0),
            "our window, private memory",
        ),
        (job.clone().param("priority", 200), "our window, shareable memory"),
        (job.clone().mca("osc", "sm").param("priority", 200), "stock window, private memory"),
        (job.clone(), "stock window, private memory"),
    ] {
        let outcome = job.succeeds();
        assert!(outcome.stdout.contains(expected), "expected {expected}: {outcome}");
    }
    says(&job.param("priority", "high").succeeds(), r#"osc_rsrdma_priority is "high""#);
}

#[test]
fn a_freed_group_is_not_mistaken_for_a_new_one() {
    case("a_freed_group_is_not_mistaken_for_a_new_one").on(1, 3).succeeds();
}

#[test]
fn a_failed_request_spares_a_window_that_returns_errors() {
    case("a_failed_request_spares_a_window_that_returns_errors").on(2, 1).succeeds();
}

#[test]
fn the_pml_may_be_cm() {
    let job = Job::program("accumulate_to_all").on(2, 1).mca("pml", "cm").mca("mtl", "ofi");
    job.mca("mtl_ofi_provider_include", "tcp;ofi_rxm").succeeds();
}

#[test]
fn the_pml_may_be_ucx() {
    let job = Job::program("accumulate_to_all").on(2, 1).mca("pml", "ucx");
    job.mca("pml_ucx_tls", "any").mca("pml_ucx_devices", "any").succeeds();
}

#[test]
fn an_unknown_series_is_declined() {
    // A copy of the real library that garbles its version: 4.1.4 becomes 4.914.
    let program = Mpi::selected().compile("component");
    let libraries = output_of(Command::new("ldd").arg(program));
    let real = libraries.split_whitespace().find(|word| word.ends_with("/libmpi.so.40")).unwrap();
    let mut library = fs::read(real).unwrap();
    let (format, garbled) = (b"Open MPI v%d.%d.%d", b"Open MPI v%d.9%d%d");
    let at = library.windows(format.len()).position(|bytes| bytes == format).unwrap();
    library[at..][..format.len()].copy_from_slice(garbled);
    let folder = TempDir::new().unwrap();
    let copy = folder.path().join("libmpi.so.40");
    fs::write(&copy, library).unwrap();

    let search = format!("LD_LIBRARY_PATH={}", PathBuf::from(real).parent().unwrap().display());
    let preload = format!("LD_PRELOAD={}", copy.display());
    let outcome = case("who_serves").on(1, 1).wrapper(["env", &search, &preload]).fails();
    says(&outcome, "is not supported: rsrdma works with Open MPI 4.1, 5.0 and 6.0");
    assert!(!outcome.stdout.contains("window") && !outcome.stderr.contains("Signal"), "{outcome}");
}

#[test]
fn an_unknown_layout_is_declined() {
    says(&Job::program("unknown_layout").succeeds(), "its windows are laid out in an unknown way");
}

#[test]
#[ignore = "make test-versions"]
fn since_5_0_windows_work_in_sessions() {
    Job::program("sessions").succeeds();
}

fn check_large_counts(job: Job) {
    let outcome = job.param("report", 1).succeeds();
    says(&outcome, "rank 0: report: path mapped: 3 operations, 2147483656 bytes");
}

#[test]
#[ignore = "make test-versions"]
fn since_6_0_counts_are_large() {
    check_large_counts(Job::program("large_counts"));
}

#[test]
#[ignore = "make test-versions"]
fn since_6_0_applications_may_use_the_standard_abi() {
    let libraries = output_of(Command::new(Mpi::selected().tool("mpicc")).arg("--showme:libdirs"));
    let description = format!("{}/pkgconfig/ompi-abi-c.pc", libraries.trim());
    let flags = output_of(Command::new("pkg-config").args(["--cflags", "--libs", &description]));
    let program = build_directory().join("large_counts_on_the_standard_abi");
    let mut compile = Command::new("gcc");
    compile.arg(source_root().join("tests/programs/large_counts.c")).arg("-o").arg(&program);
    compile.arg("-I").arg(source_root().join("include"));
    output_of(compile.args(["-Wall", "-Wextra", "-Werror"]).args(flags.split_whitespace()));
    assert!(!output_of(Command::new("ldd").arg(&program)).contains("libmpi.so"));
    check_large_counts(Job::executable(program));
}
