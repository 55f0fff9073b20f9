//! Peers that are idle, slow or gone.

use std::time::{Duration, Instant};

use btl_ofi::{Config, MrMode};
use osc_rdma::{
    btl::{Event, PeerId, Token, Wakeup},
    memory::Span,
};

use crate::support::{Group, PATIENCE, config, plain_tcp, until};

/// Sends one message from the first, and polls only the two ends until it is there.
fn deliver(group: &mut Group, to: u32, len: usize) {
    until(|| {
        assert!(group.0[0].poll().is_none());
        group.send(to, len).then_some(())
    });
    until(|| {
        assert!(group.0[0].poll().is_none());
        group.0[to as usize].poll().map(|event| assert!(matches!(event, Event::Message(_))))
    });
}

pub fn a_peer_that_does_not_poll_takes_few_buffers_and_holds_up_no_other(config: &Config) {
    let mut group = Group::new(config, 3);
    let len = group.0[0].capabilities().max_message;
    let accepted = (0..1000).take_while(|_| group.send(1, len)).count();
    assert!((1..=(4 << 20) / len).contains(&accepted), "{accepted} messages were taken");
    assert!(group.0[0].retries() > 0 && !group.0[0].is_drained());

    deliver(&mut group, 2, len);
    for _ in 0..accepted {
        assert!(matches!(group.event(), (1, Event::Message(span)) if span.len() == len));
    }
}

pub fn dropping_ends_all_that_is_under_way(config: &Config) {
    let mut memory = vec![0_u8; 16 << 20];
    let whole = Span::new(memory.as_mut_ptr(), memory.len());
    let [origin, window] = [0, 8 << 20].map(|offset| whole.slice(offset, 8 << 20).unwrap());
    let mut group = Group::new(config, 2);
    deliver(&mut group, 1, 1);
    let (_registration, target) = group.register(window);
    // SAFETY: the memory outlives the group.
    unsafe { group.0[0].write(origin, target, Token(0)) }.unwrap();
    assert!(group.send(1, 40_000) && !group.0[0].is_drained());

    let wait_object = group.0[0].wait_object();
    drop(group);
    wait_object.wake();
    let start = Instant::now();
    wait_object.sleep(2 * PATIENCE);
    assert!(start.elapsed() < PATIENCE, "the wake-up was lost");
}

/// A descriptor that stayed readable would make the progress thread spin.
pub fn a_transport_that_has_had_traffic_can_sleep_again(config: &Config) {
    let mut group = Group::new(config, 2);
    deliver(&mut group, 1, 1);
    let timeout = Duration::from_millis(20);
    for btl in &mut group.0 {
        until(|| {
            assert!(btl.poll().is_none());
            let start = (btl.arm() != osc_rdma::btl::Armed::No).then(Instant::now)?;
            btl.wait_object().sleep(timeout);
            (start.elapsed() >= timeout).then_some(())
        });
    }
}

#[test]
fn tcp_wakes_on_traffic() {
    for provider in [plain_tcp(), "tcp;ofi_rxm"] {
        let group = Group::new(&config(provider, MrMode::Auto), 1);
        assert_eq!(group.0[0].wait_object().wakeup(), Wakeup::Traffic);
    }
}

#[test]
fn a_peer_is_connected_on_first_use() {
    let mut group = Group::new(&config(plain_tcp(), MrMode::Auto), 3);
    deliver(&mut group, 1, 1);
    let sockets = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let is_connected = |peer: usize| {
        // The address ends in the peer's `sockaddr_in`; state 01 is ESTABLISHED.
        let [_, _, high, low, ..] = group.0[peer].address().last_chunk::<16>().unwrap();
        sockets.contains(&format!("0100007F:{high:02X}{low:02X} 01"))
    };
    assert_eq!([is_connected(1), is_connected(2)], [true, false]);
}

#[test]
fn a_message_to_a_peer_that_has_gone_is_reported() {
    let mut group = Group::new(&config(plain_tcp(), MrMode::Auto), 2);
    deliver(&mut group, 1, 1);
    group.0.pop();
    // The kernel takes the first, and learns from it that nobody is there.
    assert!((0..3).all(|_| group.send(1, 1)));
    let (_, event) = group.event();
    assert!(matches!(&event, Event::Failed(Some(PeerId(1)), _)), "{event:?}");
}
