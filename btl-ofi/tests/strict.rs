//! The transport on the strict provider of `tests/strict`, in the guise of each NIC's provider.
//!
//! It is a program of its own, because libfabric looks for providers once.

#[path = "transport/support.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod support;

use std::{
    env,
    ffi::c_void,
    sync::{
        Once,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
};

use btl_ofi::{Config, MemoryHooks, MrMode, OfiDriver};
use osc_rdma::{
    btl::{AtomicKind, Event, Wakeup},
    memory::Span,
    reduce::{Element, Op},
};
use osc_testkit::{Equipment, Subject, conformance};

use crate::support::{Group, open};

fn config(profile: &str) -> Config {
    static SET: Once = Once::new();
    // SAFETY: every test comes here before it runs C code that reads the environment.
    SET.call_once(|| unsafe {
        env::set_var("FI_PROVIDER_PATH", rsrdma_harness::strict_providers());
        env::set_var("FI_OFI_RXM_NUM_MSG_EPS", "2");
    });
    Config { interface: Some("strict0".into()), ..support::config(profile, MrMode::Auto) }
}

/// Hooks that report nothing. The strict provider copies by address, so a stale region does it no harm.
#[derive(Debug)]
struct SilentHooks;

impl MemoryHooks for SilentHooks {
    fn start(&self, _: fn(*const c_void, usize)) -> bool {
        true
    }

    fn stop(&self) {}
}

/// As on a cluster, where the registrations of origin buffers are cached.
fn unlimited(profile: &str) -> Config {
    Config { memory_hooks: Some(&SilentHooks), lockable: None, ..config(profile) }
}

fn with(config: Config) -> impl Subject {
    move |_rank: usize| Equipment {
        drivers: vec![Box::new(OfiDriver::new(config.clone()))],
        shared_memory: None,
        has_transfers: true,
        has_atomics: config.provider_include != ["opx"],
    }
}

conformance!(efa, with(unlimited("efa")));
conformance!(cxi, with(unlimited("cxi")));
conformance!(opx, with(config("opx")));

conformance!(
    #[ignore = "make test-fabrics"]
    efa_uncached,
    with(config("efa"))
);
conformance!(
    #[ignore = "make test-fabrics"]
    cxi_tiny,
    with(Config { queue_size: Some(1), ..config("cxi") })
);
conformance!(
    #[ignore = "make test-fabrics"]
    opx_offloaded,
    with(Config { offload: Some(true), ..config("opx") })
);

#[test]
fn efa_offloads_polls_and_keeps_to_medium_messages() {
    let btl = open(&config("efa"));
    assert!(btl.offload().is_some() && btl.orders_atomics());
    assert_eq!(btl.wait_object().wakeup(), Wakeup::Never);
    assert_eq!(btl.capabilities().max_message, (64 << 10) - 1);
}

#[test]
fn cxi_offloads_and_offers_the_atomics_that_it_has_in_no_order() {
    let btl = open(&config("cxi"));
    assert!(btl.offload().is_some() && !btl.orders_atomics());
    let kinds = [AtomicKind::Fetch(Op::Sum), AtomicKind::CompareSwap, AtomicKind::Fetch(Op::Prod)];
    assert_eq!(kinds.map(|kind| btl.atomic_limit(kind, Element::I64)), [1, 1, 0]);
}

#[test]
fn opx_needs_its_targets_to_poll() {
    let btl = open(&config("opx"));
    assert_eq!((btl.offload(), btl.wait_object().wakeup()), (None, Wakeup::Never));
}

#[test]
fn a_write_over_several_connections_of_verbs_is_visible_when_it_ends() {
    let mut group = Group::new(&config("verbs;ofi_rxm"), 2);
    let cell = AtomicU8::new(0);
    let (_, target) = group.register(Span::new(cell.as_ptr(), 1));
    for value in 1..=100 {
        group.write(&[value], target).unwrap();
        assert_eq!(cell.load(SeqCst), value);
    }
}

#[test]
fn cxi_survives_more_unexpected_messages_than_its_nic_can_match() {
    const MESSAGES: usize = 20_000;
    let mut group = Group::new(&config("cxi"), 2);
    assert!((0..MESSAGES).all(|_| group.send(1, 1)));
    assert!((0..MESSAGES).all(|_| matches!(group.event(), (1, Event::Message(_)))));
}
