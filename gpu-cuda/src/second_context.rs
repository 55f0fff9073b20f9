//! Serves the mailbox from a context of our own, while the application's is out of reach.
//!
//! A thread in a blocking copy, or one that frees memory, keeps all others out of its context until the kernels
//! before that call have ended. One of those may be waiting for a peer, which waits for us. Another context
//! still takes launches, and reaches the same memory. It costs half a GiB of the GPU's, so it exists only
//! while it is needed.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use crate::{
    driver::{Driver, Handle, NON_BLOCKING, Result, call},
    gpu::Gpu,
    kernels::Kernels,
};

/// It is made for a batch that has waited so long, and destroyed after so long without one.
const NEEDED_AFTER: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(10);

/// Has it serve the posted batch, which has `waited` so long, if that is worth its price.
pub(crate) fn consider(gpu: &Arc<Gpu>, waited: Duration) {
    let errand = &gpu.second_context;
    if waited >= NEEDED_AFTER || errand.thread.is_running() {
        let work = || {
            let gpu = gpu.clone();
            move || run(&gpu)
        };
        // Without a thread, the batch waits as it would have.
        _ = errand.thread.hand(gpu.options.process, work, || errand.is_wanted.store(true, Relaxed));
    }
}

fn run(gpu: &Gpu) {
    let (errand, mut context) = (&gpu.second_context, None);
    let find_work = || errand.is_wanted.swap(false, Relaxed).then_some(());
    while errand.thread.await_work(IDLE, find_work).is_some() {
        if gpu.mailbox.pending().is_none() {
            continue;
        }
        let made = match &mut context {
            Some(made) => Ok(made),
            None => SecondContext::new(gpu).map(|made| context.insert(made)),
        };
        match made {
            Ok(made) => _ = made.serve(gpu).map_err(|error| gpu.failure.set(error)),
            Err(cause) => {
                tracing::info!(%cause, "cannot make a second context");
                thread::sleep(NEEDED_AFTER);
            }
        }
    }
}

/// It is current on the thread that made it, and stays with that.
struct SecondContext<'a> {
    kernels: Kernels,
    stream: Handle,
    _owner: Owner<'a>,
}

impl<'a> SecondContext<'a> {
    fn new(gpu: &'a Gpu) -> Result<Self> {
        let (driver, mut handle, mut stream) = (&gpu.driver, Handle::NULL, Handle::NULL);
        driver.allow_calls_during_captures();
        // SAFETY: it only writes its answer.
        unsafe { call!(driver, cuCtxCreate_v2(&mut handle, 0, gpu.device())) }?;
        let _owner = Owner(driver, handle);
        let kernels = Kernels::load(driver, gpu.device())?;
        // SAFETY: it only writes its answer.
        unsafe { call!(driver, cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, 0)) }?;
        tracing::info!("the GPU's context is held, so a second one applies operations");
        Ok(Self { kernels, stream, _owner })
    }

    fn serve(&self, gpu: &Gpu) -> Result<()> {
        // After a failure, the batch's memory may be gone.
        gpu.check()?;
        // SAFETY: the context of the stream and the kernels is current.
        unsafe {
            match (gpu.driver.query(self.stream)?, gpu.mailbox.pending()) {
                (true, Some(post)) => gpu.launch_for_mailbox_by(&self.kernels, self.stream, post),
                _ => Ok(()),
            }
        }
    }
}

struct Owner<'a>(&'a Driver, Handle);

impl Drop for Owner<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and nothing in it is used any more.
        unsafe { (self.0.cuCtxDestroy_v2)(self.1) };
    }
}
