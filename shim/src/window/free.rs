//! `MPI_Win_free`.

use std::ffi::c_int;

use rsrdma_abi::SUCCESS;

use super::{state::Window, thresholds::abandon_thresholds};
use crate::{engine, face::face, fault::contain};

/// Closes a window with its other ranks, and then has `release` drop it. After an error it stays usable.
///
/// # Safety
/// No other call may be running on the window.
pub unsafe fn free(window: *mut Window, release: impl FnOnce()) -> c_int {
    // SAFETY: here and below, the caller's promise. The record outlasts the window, so that it has all the time.
    let (recording, handle) = unsafe { ((*window).layers.recording.take(), (*window).handle) };
    let end = || {
        contain(|| {
            // SAFETY: see above.
            let window = unsafe { &*window };
            match face().is_finalizing() {
                // Finalizing frees each rank's open windows in its own order, so nothing collective may happen.
                true => engine::stop(),
                false => window.through_layers(|window| window.close())?,
            }
            abandon_thresholds(window);
            Ok(())
        })
        .map(|()| {
            _ = contain(|| {
                release();
                Ok(())
            })
        })
    };
    let ended = match &recording {
        Some(recording) => recording.free(end),
        None => end(),
    };
    // SAFETY: after an error, the window is still there.
    ended.map_or_else(
        |fault| unsafe {
            (*window).layers.recording = recording;
            fault.raise("MPI_Win_free", handle)
        },
        |()| SUCCESS,
    )
}
