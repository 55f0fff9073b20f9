//! The engine of this process.
//!
//! It starts with the first window and stops when MPI finalizes. With sessions, that can happen more than once.

use std::{
    hash::{BuildHasher, RandomState},
    ptr,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicPtr, Ordering},
    },
    time::Duration,
};

use btl_ofi::{MrMode, OfiDriver};
use btl_sm::SmDriver;
use osc_rdma::{Engine, Platform, Statistics, btl::Driver};

use crate::{
    datatype,
    face::{face, library},
    fault::Fault,
    gpu,
    heaps::{self, AllHeaps},
    log,
    memory_hooks::{FABRIC, ProcessHooks},
    mutex::lock,
    parameters::{Settings, settings},
    report,
    runtime::Mpi,
};

pub static HOST: LazyLock<u64> = LazyLock::new(btl_sm::host_id);

static ENGINE: Mutex<Option<Arc<Engine>>> = Mutex::new(None);

/// The same engine, for the hooks, which cannot afford a lock.
static HOOKED: AtomicPtr<Engine> = AtomicPtr::new(ptr::null_mut());

/// The engine, started if need be.
pub fn start() -> Result<Arc<Engine>, Fault> {
    let mut running = lock(&ENGINE);
    if let Some(engine) = &*running {
        return Ok(engine.clone());
    }
    if !face().start_polling() {
        return Err(Fault::new(|mpi| mpi.err_no_mem, "MPI refused our progress hook"));
    }
    let engine = running.insert(new_engine(settings()));
    HOOKED.store(Arc::as_ptr(engine).cast_mut(), Ordering::Release);
    Ok(engine.clone())
}

/// The engine, if it runs.
///
/// # Safety
/// The result must be used only within one MPI call, which [`stop`] cannot overlap.
#[inline]
pub unsafe fn running<'a>() -> Option<&'a Engine> {
    // SAFETY: `ENGINE` keeps it alive until `stop`.
    unsafe { HOOKED.load(Ordering::Acquire).as_ref() }
}

/// What the engine has done so far, if it runs.
pub fn statistics() -> Option<Statistics> {
    lock(&ENGINE).as_ref().map(|engine| engine.statistics())
}

/// Stops the engine if it runs. No other thread may be in MPI.
pub fn stop() {
    let Some(engine) = lock(&ENGINE).take() else { return };
    face().stop_polling();
    HOOKED.store(ptr::null_mut(), Ordering::Release);
    if settings().report {
        log::say(report::summary(&engine.statistics(), settings()));
    }
    engine.shutdown();
    gpu::stop();
    datatype::forget_all();
}

fn new_engine(settings: &Settings) -> Arc<Engine> {
    let driver = |name: &&str| -> Box<dyn Driver> {
        match *name {
            "sm" => Box::new(SmDriver::new(
                heaps::WINDOWS.clone(),
                btl_sm::Config { cma: settings.sm_cma },
            )),
            "ofi" => Box::new(OfiDriver::new(ofi_config(settings))),
            _ => unreachable!("the parameter takes no other name"),
        }
    };
    // Its keys come from the kernel's generator.
    let random = RandomState::new();
    let platform = Platform {
        drivers: settings.btls.iter().map(driver).collect(),
        shared_memory: Some(Arc::new(AllHeaps)),
        device: Some(gpu::CUDA.clone()),
        runtime: Arc::new(Mpi),
        host: *HOST,
        id: random.hash_one("id"),
        secret: random.hash_one("secret"),
    };
    let config = osc_rdma::Config {
        helper_thread: settings.helper_thread || !face().polls_in_every_wait(),
        workers: settings.workers,
        lenient: settings.lenient,
        stall_after: Duration::from_secs(settings.stall_seconds as u64),
        stall_is_error: settings.stall_is_error,
        rdma_sizes: settings.rdma_sizes(),
        agreed: settings.agreed(),
        ..Default::default()
    };
    Engine::new(platform, config)
}

pub fn ofi_config(settings: &Settings) -> btl_ofi::Config {
    btl_ofi::Config {
        provider_include: settings.ofi_provider_include.clone(),
        provider_exclude: settings.ofi_provider_exclude.clone(),
        interface: Some(settings.ofi_interface.join(",")).filter(|list| !list.is_empty()),
        tcp_include: settings.ofi_tcp_if_include.clone(),
        tcp_exclude: settings.ofi_tcp_if_exclude.clone(),
        rails: settings.ofi_rails,
        mr_mode: if settings.ofi_mr_mode == "basic" { MrMode::Basic } else { MrMode::Auto },
        queue_size: Some(settings.ofi_queue_size).filter(|&size| size > 0),
        offload: (settings.ofi_offload != "auto").then_some(settings.ofi_offload == "on"),
        gpu_direct: gpu::gpu_direct(settings),
        caches_device_buffers: settings.gpu_direct_reuse,
        has_gpu_driver: || gpu::CUDA.has_driver(),
        gpu: || gpu::CUDA.pci_address(),
        library_directory: library().file.parent().map(Into::into),
        memory_hooks: Some(&ProcessHooks::<FABRIC>),
        ..Default::default()
    }
}
