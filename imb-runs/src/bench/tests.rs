use rsrdma_harness::rsrdma_binary;

use super::*;
use crate::peers::{Library, Peer};

#[test]
fn a_faulty_peer_loses_only_the_cases_that_it_fails() -> Result<()> {
    let scratch = setup::fresh_scratch("faulty-peer")?;
    let faults = scratch.join("faults.so");
    let flags = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        "imb-runs/src/bench/faulty_mpi.c",
        "-o",
    ];
    setup::output(Command::new("/usr/bin/mpicc").args(flags).arg(&faults))?;
    let environment = vec![("LD_PRELOAD", &*faults.display().to_string().leak())].leak();
    let mca = &[("pml", "ob1"), ("mpi_yield_when_idle", "1"), ("odls_base_sigkill_timeout", "0")];
    let peer =
        Peer { name: "faulty", library: Library::OpenMpi4, mca, environment, crosses_hosts: false };
    let setup =
        Setup { prefixes: [(Library::OpenMpi4, "/usr".into())].into(), command: rsrdma_binary() };
    // Nothing is timed here, so one core will do.
    let cores = crate::machine::two_cores().unwrap_or_default();
    let launcher =
        Launcher { setup: &setup, peer: &peer, hosts: 1, cores, scratch: &scratch, exec: None };
    let cases = [
        "accumulate:4",
        "put:8",
        "put:12",
        "put:16",
        "get:8",
        "double-sum:8",
        "int32-sum:8",
        "random-accumulate:4k",
        "random-get:4k",
        "indexed-accumulate:80",
        "threads-put",
        "threads-accumulate",
    ];
    let mut bench =
        Bench::new(launcher, Timing { budget_ms: 1, patience: Duration::from_secs(15) });
    let mut results = Results::default();
    // On other memory, Open MPI's own components can hang with threads.
    for subject in select(&setup, &cases, &[Memory::Allocate])? {
        bench.measure(&subject, &mut results)?;
    }
    bench.finish()?;
    let outcomes: Vec<_> =
        results.rows.iter().map(|row| (&*row.case, row.bytes, row.status)).collect();
    let expected = [
        ("accumulate", 4, Status::Ok),
        ("put", 8, Status::Crashed),
        ("put", 12, Status::Hung),
        ("put", 16, Status::Ok),
        ("get", 8, Status::Wrong),
        ("double-sum", 8, Status::Wrong),
        ("int32-sum", 8, Status::Ok),
        ("random-accumulate", 4096, Status::Wrong),
        ("random-get", 4096, Status::Wrong),
        ("indexed-accumulate", 80, Status::Wrong),
        ("threads-put", 0, Status::Ok),
        ("threads-accumulate", 0, Status::Wrong),
    ];
    assert_eq!(outcomes, expected);
    Ok(())
}

#[test]
fn our_component_passes_the_cases_with_an_onlooker_and_across_hosts() {
    passes_on_our_component(&[
        "--memory=allocate,dynamic",
        "--cases=core,apps,variety,allreduce,sendrecv-replace,ping-pong",
        "--skip=accumulate:4M,put:4M,get:4M,passive",
    ]);
}

#[test]
fn our_component_passes_the_cases_in_which_both_ranks_or_two_threads_work() {
    passes_on_our_component(&[
        "--memory=allocate,dynamic-alloc-mem",
        "--cases=patterns:3000,progress:3000,threads",
        "--thread-multiple",
    ]);
}

fn passes_on_our_component(selection: &[&str]) {
    for (hosts, ranks, path) in [(1, 3, "rsrdma/mapped"), (2, 1, "rsrdma/ofi")] {
        let arguments = [&["bench", "--json", "--budget=1"], selection].concat();
        let outcome = rsrdma_harness::Job::executable(rsrdma_binary())
            .args(arguments)
            .on(hosts, ranks)
            .succeeds();
        let events: Vec<_> = outcome.stdout.lines().filter_map(Event::parse).collect();
        let ended = matches!(events.last(), Some(Event::End));
        let record = |event| if let Event::Result(record) = event { Some(record) } else { None };
        let records: Vec<_> = events.into_iter().filter_map(record).collect();
        let server = |record: &events::Record| record.served_by.clone().unwrap_or_default();
        assert!(ended && server(&records[0]) == path, "{outcome}");
        assert!(
            records
                .iter()
                .all(|record| record.time().is_ok() && server(record).starts_with("rsrdma/")),
            "{outcome}"
        );
    }
}
