//! A window's proxy: the handle for kernels, and the calls that have to wait for what the GPU has started.

use std::{ffi::c_int, sync::Mutex};

use gpu_cuda::proxy::{Backend, DeviceHandle, Proxy};
use osc_rdma::{Error, memory::DeviceError};

use super::{
    Module,
    extension::{extend, place},
    operations, serve, synchronisation,
};
use crate::{
    gpu::CUDA,
    ompi::{
        abi::{Narrow, OscModule},
        mpi::{self, Win},
    },
    process::{self, lock, settings},
};

impl Module {
    /// The proxy, which is made on first use.
    pub(super) fn proxy(&self) -> Result<&Proxy, Error> {
        static IS_MAKING: Mutex<()> = Mutex::new(());
        let _alone = self.proxy.get().is_none().then(|| lock(&IS_MAKING));
        if let Some(proxy) = self.proxy.get() {
            return Ok(proxy);
        }
        let refusal =
            |why| DeviceError(format!("the window takes no calls from a GPU, since {why}"));
        self.kinds.serves_gpu().map_err(refusal)?;
        // SAFETY: the window serves the GPU, and its module drops the proxy first and never moves.
        let proxy = unsafe { Proxy::new(&CUDA, &self.window, process::spawn_outside_mpi) }?;
        Ok(self.proxy.get_or_init(|| proxy))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_get_device_handle(
    win: Win,
    handle: Option<&mut DeviceHandle>,
) -> c_int {
    const NAME: &str = "RSRDMA_Win_get_device_handle";
    let backend = match settings().gpu_backend {
        "direct" => Backend::Direct,
        "proxy" => Backend::Proxy,
        _ => Backend::Auto,
    };
    // SAFETY: the application passes a window.
    unsafe {
        extend(win, NAME, |module| {
            module.window.check_passive(NAME)?;
            *place(handle)? = Proxy::handle(module.proxy(), &module.window, backend)?;
            Ok(())
        })
    }
}

/// Makes calls of the table `drain` or `stop` the proxy first. An error of the GPU's leaves them to be made.
macro_rules! after_proxy {
    ($calls:ident: $($mpi_name:literal $step:ident $module:ident::$name:ident($($rank:ident)?);)*) => {$({
        unsafe extern "C" fn $name($($rank: c_int,)? win: Win) -> c_int {
            // SAFETY: Open MPI passes a window of ours.
            unsafe {
                let first = serve(win, $mpi_name, |module| Ok(module.proxy.get().map_or(Ok(()), Proxy::$step)?));
                let second = $module::$name($($rank,)? win);
                if first == mpi::SUCCESS { second } else { first }
            }
        }
        $calls.$name = $name;
    })*};
}

/// Changes the calls of a window that serves the GPU. Other windows pay nothing for the proxy.
pub(super) fn wait_for_proxy(calls: &mut OscModule<Narrow>) {
    after_proxy! { calls:
        "MPI_Win_flush" drain operations::flush(rank);
        "MPI_Win_flush_all" drain operations::flush_all();
        "MPI_Win_flush_local" drain operations::flush_local(rank);
        "MPI_Win_flush_local_all" drain operations::flush_local_all();
        "MPI_Win_unlock" stop synchronisation::unlock(rank);
        "MPI_Win_unlock_all" stop synchronisation::unlock_all();
    }
}
