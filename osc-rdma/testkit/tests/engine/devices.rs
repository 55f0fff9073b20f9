//! Memory that the CPU may not touch. The random programs run on it too, in `conformance.rs`.

use std::{env, os::unix::process::ExitStatusExt};

use osc_rdma::{ErrorClass, LockKind, Target, layout::Buffer, reduce::Op};
use osc_testkit::{Calls, Flavor, Job, program::seeds};

use crate::{each_seeded_path, hosts_of, refused};

/// Without this, the other tests would pass on an engine that takes device memory for the host's.
#[test]
fn a_touch_by_the_cpu_ends_the_test() {
    const TOUCHES: &str = "RSRDMA_TEST_TOUCHES_DEVICE";
    if env::var_os(TOUCHES).is_some() {
        return Job::new(&hosts_of(1), 1).devices(1).run(|rank| {
            let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: the address is mapped, so the read can only succeed or raise a signal.
            unsafe {
                libc::setrlimit(libc::RLIMIT_CORE, &no_core);
                rank.lend(&[1], true).start().read_volatile();
            }
            Ok(())
        });
    }
    let again = osc_testkit::this_test_alone().env(TOUCHES, "1").output().unwrap();
    assert_eq!(again.status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn a_notification_waits_for_the_device() {
    for (seed, simulation) in seeds(10).flat_map(each_seeded_path) {
        Job::new(&simulation, 2).devices(0b10).run_seeded(seed, |rank| {
            let window = rank.window([Flavor::Private, Flavor::Device][rank.index], 300)?;
            window.passive().lock_all(false)?;
            if rank.index == 0 {
                // SAFETY: the origin lives as long as the job.
                unsafe {
                    window.put_notify(rank.words(&[7; 300]).buffer(), window.target(1, 0, 300), 0)
                }?;
            } else {
                window.counters().wait(0, |count| count > 0)?;
                assert!(window.local() == [7; 300], "RSRDMA_TEST_SEED={seed}");
            }
            window.passive().unlock_all()?;
            window.free()
        });
    }
}

/// Each reply has to reach its own result buffer, though those for host memory are ready first.
#[test]
fn a_dynamic_window_may_hold_both_kinds_of_memory() {
    for (seed, simulation) in seeds(10).flat_map(each_seeded_path) {
        Job::new(&simulation, 1).devices(1).run_seeded(seed, |rank| {
            let (window, on_device) =
                (rank.window(Flavor::Dynamic, 1)?, rank.lend(&100u64.to_ne_bytes(), true));
            // SAFETY: the memory lives as long as the job.
            unsafe { window.attach(on_device) }?;
            let host = window.target(0, 0, 1);
            let device =
                Target { displacement: on_device.start().expose_provenance() as isize, ..host };
            window.passive().lock_all(false)?;
            let results = [device, host, host, device, host].map(|target| {
                let result = rank.words(&[u64::MAX]);
                // SAFETY: as above.
                unsafe {
                    window.get_accumulate(
                        rank.words(&[1]).buffer(),
                        result.buffer(),
                        target,
                        Op::Sum,
                    )
                }
                .unwrap();
                result
            });
            window.passive().unlock_all()?;
            assert_eq!(results.map(|result| result.read()[0]), [100, 0, 1, 101, 2]);
            window.free()
        });
    }
}

#[test]
fn a_failure_of_either_device_is_reported_and_the_window_goes_on() {
    for (seed, simulation) in seeds(4).flat_map(each_seeded_path) {
        Job::new(&simulation, 2).devices(0b11).run_seeded(seed, |rank| {
            rank.device.as_ref().unwrap().set_sharing(false);
            let window = rank.window(Flavor::Device, 1)?;
            let origin = Buffer {
                base: rank.lend(&5u64.to_ne_bytes(), true).start(),
                ..rank.words(&[0]).buffer()
            };
            let add = || {
                window.passive().lock(1, LockKind::Exclusive, false)?;
                // SAFETY: the origin lives as long as the job.
                let issued = unsafe { window.accumulate(origin, window.target(1, 0, 1), Op::Sum) };
                issued.and(window.passive().unlock(1))
            };
            for (failing, cause) in [(0, "simulated device fault"), (1, "target 1: its device")] {
                rank.device.as_ref().unwrap().set_failing(rank.index == failing);
                rank.barrier();
                if rank.index == 0 {
                    let message = refused(add(), ErrorClass::Other);
                    assert!(message.contains(cause), "{message}");
                }
                rank.barrier();
            }
            rank.device.as_ref().unwrap().set_failing(false);
            rank.barrier();
            add()?;
            rank.barrier();
            assert_eq!(window.local(), [10 * rank.index as u64]);
            window.free()
        });
    }
}

#[test]
fn after_a_reset_a_device_window_refuses_and_a_host_window_takes_new_buffers() {
    for (seed, simulation) in seeds(4).flat_map(each_seeded_path) {
        Job::new(&simulation, 2).devices(0b11).run_seeded(seed, |rank| {
            let [on_host, on_device] =
                [rank.window(Flavor::Private, 1)?, rank.window(Flavor::Device, 1)?];
            let add_to_the_other = |index: usize| {
                let (window, other) = ([&on_host, &on_device][index], 1 - rank.index);
                let base = rank.lend(&5u64.to_ne_bytes(), true).start();
                let origin = Buffer { base, ..rank.words(&[0]).buffer() };
                window.passive().lock(other, LockKind::Exclusive, false)?;
                // SAFETY: the origin lives as long as the job.
                let issued =
                    unsafe { window.accumulate(origin, window.target(other, 0, 1), Op::Sum) };
                issued.and(window.passive().unlock(other))
            };
            (0..2).try_for_each(add_to_the_other)?;
            rank.barrier();
            rank.device.as_ref().unwrap().reset();
            rank.barrier();
            add_to_the_other(0)?;
            assert!(refused(add_to_the_other(1), ErrorClass::Other).contains("has been reset"));
            rank.barrier();
            assert_eq!((on_host.local(), on_device.local()), (vec![10], vec![5]));
            on_host.free()?;
            on_device.free()
        });
    }
}
