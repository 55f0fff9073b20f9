//! The thread that calls the driver for those that must not.
//!
//! A call of the driver may last until one of the application's kernels ends, and that kernel may be waiting
//! for a peer, or for the proxy. So a batch that either may be waiting for is posted to the mailbox, where a
//! waiting kernel finds it. In case none is waiting, this thread launches a kernel for each. It holds no
//! lock, so nothing depends on its getting through.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use crate::{copy_engine::CopyEngine, driver::Result, gpu::Gpu, piece::Piece};

/// How long the thread polls for the next batch, since waking it would take longer than a launch.
const LINGER: Duration = Duration::from_millis(2);
/// It ends after so long without one.
const IDLE: Duration = Duration::from_secs(1);
/// A launch that has not run after this long is taken to have no room on the GPU. One may slip in whenever
/// a block ends, so the GPU counts as full until as long after the copy engine last had to serve.
const STARVED_AFTER: Duration = Duration::from_millis(250);
/// A kernel that is waiting takes a batch within this time.
const HEAD_START: Duration = Duration::from_micros(50);
/// Between the polls of a batch that nothing can serve yet.
const NAP: Duration = Duration::from_micros(100);

/// Posts a batch and gives its number, unless another is under way.
///
/// # Safety
/// The pieces' memory must be the GPU's or pinned, and stay until the batch is over.
pub(crate) unsafe fn post(gpu: &Arc<Gpu>, pieces: &[Piece]) -> Result<Option<u64>> {
    // SAFETY: the caller's promise.
    hand(gpu, || unsafe { gpu.mailbox.post(pieces) })
}

/// Fails if the GPU is known to have, and has the thread find out for the next call.
pub(crate) fn check(gpu: &Arc<Gpu>) -> Result<()> {
    hand(gpu, || gpu.launcher.is_wanted.store(true, Relaxed))
}

fn hand<T>(gpu: &Arc<Gpu>, give: impl FnOnce() -> T) -> Result<T> {
    gpu.check()?;
    let work = || {
        let gpu = gpu.clone();
        move || _ = run(&gpu).map_err(|error| gpu.failure.set(error))
    };
    gpu.launcher.thread.hand(gpu.options.process, work, give)
}

/// It has one launch under way at a time, since those that cannot run would fill the driver's queue.
fn run(gpu: &Arc<Gpu>) -> Result<()> {
    let mut engine = None;
    let (mut launched_at, mut served_at) = (Instant::now(), None::<Instant>);
    let (mut last_number, mut posted_at) = (0, Instant::now());
    let is_wanted = &gpu.launcher.is_wanted;
    let find_work = || (is_wanted.load(Relaxed) || gpu.mailbox.pending().is_some()).then_some(());
    loop {
        gpu.check()?;
        let Some(post) = gpu.mailbox.pending() else {
            if is_wanted.swap(false, Relaxed) {
                gpu.is_idle()?;
            } else if posted_at.elapsed() < LINGER {
                thread::yield_now();
            } else if gpu.launcher.thread.await_work(IDLE, find_work).is_none() {
                return Ok(());
            }
            continue;
        };
        if last_number != post.number {
            (last_number, posted_at) = (post.number, Instant::now());
        }
        if gpu.is_idle()? && !gpu.mailbox.is_over(post.number) {
            gpu.launch_for_mailbox(post)?;
            launched_at = Instant::now();
        }
        let is_full = launched_at.max(posted_at).elapsed() > STARVED_AFTER
            || served_at.is_some_and(|at| at.elapsed() < STARVED_AFTER);
        if is_full && engine.is_none() {
            engine = Some(CopyEngine::new(gpu)?);
        }
        if let Some(engine) =
            engine.as_mut().filter(|_| is_full && posted_at.elapsed() > HEAD_START)
            && engine.serve(post)?
        {
            if served_at.replace(Instant::now()).is_none() {
                tracing::info!("the GPU is full, so its copy engines and the CPU apply operations");
            }
        } else if posted_at.elapsed() > LINGER {
            thread::sleep(NAP);
        } else {
            thread::yield_now();
        }
    }
}
