//! How a window reaches its ranks.

use std::{
    ffi::{CString, c_char, c_int},
    ptr,
    sync::Mutex,
};

use osc_rdma::Window;
use rsrdma_abi::Win;

use super::entry::ours;
use crate::{calls::peer, fault::contain, mutex::lock};

/// What `describe` says of a window of ours, as a C string that stays for good. Otherwise null.
unsafe fn text_of<T: AsRef<str>>(
    win: Win,
    describe: impl FnOnce(&Window) -> Option<T>,
) -> *const c_char {
    static TEXTS: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let intern = || {
        // SAFETY: the application passes a window.
        let text = describe(&unsafe { ours(win) }?.engine)?;
        let mut texts = lock(&TEXTS);
        if let Some(kept) = texts.iter().find(|kept| kept.as_bytes() == text.as_ref().as_bytes()) {
            return Some(kept.as_ptr());
        }
        texts.push(CString::new(text.as_ref()).ok()?);
        Some(texts.last()?.as_ptr())
    };
    contain(|| Ok(intern())).ok().flatten().unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_win_path(win: Win, rank: c_int) -> *const c_char {
    // SAFETY: the application passes a window.
    unsafe { text_of(win, |window| window.path(peer(rank)).ok()) }
}

/// For `rsrdma info`. It is not in the header.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_win_protocols(win: Win, rank: c_int) -> *const c_char {
    // SAFETY: the application passes a window.
    unsafe { text_of(win, |window| window.protocols(peer(rank)).ok()) }
}
