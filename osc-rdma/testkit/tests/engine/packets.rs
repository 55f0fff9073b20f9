//! A target trusts nothing that arrives.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use osc_rdma::{
    ErrorClass, Hints, Memory, Target, Window,
    layout::Layout,
    reduce::{Element, Op},
};
use osc_testkit::{
    Calls, Flavor, Job, Rank, TestWindow, Watchdog,
    fuzz::{self, HEADER_LEN},
    program::seeds,
    sim::Simulation,
};

use crate::{hosts_of, refused};

/// Has rank 0 add 1 to rank 1's first word, and returns the packet that did it.
fn overhear(simulation: &Simulation, window: &TestWindow) -> osc_rdma::Result<Vec<u8>> {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    simulation.far.tamper(0, move |packet| log.lock().unwrap().push(packet.clone()));
    window.passive().lock_all(true)?;
    window.update(1, 0, Op::Sum, &[1])?;
    window.passive().unlock_all()?;
    let mut heard = heard.lock().unwrap();
    assert_eq!(heard.len(), 1);
    Ok(heard.remove(0))
}

fn deliver(simulation: &Simulation, rank: &Rank, packet: Vec<u8>) {
    simulation.far.forge(1, packet);
    rank.poll_until(|| simulation.far.counts(1).pending == 0);
}

#[test]
fn a_packet_is_dropped_if_it_repeats_or_lacks_the_secret() {
    for has_secret in [false, true] {
        let simulation = hosts_of(1);
        Job::new(&simulation, 2).configure(|_, config| config.helper_thread = false).run(|rank| {
            let window = rank.window(Flavor::Private, 1)?;
            if rank.index == 0 {
                let mut packet = overhear(&simulation, &window)?;
                deliver(&simulation, rank, packet.clone());
                // The header is the secret, and then the packet's number.
                packet[8] += 1;
                packet[3] ^= u8::from(!has_secret);
                deliver(&simulation, rank, packet[..HEADER_LEN - 1].to_vec());
                deliver(&simulation, rank, packet);
            }
            rank.barrier();
            assert!(rank.index == 0 || window.local() == [1 + u64::from(has_secret)]);
            Ok(())
        });
    }
}

#[test]
fn a_request_for_a_freed_window_touches_neither_its_memory_nor_its_successor() {
    let simulation = hosts_of(1);
    Job::new(&simulation, 2).run(|rank| {
        let freed = rank.window(Flavor::Private, 1)?;
        let stale = (rank.index == 0).then(|| overhear(&simulation, &freed)).transpose()?;
        let memory = freed.span();
        freed.free()?;
        // SAFETY: the memory lives as long as the job.
        let window = unsafe {
            Window::new(&rank.engine, &rank.world(), Memory::Given(memory), 8, Hints::default())
        }?;
        if let Some(stale) = stale {
            let mut records = Some(stale[HEADER_LEN..].to_vec());
            simulation.far.tamper(0, move |packet| {
                drop(packet.splice(HEADER_LEN..HEADER_LEN, records.take().unwrap_or_default()))
            });
            let (result, layout) = (rank.words(&[0]), Layout::of(Element::U64));
            window.passive().lock_all(true)?;
            // SAFETY: the result lives as long as the job.
            unsafe {
                window.get(result.buffer(), Target { rank: 1, displacement: 0, count: 1, layout })
            }?;
            window.passive().unlock_all()?;
            assert_eq!(result.read(), [1]);
        }
        window.close()
    });
}

#[test]
fn a_malformed_packet_fails_the_window_and_writes_nothing() {
    let simulation = hosts_of(1);
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        if rank.index == 0 {
            let mut packet = overhear(&simulation, &window)?;
            packet[8] += 1;
            packet.truncate(packet.len() - 3);
            deliver(&simulation, rank, packet);
        }
        rank.barrier();
        if rank.index == 1 {
            assert!(refused(window.active().fence(false), ErrorClass::Other).contains("malformed"));
            assert_eq!(window.local(), [1]);
        }
        Ok(())
    });
}

/// The gaps of a datatype need not be attached, so its blocks are looked up one by one.
#[test]
fn a_datatype_that_covers_attached_memory_endlessly_does_not_hang_the_target() {
    Job::new(&hosts_of(1), 2).run(|rank| {
        let window = rank.window(Flavor::Dynamic, 4)?;
        window.detach(window.span().start().wrapping_add(16))?;
        // SAFETY: the memory lives as long as the job.
        unsafe { window.attach(window.span().slice(24, 8).unwrap()) }?;
        let endless = Layout::of(Element::U64).repeat(2, 24)?.repeat(1 << 50, 0)?;
        window.active().fence(false)?;
        let target = Target { layout: &endless, ..window.target(rank.after(1), 0, 1) };
        // SAFETY: the origin lives as long as the job.
        unsafe { window.put(rank.words(&[7]).buffer(), target) }?;
        window.active().fence(false)?;
        assert_eq!(window.local(), [7, 0, 0, 0]);
        window.free()
    });
}

#[test]
fn damaged_traffic_touches_nothing_outside_the_windows() {
    for seed in seeds(1000) {
        let (mut rng, mut mask) = (Rng::with_seed(seed), [0; 800]);
        for _ in 0..rng.usize(1..6) {
            mask[rng.usize(..mask.len())] = if rng.bool() { 1 << rng.u8(..8) } else { rng.u8(..) };
        }
        println!("RSRDMA_TEST_SEED={seed}");
        fuzz::wire(&mask);
    }
}

#[test]
fn random_descriptions_are_refused_or_sound() {
    let mut accepted = 0;
    for seed in seeds(1000) {
        let _watchdog = Watchdog::start();
        let mut rng = Rng::with_seed(seed);
        for _ in 0..50 {
            let len = rng.usize(5..20);
            let mut description: Vec<u8> = (0..len).map(|_| rng.u8(..) >> rng.u8(5..8)).collect();
            // Not the element: it would seldom divide the size.
            description.push(0);
            accepted += usize::from(Layout::decode(&description).is_ok());
            fuzz::layout(&description);
        }
    }
    assert!(accepted > 0);
}
