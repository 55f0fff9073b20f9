//! The test hosts keep their own promises.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rsrdma_harness::{Hosts, Session};

fn two_hosts() -> Hosts {
    Hosts { capture: true, time_limit: Some(Duration::from_secs(60)), ..Hosts::new(2) }
}

fn start(hosts: &Hosts, script: &str) -> Session {
    hosts.start(Command::new("sh").args(["-ec", script])).unwrap()
}

#[test]
fn each_host_has_its_own_name_and_shared_memory() {
    let script = "touch /dev/shm/mine; uname -n; test-hosts-rsh h1 'uname -n; ls /dev/shm; df --output=size /dev/shm'";
    let outcome = start(&Hosts { shm_size: "64m".into(), ..two_hosts() }, script).wait().unwrap();
    assert_eq!(
        outcome.stdout.split_whitespace().collect::<Vec<_>>(),
        ["h0", "h1", "1K-blocks", "65536"],
        "{outcome}"
    );
    assert_eq!(outcome.files_left, ["h0:/dev/shm/mine"]);
}

#[test]
fn the_only_routes_lead_to_the_other_hosts() {
    let outcome =
        start(&Hosts { links: 2, ..two_hosts() }, "ip route | cut -d' ' -f1-3").wait().unwrap();
    assert_eq!(outcome.stdout, "10.213.0.0/24 dev eth0\n10.213.1.0/24 dev eth1\n", "{outcome}");
    assert!(outcome.bytes_sent(1, 1).is_some());
    assert!(outcome.bytes_sent(1, 2).is_none());
}

#[test]
fn a_link_can_be_cut_and_restored() {
    let script = "carrier() { until test-hosts-rsh h1 grep -q $1 /sys/class/net/eth0/carrier; do sleep 0.01; done; }
        carrier 1; test-hosts-link h1 0 down; carrier 0; test-hosts-link h1 0 up; carrier 1";
    let outcome = start(&two_hosts(), script).wait().unwrap();
    assert!(outcome.succeeded(), "{outcome}");
}

#[test]
fn the_exit_status_is_the_commands() {
    assert_eq!(start(&two_hosts(), "exit 7").wait().unwrap().status.unwrap().code(), Some(7));
}

#[test]
fn the_time_limit_leaves_no_process_behind() {
    let seconds = format!("1000.{}", std::process::id());
    let script = format!("test-hosts-rsh h1 'setsid sleep {seconds} &'; sleep {seconds}");
    let outcome =
        start(&Hosts { time_limit: Some(Duration::from_secs(1)), ..two_hosts() }, &script)
            .wait()
            .unwrap();
    assert_eq!(outcome.status, None, "{outcome}");

    let commands = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    assert_eq!(
        commands.filter(|command| String::from_utf8_lossy(command).contains(&seconds)).count(),
        0
    );
}
