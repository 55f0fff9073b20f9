//! libfabric under real `mpirun`: the choice of provider and interface, atomics, and rails.

use std::{env, path::PathBuf};

use rsrdma_harness::{FABRIC_PROGRAMS as PROGRAMS, Job, Outcome};

/// The provider that speaks TCP with no layer above it: `net` in libfabric 1.17, then `tcp`.
fn plain_tcp(job: Job) -> Job {
    job.param("ofi_provider_include", "tcp,net").param("ofi_provider_exclude", "ofi_rxm")
}

fn provider(job: Job, name: &str) -> Job {
    job.param("ofi_provider_include", name)
}

/// Intel's build of psm3, over sockets. `make test-fabrics` names its prefix in `RSRDMA_TEST_PSM3`.
fn psm3(job: Job) -> Job {
    let prefix =
        env::var_os("RSRDMA_TEST_PSM3").expect("RSRDMA_TEST_PSM3 names Intel MPI's prefix");
    let libraries = PathBuf::from(prefix).join("lib");
    (provider(job, "psm3").env("LD_PRELOAD", libraries.join("libfabric.so.1")))
        .env("FI_PROVIDER_PATH", libraries)
        .env("FI_PROVIDER", "psm3")
        .env("PSM3_HAL", "sockets")
        .env("PSM3_TCP_SKIPPOLL_COUNT", "0:0")
}

