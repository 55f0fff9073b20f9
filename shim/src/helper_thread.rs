//! Starts the thread that serves peers while the application computes.

use std::{
    io,
    thread::{Builder, JoinHandle},
};

use nix::sys::signal::{SigSet, SigmaskHow};

/// Enough for libfabric's providers. Only the pages that are touched cost memory.
const STACK_BYTES: usize = 512 << 10;

/// The least that Linux grants. From 6.12 on, a waking thread preempts one with a longer slice.
const SLICE_NANOSECONDS: u64 = 100_000;

/// How late a timed sleep may end. The default is 50 microseconds.
const TIMER_SLACK_NANOSECONDS: libc::c_ulong = 1_000;

/// Runs `work` on a thread that takes none of the application's signals.
pub fn spawn(work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    // A thread inherits its mask, so it is never open to a signal, not even as it starts.
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = Builder::new().name("rsrdma-helper".into()).stack_size(STACK_BYTES).spawn(|| {
        ask_for_prompt_wakeups();
        work();
    });
    before.thread_set_mask()?;
    thread
}

/// The helper often shares a core with a thread that computes. A refusal only costs latency.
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
    fn only_the_helper_blocks_signals() {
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
        assert_eq!(status("SigBlk:"), before);
    }
}
