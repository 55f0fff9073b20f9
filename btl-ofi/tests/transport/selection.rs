//! Which providers are offered, and what a user is told about the others.

use btl_ofi::{Config, MrMode, OfiDriver};
use osc_rdma::btl::{BtlError, Driver, Event, Offers};
use osc_testkit::Watchdog;

use crate::support::{Group, config, defaults, open, plain_tcp};

fn offers(include: &[&str], exclude: &[&str], interface: Option<&str>) -> Offers {
    let list = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
    let (provider_include, provider_exclude) = (list(include), list(exclude));
    let interface = interface.map(Into::into);
    OfiDriver::new(Config { provider_include, provider_exclude, interface, ..defaults() }).offers()
}

#[track_caller]
fn assert_refused(offers: &Offers, start: &str) {
    assert!(offers.refused.iter().any(|line| line.starts_with(start)), "{offers:#?}");
}

#[test]
fn slow_providers_come_last_and_a_host_only_one_is_no_fallback() {
    let _watchdog = Watchdog::start();
    let expected = [plain_tcp(), "tcp;ofi_rxm", "sockets"];
    let all = offers(&[], &[], None);
    assert_refused(&all, "shm (reaches only this host)");
    let mut usable = all.usable;
    usable.retain(|name| expected.contains(&name.as_str()));
    assert_eq!(usable, expected);
}

#[test]
fn the_include_list_restricts_and_orders() {
    let _watchdog = Watchdog::start();
    let offers = offers(&["shm", "TCP;ofi_rxm", "sockets"], &[], None);
    assert_eq!(offers.usable, ["shm", "tcp;ofi_rxm", "sockets"]);
    assert_refused(&offers, &format!("{} (not in the include list", plain_tcp()));
}

#[test]
fn the_exclude_list_wins_and_takes_layers() {
    let _watchdog = Watchdog::start();
    let offers = offers(&["tcp;ofi_rxm", "sockets"], &["ofi_rxm"], None);
    assert_eq!(offers.usable, ["sockets"]);
    assert_refused(&offers, "tcp;ofi_rxm (in the exclude list");
}

#[test]
fn each_refusal_has_its_cause() {
    let _watchdog = Watchdog::start();
    let unknown = offers(&["pigeon"], &[], None);
    assert!(unknown.usable.is_empty());
    assert_refused(&unknown, "pigeon (not offered by /");

    let elsewhere = offers(&[], &[], Some("nic9"));
    assert!(elsewhere.usable.is_empty());
    assert_refused(&elsewhere, "shm (has no interface nic9, only shm)");

    let error = OfiDriver::new(defaults()).open("pigeon").err().unwrap();
    assert!(error.to_string().starts_with("has no interface"), "{error}");
    assert!(matches!(error, BtlError::Unsupported(_)));
}

#[test]
fn a_peer_in_another_mode_is_refused() {
    let _watchdog = Watchdog::start();
    let [mut auto, basic] =
        [MrMode::Auto, MrMode::Basic].map(|mode| open(&config(plain_tcp(), mode)));
    assert!(auto.add_peer(basic.address()).unwrap_err().to_string().contains("registration mode"));
    assert!(auto.add_peer(b"junk").unwrap_err().to_string().contains("malformed"));
}

#[test]
fn a_software_provider_offloads_only_if_told_to() {
    let _watchdog = Watchdog::start();
    let offloads = |offload| {
        open(&Config { offload, ..config(plain_tcp(), MrMode::Auto) }).offload().is_some()
    };
    assert_eq!([None, Some(true), Some(false)].map(offloads), [false, true, false]);
}

#[test]
#[ignore = "needs an RDMA device: make test-verbs"]
fn verbs_offloads_unless_told_not_to() {
    let offloads = |offload| {
        open(&Config { offload, ..config("verbs;ofi_rxm", MrMode::Auto) }).offload().is_some()
    };
    assert_eq!([None, Some(false)].map(offloads), [true, false]);
}

/// As the engine does for its workers, and when another rank could not open the provider.
#[test]
fn a_driver_opens_many_transports_that_close_in_any_order() {
    let _watchdog = Watchdog::start();
    let mut driver = OfiDriver::new(Config { interface: Some("lo".into()), ..defaults() });
    for provider in [plain_tcp(), "tcp;ofi_rxm", "sockets", plain_tcp()] {
        let mut all: Vec<_> = (0..3).map(|_| driver.open(provider).unwrap()).collect();
        assert_ne!(all[1].address(), all[2].address());
        drop(all.remove(0));
        let mut group = Group::of(all);
        assert!(group.send(1, 100));
        assert!(matches!(group.event(), (1, Event::Message(message)) if message.len() == 100));
    }
}
