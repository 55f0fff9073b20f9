//! What the watcher asks of other threads and of other ranks. Both arrive as `SIGSEGV`.

use std::{ptr, sync::atomic::Ordering::SeqCst};

use super::raw;
use crate::thread::Thread;

/// A `siginfo_t` as `sigqueue` fills it, with a mark where that has the sender.
#[repr(C)]
pub struct Request {
    signal_error_code: [i32; 4],
    mark: u64,
    /// For how many milliseconds to open all pages. Zero asks for a pause.
    pub milliseconds: u64,
    rest: [u64; 12],
}

impl Request {
    const MARK: u64 = u64::from_ne_bytes(*b"rsrdma-c");

    pub fn is_marked(&self) -> bool {
        self.mark == Self::MARK
    }

    fn new(milliseconds: u64) -> Self {
        Self {
            signal_error_code: [libc::SIGSEGV, 0, libc::SI_QUEUE, 0],
            mark: Self::MARK,
            milliseconds,
            rest: [0; _],
        }
    }
}

pub fn prepare_pauses() {
    raw::system_call(
        libc::SYS_membarrier,
        [libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED as usize],
    );
}

/// Has every other thread that runs the program's code settle before its next instruction.
pub fn pause_others() {
    let (own, mut process) = (Thread::current(), None);
    let is_running = |thread: &&Thread| {
        let is_own = own.is_some_and(|own| ptr::eq(own, *thread));
        !is_own && thread.runs_program() && !thread.watch.is_in_system_call.load(SeqCst)
    };
    for thread in Thread::all().filter(is_running) {
        let process =
            *process.get_or_insert_with(|| raw::system_call(libc::SYS_getpid, []) as usize);
        let (id, request) = (thread.watch.id.load(SeqCst) as usize, Request::new(0));
        raw::system_call(
            libc::SYS_rt_tgsigqueueinfo,
            [process, id, libc::SIGSEGV as usize, raw::address(&request)],
        );
    }
    if process.is_some() {
        // It returns once each running thread has entered the kernel, and so will find its signal.
        raw::system_call(libc::SYS_membarrier, [libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED as usize]);
    }
}

/// Asks another rank of this host to open its pages.
pub fn ask_to_open(process: usize, milliseconds: u64) {
    let request = Request::new(milliseconds);
    raw::system_call(
        libc::SYS_rt_sigqueueinfo,
        [process, libc::SIGSEGV as usize, raw::address(&request)],
    );
}
