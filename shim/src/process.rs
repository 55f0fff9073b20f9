//! What the windows of a process share: the settings and the engine.
//!
//! The engine starts with the first window and stops when Open MPI finalizes. With sessions, that can
//! happen more than once.

use std::{
    cell::Cell,
    ffi::c_int,
    hash::{BuildHasher, RandomState},
    io, ptr,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use btl_ofi::{MrMode, OfiDriver};
use btl_sm::SmDriver;
use osc_rdma::{Engine, Platform, Runtime, Statistics, btl::Driver};

use crate::{
    datatype,
    fault::{Fault, contain},
    gpu,
    heaps::{self, AllHeaps},
    log,
    memory_hooks::{FABRIC, ProcessHooks},
    ompi::{library, mpi},
    parameters::Settings,
    progress_thread, report, request, stack, window,
};

/// Set when the osc component is first registered.
pub static SETTINGS: OnceLock<Settings> = OnceLock::new();

pub fn settings() -> &'static Settings {
    SETTINGS.get_or_init(|| Settings::read(|_| None))
}

static HOST: LazyLock<u64> = LazyLock::new(btl_sm::host_id);

static ENGINE: Mutex<Option<Arc<Engine>>> = Mutex::new(None);

/// The same engine, for the hooks, which cannot afford a lock.
static HOOKED: AtomicPtr<Engine> = AtomicPtr::new(ptr::null_mut());

/// Locks state that is whole between any two statements, so that a panic cannot have spoilt it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The engine, started if need be.
pub fn engine() -> Result<Arc<Engine>, Fault> {
    let mut running = lock(&ENGINE);
    if let Some(engine) = &*running {
        return Ok(engine.clone());
    }
    if !library().add_progress_hook(progress) {
        return Err(Fault::new(mpi::ERR_NO_MEM, "Open MPI refused our progress hook"));
    }
    library().watch_finalize();
    let engine = running.insert(new_engine(settings()));
    HOOKED.store(Arc::as_ptr(engine).cast_mut(), Ordering::Release);
    Ok(engine.clone())
}

/// What the engine has done so far, if it runs.
pub fn statistics() -> Option<Statistics> {
    lock(&ENGINE).as_ref().map(|engine| engine.statistics())
}

/// Stops the engine if it runs. No other thread may be in MPI.
pub fn stop() {
    let Some(engine) = lock(&ENGINE).take() else { return };
    library().remove_progress_hook(progress);
    HOOKED.store(ptr::null_mut(), Ordering::Release);
    if settings().report {
        log::say(report::summary(&engine.statistics(), settings()));
    }
    engine.shutdown();
    gpu::stop();
    datatype::forget_all();
}

extern "C" fn progress() -> c_int {
    // SAFETY: `ENGINE` keeps it alive until `stop`, which no other call overlaps.
    let Some(engine) = (unsafe { HOOKED.load(Ordering::Acquire).as_ref() }) else { return 0 };
    let events = contain(|| {
        Ok(engine.progress() + request::complete_finished(engine) + window::complete_thresholds())
    });
    events.map_or(0, |events| events.min(1 << 16) as c_int)
}

/// Precedes each message and collective of the program, by which another rank could learn of its operations.
#[inline]
pub fn before_traffic() {
    #[cold]
    #[inline(never)]
    fn complete(engine: &Engine) {
        _ = contain(|| {
            engine.complete_unflushed();
            Ok(())
        });
    }
    // SAFETY: as in `progress`.
    if let Some(engine) = unsafe { HOOKED.load(Ordering::Acquire).as_ref() }
        && engine.may_have_unflushed()
    {
        complete(engine);
    }
}

/// Learns, during `MPI_Init`, what cannot be found out once the application has used up its descriptors.
pub fn prepare() {
    LazyLock::force(&HOST);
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
        runtime: Arc::new(OpenMpi),
        host: *HOST,
        id: random.hash_one("id"),
        secret: random.hash_one("secret"),
    };
    let config = osc_rdma::Config {
        helper_thread: settings.helper_thread,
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
        library_directory: library().file().and_then(|file| Some(file.parent()?.into())),
        memory_hooks: Some(&ProcessHooks::<FABRIC>),
        ..Default::default()
    }
}

thread_local! {
    static IS_OUTSIDE_MPI: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread that may wait in the engine, but must not enter Open MPI, whatever the thread level.
pub fn spawn_outside_mpi(work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    progress_thread::spawn(Box::new(|| {
        IS_OUTSIDE_MPI.set(true);
        work();
    }))
}

struct OpenMpi;

impl Runtime for OpenMpi {
    fn progress(&self) {
        if !IS_OUTSIDE_MPI.get() {
            library().progress();
        }
    }

    fn watch_traffic(&self) {
        library().watch_collectives();
    }

    fn is_threaded(&self) -> bool {
        library().uses_threads()
    }

    fn spawn_progress_thread(&self, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
        progress_thread::spawn(work)
    }

    fn describe_call(&self, label: usize) -> Option<String> {
        if IS_OUTSIDE_MPI.get() {
            return None;
        }
        let call = stack::mpi_call().unwrap_or_else(|| "a call".into());
        // SAFETY: the label is the window that this thread waits in.
        let name = unsafe { window::name_of(mpi::Win(ptr::with_exposed_provenance_mut(label))) };
        Some(if name.is_empty() {
            format!("{call} on a window with no name")
        } else {
            format!("{call} on the window {name:?}")
        })
    }

    fn warn(&self, message: &str) {
        log::say(message);
    }
}