/// Gives the ranks of each host their own `FI_PROVIDER`.
fn fi_provider_by_host(job: Job, [first, second]: [&str; 2]) -> Job {
    let choose = format!("case $(hostname) in h0) p='{first}' ;; *) p='{second}' ;; esac");
    job.wrapper(["sh", "-c", &format!(r#"{choose}; FI_PROVIDER=$p exec "$@""#), "sh"])
}

/// Each provider in each registration mode, with libfabric between all ranks.
mod matrix {
    use super::*;

    macro_rules! on_providers {
        ($($name:ident: $choose:expr, hosts: $hosts:literal;)*) => {$(
            mod $name {
                use super::*;

                fn job(program: &str, mode: &str) -> Job {
                    let choose: fn(Job) -> Job = $choose;
                    let job = choose(Job::program(program)).spread(2, $hosts);
                    job.param("btls", "ofi").param("ofi_mr_mode", mode)
                }

                fn every_program(mode: &str) {
                    for program in PROGRAMS {
                        job(program, mode).succeeds();
                    }
                    // Several ranks on each of several hosts, where a peer of the same host needs its registration.
                    let crowded = job("accumulate_to_all", mode).on($hosts, 2);
                    crowded.succeeds();
                    if $hosts > 1 {
                        crowded.param("btls", "sm,ofi").succeeds();
                        job("interruptions", mode).env("ONLY", "link_cut").succeeds();
                    }
                    job("flood", mode).env("ONLY", "flood_private_memory").args(["64"]).succeeds();
                    job("random_programs", mode).args(["1", "100"]).succeeds();
                }

                #[test]
                fn random_programs() {
                    job("random_programs", "auto").args(["1", "20"]).succeeds();
                }

                #[test]
                fn random_programs_with_provider_keys_and_a_tiny_queue() {
                    job("random_programs", "basic").param("ofi_queue_size", 1).args(["21", "20"]).succeeds();
                }

                #[test]
                #[ignore = "make test-fabrics"]
                fn all_programs() {
                    every_program("auto");
                }

                #[test]
                #[ignore = "make test-fabrics"]
                fn all_programs_with_provider_keys() {
                    every_program("basic");
                }
            }
        )*};
    }

    on_providers! {
        tcp: plain_tcp, hosts: 2;
        tcp_rxm: |job| provider(job, "tcp;ofi_rxm"), hosts: 2;
        sockets: |job| provider(job, "sockets"), hosts: 2;
        shm: |job| provider(job, "shm"), hosts: 1;
    }
}

/// Providers that move bulk data only while both ends poll, and give the target no event for it.
mod software_rdma {
    use super::*;

    fn rxd(job: Job) -> Job {
        provider(job, "udp;ofi_rxd")
    }

    fn keeps_a_sleeping_target_polling(choose: fn(Job) -> Job) {
        print!("{}", choose(Job::program("sleeping_target")).on(2, 1).succeeds().stdout);
    }

    fn runs_every_program(choose: fn(Job) -> Job) {
        let job = |program| choose(Job::program(program)).on(2, 1).param("btls", "ofi");
        for program in PROGRAMS {
            job(program).succeeds();
        }
        job("random_programs").args(["1", "100"]).succeeds();
        job("accumulate_to_all").on(2, 2).param("btls", "sm,ofi").succeeds();
    }

    #[test]
    fn rxd_keeps_a_sleeping_target_polling() {
        keeps_a_sleeping_target_polling(rxd);
    }

    #[test]
    #[ignore = "make test-fabrics"]
    fn psm3_keeps_a_sleeping_target_polling() {
        keeps_a_sleeping_target_polling(psm3);
    }

    #[test]
    #[ignore = "make test-fabrics"]
    fn rxd_runs_every_program() {
        runs_every_program(rxd);
    }

    #[test]
    #[ignore = "make test-fabrics"]
    fn psm3_runs_every_program() {
        runs_every_program(psm3);
    }
}

mod children {
    use super::*;

    fn job() -> Job {
        Job::program("fabric_children").on(3, 1)
    }

    /// `sockets` accepts on a thread of its own.
    #[test]
    fn inherit_no_descriptor_of_ours() {
        plain_tcp(job()).succeeds();
        for name in ["tcp;ofi_rxm", "sockets", "udp;ofi_rxd"] {
            provider(job(), name).succeeds();
        }
    }

    /// It is a library of its own, which libfabric loads.
    #[test]
    #[ignore = "make test-fabrics"]
    fn inherit_none_from_psm3() {
        psm3(job()).succeeds();
    }
}

mod choice {
    use super::*;

    /// The job's log says that every rank opened this.
    #[track_caller]
    fn assert_opens(job: Job, what: &str) {
        let outcome = job.on(2, 1).param("verbose", 1).succeeds();
        assert_eq!(outcome.stderr.matches(&format!("opened {what} ")).count(), 2, "{outcome}");
    }

    /// Every rank gets an error, and one line that has all these words.
    #[track_caller]
    fn assert_refused(job: Job, words: &[&str]) {
        let outcome = job.on(2, 2).succeeds();
        assert_eq!(outcome.stdout.matches("was refused").count(), 4, "{outcome}");
        let explains = |line: &&str| words.iter().all(|word| line.contains(word));
        assert_eq!(outcome.stderr.lines().filter(explains).count(), 4, "{outcome}");
    }

    #[test]
    fn the_best_common_provider_wins() {
        let job = fi_provider_by_host(Job::program("fabric_bulk"), ["^shm", "shm,sockets"]);
        assert_opens(job, "sockets on eth0");
    }

    #[test]
    fn no_common_provider_gives_every_rank_one_error() {
        let job = fi_provider_by_host(Job::program("fabric_refused"), ["sockets", "^sockets"]);
        assert_refused(job, &["sockets", "tcp;ofi_rxm", "FI_PROVIDER"]);
    }

    #[test]
    fn a_host_only_provider_is_refused_across_hosts() {
        assert_refused(provider(Job::program("fabric_refused"), "shm"), &["shm", "another host"]);
    }

    #[test]
    fn a_job_on_one_host_does_not_start_libfabric() {
        let has_started = |hosts, ranks| {
            let job = Job::program("fabric_bulk").on(hosts, ranks).env("FI_LOG_LEVEL", "info");
            job.succeeds().stderr.contains("libfabric:")
        };
        assert_eq!([has_started(1, 2), has_started(2, 1)], [false, true]);
    }
}

mod atomics {
    use super::*;

    fn job(applied_by: &str) -> Job {
        Job::program("fabric_atomics").on(2, 2).args([applied_by])
    }

    #[test]
    fn the_fabric_serves_self_neighbours_and_other_hosts() {
        provider(job("fabric"), "tcp;ofi_rxm").param("ofi_mr_mode", "basic").succeeds();
    }

    #[test]
    fn the_cpu_serves_a_provider_without_them() {
        plain_tcp(job("cpu")).succeeds();
    }

    #[test]
    fn they_can_be_switched_off() {
        provider(job("cpu"), "tcp;ofi_rxm").param("acc_use_amo", 0).succeeds();
    }

    #[test]
    #[ignore = "make test-fabrics"]
    fn on_every_provider_that_has_them() {
        for (mode, btls) in [("auto", "sm,ofi"), ("auto", "ofi"), ("basic", "ofi")] {
            let job = job("fabric").param("ofi_mr_mode", mode).param("btls", btls);
            provider(job.clone(), "tcp;ofi_rxm").succeeds();
            provider(job.clone(), "sockets").succeeds();
            provider(job, "shm").param("btls", "ofi").on(1, 3).succeeds();
        }
    }
}

mod rails {
    use super::*;

    fn job() -> Job {
        Job::program("fabric_bulk").on(2, 1).links(2)
    }

    /// Each host sends 32 MiB: at least `shares` of them over its links, and next to none where that is 0.
    #[track_caller]
    fn assert_carried(outcome: &Outcome, shares: [u64; 2]) {
        for (host, link) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let sent = outcome.bytes_sent(host, link).unwrap() >> 20;
            let is_right = if shares[link] == 0 { sent == 0 } else { sent >= shares[link] };
            assert!(is_right, "h{host} sent {sent} MiB over eth{link}: {outcome}");
        }
    }

    #[test]
    fn two_share_the_data() {
        for mode in ["auto", "basic"] {
            assert_carried(
                &job().param("ofi_rails", 2).param("ofi_mr_mode", mode).succeeds(),
                [15, 15],
            );
        }
    }

    /// Each link in turn, since either may be the one that libfabric lists first.
    fn assert_takes_each_link(choose: impl Fn(usize, usize) -> Job) {
        assert_carried(&choose(0, 1).succeeds(), [32, 0]);
        assert_carried(&choose(1, 0).succeeds(), [0, 32]);
    }

    #[test]
    fn one_takes_the_named_interface_whatever_open_mpi_takes() {
        assert_takes_each_link(|link, other| {
            let job = job().mca("btl_tcp_if_include", format!("eth{other}"));
            job.param("ofi_interface", format!("eth{link}"))
        });
    }

    #[test]
    fn open_mpis_include_list_is_ours_too() {
        let include = |list| job().mca("btl_tcp_if_include", list);
        assert_takes_each_link(|link, _| include(format!("eth{link}")));
        assert_takes_each_link(|link, _| include(format!("192.168.7.0/24,10.213.{link}.9/24")));
    }

    #[test]
    fn open_mpis_exclude_list_is_ours_too() {
        let exclude = |list| job().mca("btl_tcp_if_exclude", list);
        assert_takes_each_link(|_, other| exclude(format!("lo,eth{other}")));
        assert_takes_each_link(|_, other| exclude(format!("127.0.0.1/8,10.213.{other}.0/24")));
    }
}
