//! When rank 1 goes astray, the job ends and says why.

use rsrdma::{Result, Threading, mpi::traits::*};

use crate::{Ranks, job, start};

#[track_caller]
fn aborts(reason: &str, body: impl FnOnce(&Ranks) -> Result<()>) {
    let outcome =
        job(|on_engine| body(&Ranks::new(&*start(Threading::Single)?, on_engine))).fails();
    assert!(outcome.stderr.contains(&format!("{reason}; aborting the job")), "{outcome}");
    assert_eq!(outcome.status.and_then(|status| status.code()), Some(101), "{outcome}");
}

#[test]
fn a_panic_before_any_window() {
    aborts("rank 1: panicked while MPI was running", |ranks| {
        assert_ne!(ranks.me, 1);
        ranks.allocate::<u8>(1).map(drop)
    });
}

#[test]
fn a_panic_under_a_lock() {
    aborts("rank 1: panicked with a window open", |ranks| {
        ranks.allocate::<u8>(1)?.lock_all(|_| {
            assert_ne!(ranks.me, 1);
            ranks.world.barrier();
            Ok(())
        })
    });
}

#[test]
fn a_panic_in_a_fence() {
    aborts("rank 1: panicked in a fence epoch", |ranks| {
        ranks
            .allocate::<u8>(1)?
            .fence(|epoch| epoch.put(&[1, 2][..1 + 2 * ranks.me as usize], 1, 0))
    });
}

#[test]
fn a_panic_in_pscw() {
    aborts("rank 1: panicked in a PSCW epoch", |ranks| {
        ranks.allocate::<u8>(1)?.pscw(&[ranks.left], &[ranks.right], |_| {
            assert_ne!(ranks.me, 1);
            Ok(())
        })
    });
}

#[test]
fn a_panic_in_a_frozen_window() {
    aborts("rank 1: panicked in a frozen window", |ranks| {
        ranks.served(ranks.builder().allocate_shared::<u8>(1)?).freeze(|_| assert_ne!(ranks.me, 1));
        Ok(())
    });
}

#[test]
fn freeing_what_another_rank_freezes() {
    aborts(" the window", |ranks| {
        let mut window = ranks.served(ranks.builder().allocate_shared::<u8>(1)?);
        if ranks.me == 0 {
            window.freeze(|_| std::process::exit(0));
        }
        Ok(())
    });
}

#[test]
fn smuggling_a_window_out_of_its_scope() {
    aborts("a window over borrowed memory was moved out of its scope", |ranks| {
        let other = ranks.served(ranks.builder().create(vec![0])?);
        ranks.builder().create_scoped(&mut [0], |window| {
            std::mem::forget(std::mem::replace(window, other));
            Ok(())
        })
    });
}

/// The ranks wait for each other for ever, as they would in C, but the error is not lost.
#[test]
fn returning_an_error_alone_is_reported() {
    let job = job(|on_engine| {
        let mpi = start(Threading::Single)?;
        let ranks = Ranks::new(&mpi, on_engine);
        let mut window = ranks.allocate::<u8>(1)?;
        window.lock_all(|epoch| epoch.put(&1, 0, ranks.me as usize))?;
        loop {
            // Serves rank 1 without taking a core.
            ranks.world.any_process().immediate_probe();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    let job = job.wrapper(["sh", "-c", r#"exec "$0" "$@" 2>&1"#]);
    drop(
        job.start()
            .await_output("had the error: 1 elements from index 1 do not fit the 1 at rank 0"),
    );
}
