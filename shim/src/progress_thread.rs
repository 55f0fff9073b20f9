//! Starts the progress thread, which serves peers while the application computes.

use std::{
    io, ptr,
    thread::{Builder, JoinHandle},
};

use btl_ofi::with_asynchronous_signals_blocked;
use rsrdma_abi::loader;

/// Enough for libfabric's providers and a signal handler. Only the pages that are touched cost memory.
const FRAME_BYTES: usize = 1 << 20;

/// The least that Linux grants. From 6.12 on, a waking thread preempts one with a longer slice.
const SLICE_NANOSECONDS: u64 = 100_000;

/// How late a timed sleep may end. The default is 50 microseconds.
const TIMER_SLACK_NANOSECONDS: libc::c_ulong = 1_000;

/// Runs `work` on a thread that takes no signals but those of its own faults.
pub fn spawn(work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    let stack_bytes = FRAME_BYTES + thread_local_bytes() + signal_stack_bytes();
    with_asynchronous_signals_blocked(|| {
        Builder::new().name("rsrdma-helper".into()).stack_size(stack_bytes).spawn(|| {
            ask_for_prompt_wakeups();
            work();
        })
    })
}

/// glibc takes a thread's copy of the program's thread-local data out of that thread's stack.
fn thread_local_bytes() -> usize {
    let mut total = 0;
    loader::find_map::<()>(|object| {
        total += object.thread_local_bytes();
        None
    });
    total
}

/// The size of the calling thread's alternate signal stack. A new thread inherits none, so a handler
/// that needs that much room has to find it on the thread's own stack.
fn signal_stack_bytes() -> usize {
    let mut current = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: 0, ss_size: 0 };
    // SAFETY: without a new stack, the call only fills in `current`.
    unsafe { libc::sigaltstack(ptr::null(), &mut current) };
    current.ss_size
}

/// The progress thread often shares a core with a thread that computes. A refusal only costs latency.
fn ask_for_prompt_wakeups() {
    const THIS_THREAD: libc::c_long = 0;
    const NO_FLAGS: libc::c_long = 0;
    // SAFETY: zeros are a valid `sched_attr`, and the kernel is told its size.
    unsafe {
        let mut policy: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&policy);
        if libc::syscall(libc::SYS_sched_getattr, THIS_THREAD, &raw mut policy, size, NO_FLAGS) == 0
        {
            policy.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, THIS_THREAD, &raw const policy, NO_FLAGS);
        }
        libc::prctl(libc::PR_SET_TIMERSLACK, TIMER_SLACK_NANOSECONDS);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::mpsc};

    fn status(field: &str) -> String {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().into()
    }

    #[test]
    fn only_the_progress_thread_blocks_signals_and_only_asynchronous_ones() {
        let _watchdog = osc_testkit::Watchdog::start();
        let before = status("SigBlk:");
        let (sender, receiver) = mpsc::channel();
        let work = move || sender.send((status("Name:"), status("SigBlk:"))).unwrap();
        super::spawn(Box::new(work)).unwrap().join().unwrap();
        let (name, blocked) = receiver.recv().unwrap();
        let blocked = u64::from_str_radix(&blocked, 16).unwrap();
        assert_eq!(name, "rsrdma-helper");
        for signal in [libc::SIGINT, libc::SIGALRM, libc::SIGCHLD, libc::SIGPROF, libc::SIGRTMAX()]
        {
            assert_eq!(blocked >> (signal - 1) & 1, 1, "signal {signal}");
        }
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS] {
            assert_eq!(blocked >> (signal - 1) & 1, 0, "signal {signal}");
        }
        assert_eq!(status("SigBlk:"), before);
    }
}
