//! The functions of `include/rsrdma.h` that need only a window's proxy.

use std::ffi::{c_int, c_void};

use gpu_cuda::proxy::DeviceHandle;
use rsrdma_abi::Win;

use super::entry::serve_other;
use crate::calls::answer_at;

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_get_device_handle(
    win: Win,
    handle: Option<&mut DeviceHandle>,
) -> c_int {
    const NAME: &str = "RSRDMA_Win_get_device_handle";
    // SAFETY: the application passes a window.
    unsafe {
        serve_other(win, NAME, false, |window| {
            window.engine.check_passive(NAME)?;
            let made = window.proxy().and_then(|proxy| proxy.handle());
            window.engine.await_ranks()?;
            *answer_at(handle)? = made?;
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_flush_all_on_stream(win: Win, stream: *mut c_void) -> c_int {
    const NAME: &str = "RSRDMA_Win_flush_all_on_stream";
    // SAFETY: the application passes a window, and a stream of its own.
    unsafe {
        serve_other(win, NAME, false, |window| {
            window.engine.check_passive(NAME)?;
            Ok(window.proxy()?.enqueue_flush(stream)?)
        })
    }
}
