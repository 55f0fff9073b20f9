//! A window's proxy: the handle for kernels, and the calls that have to wait for what the GPU has started.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use gpu_cuda::proxy::{Backend, DeviceHandle, Proxy};
use osc_rdma::{Error, memory::DeviceError};

use super::{
    Module,
    extension::{extend, place},
    module, operations, serve, synchronisation,
};
use crate::{
    gpu::CUDA,
    ompi::{
        abi::{Narrow, OscModule},
        mpi::{self, Win},
    },
    process::{lock, settings},
};

/// A window's proxy, once it has one.
#[derive(Default)]
pub(super) struct ProxySlot {
    is_filled: AtomicBool,
    proxy: Mutex<Option<Arc<Proxy>>>,
}

impl ProxySlot {
    #[inline(always)]
    fn is_filled(&self) -> bool {
        self.is_filled.load(Acquire)
    }

    #[inline]
    pub(super) fn get(&self) -> Option<Arc<Proxy>> {
        if self.is_filled() { lock(&self.proxy).clone() } else { None }
    }
}

impl Module {
    /// The proxy, which is made on first use. A window of host memory gets a new one after a reset of the GPU.
    pub(super) fn proxy(&self) -> Result<Arc<Proxy>, Error> {
        static IS_MAKING: Mutex<()> = Mutex::new(());
        let current =
            || self.proxy.get().filter(|proxy| self.window.has_device_memory() || proxy.is_alive());
        if let Some(proxy) = current() {
            return Ok(proxy);
        }
        let _alone = lock(&IS_MAKING);
        if let Some(proxy) = current() {
            return Ok(proxy);
        }
        let refusal =
            |why| DeviceError(format!("the window takes no calls from a GPU, since {why}"));
        self.kinds.serves_gpu().map_err(refusal)?;
        let backend = match settings().gpu_backend {
            "direct" => Backend::Direct,
            "proxy" => Backend::Proxy,
            _ => Backend::Auto,
        };
        // SAFETY: the window serves the GPU, and its module drops the proxy first and never moves.
        let proxy = Arc::new(unsafe { Proxy::new(&CUDA, &self.window, backend) }?);
        let _dead = lock(&self.proxy.proxy).replace(proxy.clone());
        self.proxy.is_filled.store(true, Release);
        Ok(proxy)
    }

    /// Readies a new window's GPU memory for other ranks' streams. It is collective.
    pub(super) fn prepare_for_streams(&self) -> Result<(), Error> {
        if !self.window.has_device_memory() {
            return Ok(());
        }
        let (own, _) = self.window.rank_and_size();
        if self.window.neighbours() > 1 && self.window.device_memory(own).is_some() {
            // The others then go through their proxies, and this rank's own first use fails again.
            _ = self.proxy().inspect_err(|cause| tracing::info!(%cause, "cannot make the proxy"));
        }
        self.window.await_ranks()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_get_device_handle(
    win: Win,
    handle: Option<&mut DeviceHandle>,
) -> c_int {
    const NAME: &str = "RSRDMA_Win_get_device_handle";
    // SAFETY: the application passes a window.
    unsafe {
        extend(win, NAME, |module| {
            module.window.check_passive(NAME)?;
            let made = module.proxy().and_then(|proxy| proxy.handle());
            module.window.await_ranks()?;
            *place(handle)? = made?;
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_flush_all_on_stream(win: Win, stream: *mut c_void) -> c_int {
    const NAME: &str = "RSRDMA_Win_flush_all_on_stream";
    // SAFETY: the application passes a window, and a stream of its own.
    unsafe {
        extend(win, NAME, |module| {
            module.window.check_passive(NAME)?;
            Ok(module.proxy()?.enqueue_flush(stream)?)
        })
    }
}

/// Makes calls of the table take a step of the proxy first. An error of the GPU's leaves them to be made.
macro_rules! after_proxy {
    ($calls:ident: $($mpi_name:literal $step:ident $module:ident::$name:ident($($rank:ident)?);)*) => {$({
        #[inline(never)]
        unsafe extern "C" fn with_proxy($($rank: c_int,)? win: Win) -> c_int {
            // SAFETY: Open MPI passes a window of ours.
            unsafe {
                let first = serve(win, $mpi_name, |module| Ok(module.proxy.get().map_or(Ok(()), |proxy| proxy.$step())?));
                let second = $module::$name($($rank,)? win);
                if first == mpi::SUCCESS { second } else { first }
            }
        }

        unsafe extern "C" fn $name($($rank: c_int,)? win: Win) -> c_int {
            // SAFETY: Open MPI passes a window of ours.
            unsafe {
                match module(win).proxy.is_filled() {
                    false => $module::$name($($rank,)? win),
                    true => with_proxy($($rank,)? win),
                }
            }
        }
        $calls.$name = $name;
    })*};
}

/// Changes the calls of a window that serves the GPU. Until it has a proxy, each takes one load more.
pub(super) fn wait_for_proxy(calls: &mut OscModule<Narrow>) {
    after_proxy! { calls:
        "MPI_Win_flush" drain operations::flush(rank);
        "MPI_Win_flush_all" drain operations::flush_all();
        "MPI_Win_flush_local" drain operations::flush_local(rank);
        "MPI_Win_flush_local_all" drain operations::flush_local_all();
        "MPI_Win_unlock" end_epoch synchronisation::unlock(rank);
        "MPI_Win_unlock_all" end_epoch synchronisation::unlock_all();
    }
}
