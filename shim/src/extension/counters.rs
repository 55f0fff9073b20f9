//! The calls of `include/rsrdma.h` on a rank's own notification counters.

use std::ffi::{c_int, c_void};

use gpu_cuda::proxy::{Proxy, Threshold};
use rsrdma_abi::{Request, Win};

use super::entry::{hand_out, serve_other};
use crate::{
    calls::{answer_at, peer},
    fault::Fault,
};

#[inline]
pub(super) fn index(counter: c_int) -> Result<usize, Fault> {
    let negative = |_| Fault::new(|mpi| mpi.err_arg, format_args!("there is no counter {counter}"));
    counter.try_into().map_err(negative)
}

/// Defines functions of the header, each with whether it awaits peers. Each body has its window, and may use `?`.
macro_rules! extensions {
    ($($awaits_peers:literal $header_name:literal $name:ident($win:ident $(, $argument:ident: $type:ty)*) |$window:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($win: Win $(, $argument: $type)*) -> c_int {
            // SAFETY: the application passes a window, and any stream is its own.
            unsafe {
                serve_other($win, $header_name, $awaits_peers, |$window| {
                    $body;
                    Ok(())
                })
            }
        }
    )*};
}

extensions! {
    false "RSRDMA_Notify_read" rsrdma_notify_read(win, counter: c_int, value: Option<&mut u64>) |window|
        *answer_at(value)? = window.read_counter(index(counter)?)?;

    true "RSRDMA_Notify_wait" rsrdma_notify_wait(win, counter: c_int, at_least: u64, value: Option<&mut u64>) |window| {
        let (index, counters) = (index(counter)?, window.engine.counters());
        counters.wait(index, |count| window.has_reached(index, count, at_least))?;
        if let Some(value) = value {
            *value = if window.layers.proxy().is_some() { window.read_counter(index)? } else { counters.peek(index)? };
        }
    };

    false "RSRDMA_Win_reset_notify_value" rsrdma_notify_reset(win, counter: c_int, value: Option<&mut u64>) |window| {
        let (index, value) = (index(counter)?, answer_at(value)?);
        *value = match window.layers.proxy() {
            Some(proxy) => proxy.reset(index)?,
            None => window.engine.counters().replace(index, 0)?,
        };
    };

    false "RSRDMA_Win_notify_threshold" rsrdma_notify_threshold(win, counter: c_int, at_least: u64, request: *mut Request) |window|
        hand_out(request, || window.watch_counter(index(counter)?, at_least))?;

    false "RSRDMA_Notify_wait_on_stream" rsrdma_notify_wait_on_stream(win, counter: c_int, at_least: u64, stream: *mut c_void) |window| {
        window.engine.check_passive("RSRDMA_Notify_wait_on_stream")?;
        window.proxy()?.enqueue_wait(stream, index(counter)?, Threshold::AtLeast(at_least))?;
    };

    false "RSRDMA_Notify_wait_next_on_stream" rsrdma_notify_wait_next_on_stream(win, counter: c_int, count: u64, stream: *mut c_void) |window| {
        window.engine.check_passive("RSRDMA_Notify_wait_next_on_stream")?;
        window.proxy()?.enqueue_wait(stream, index(counter)?, Threshold::Further(count))?;
    };

    false "RSRDMA_Win_set_num_notify" rsrdma_set_counters(win, number: c_int) |window| {
        let negative = |_| Fault::new(|mpi| mpi.err_arg, format_args!("a rank cannot have {number} counters"));
        Proxy::set_counters(window.layers.proxy().as_deref(), &window.engine, number.try_into().map_err(negative)?)?;
    };

    false "RSRDMA_Win_get_num_notify" rsrdma_get_counters(win, rank: c_int, number: Option<&mut c_int>) |window|
        *answer_at(number)? = window.engine.counters().number(peer(rank))? as c_int;
}
