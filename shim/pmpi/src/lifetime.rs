//! The start and the end of MPI.

use std::{
    ffi::{OsStr, c_int},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use rsrdma_abi::{SUCCESS, loader};
use rsrdma_shim::{lock, log, process};

use crate::{export::exports, face::preloaded};

/// How many sessions are open, counting that of `MPI_Init`.
static OPEN: Mutex<usize> = Mutex::new(0);

fn begin(original: impl FnOnce() -> c_int) -> c_int {
    let face = preloaded();
    spare_children();
    let code = original();
    let mut open = lock(&OPEN);
    if code == SUCCESS {
        *open += 1;
        if *open == 1 {
            face.has_ended.store(false, Relaxed);
            process::start(true);
        }
    }
    code
}

/// The engine stops last: the program's callbacks may use windows, and peers may be using ours until MPI's barrier.
fn end(original: impl FnOnce() -> c_int) -> c_int {
    let face = preloaded();
    process::before_traffic();
    face.release();
    let code = original();
    let mut open = lock(&OPEN);
    if code == SUCCESS && *open > 0 {
        *open -= 1;
        if *open == 0 {
            face.has_ended.store(true, Relaxed);
            _ = process::finish().inspect_err(|fault| log::say(fault));
        }
    }
    code
}

/// Takes rsrdma out of `LD_PRELOAD`. This process is the rank, and what it starts is not.
fn spare_children() {
    let own = loader::file_at((spare_children as *const ()).addr()).unwrap_or_default();
    let folder = |file: &[u8]| Path::new(OsStr::from_bytes(file)).parent().map(Path::to_owned);
    let is_ours = |file: &[u8]| {
        file == own.as_bytes()
            || file.ends_with(b"/share_heap.so") && folder(file) == folder(own.as_bytes())
    };
    loader::drop_preloads(is_ours);
}

exports! {
    Init(count: usize, arguments: usize) |original| begin(|| original(count, arguments));
    Init_thread(count: usize, arguments: usize, required: c_int, provided: usize) |original|
        begin(|| original(count, arguments, required, provided));
    Finalize() |original| end(original);

    Session_init(info: usize, handler: usize, session: usize) |original| {
        preloaded().has_had_session.store(true, Relaxed);
        begin(|| original(info, handler, session))
    };
    Session_finalize(session: usize) |original| end(|| original(session));
}
