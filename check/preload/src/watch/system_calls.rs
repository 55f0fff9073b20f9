//! Makes each thread's system calls for it, since the kernel fails on a closed page and raises no fault.
//!
//! Linux's syscall user dispatch turns them into `SIGSYS`. Most are simply tried, and tried again with all pages open
//! after `EFAULT`. Those that could have had half their effect by then get their pages opened first.

#![allow(non_upper_case_globals, reason = "these are the kernel's names")]

use std::{
    ffi::{c_int, c_long},
    iter,
    ops::Range,
    sync::{OnceLock, atomic::Ordering::SeqCst},
};

use libc::*;

use super::signals::{self, read};
use crate::{
    frames,
    pages::{
        self,
        dispatch::{is_diverting, set_diverting},
        raw, requests,
    },
    rank, sites,
    thread::Thread,
};

const SYS_USER_DISPATCH: c_int = 2;
const FAULT: isize = -EFAULT as isize;
const ALL: Range<usize> = 0..usize::MAX;

type Arguments = [usize; 6];

static NEIGHBOURS: OnceLock<Vec<i32>> = OnceLock::new();

/// Names the processes of this host that are ranks of the job, and so take requests.
pub fn set_neighbours(processes: Vec<i32>) {
    NEIGHBOURS.get_or_init(|| processes);
}

/// Returns whether the signal was ours.
pub fn handle(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    if info.si_code != SYS_USER_DISPATCH {
        return false;
    }
    let registers = &mut context.uc_mcontext.gregs;
    let number = registers[REG_RAX as usize];
    let arguments = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9]
        .map(|register| registers[register as usize] as usize);
    let ([a, b, c, ..], back) = (arguments, &mut registers[REG_RIP as usize]);
    // The record is gone before a thread's last calls.
    static ENDING: OnceLock<Thread> = OnceLock::new();
    let thread = Thread::current().unwrap_or_else(|| ENDING.get_or_init(Thread::default));
    let shares_memory =
        number == SYS_vfork || number == SYS_clone && (a & CLONE_VM as usize != 0 || b != 0);
    if number == SYS_rt_sigreturn {
        *back = raw::signal_return() as i64;
    } else if shares_memory && let Some(detour) = raw::detour(*back as usize) {
        if number == SYS_vfork || a & CLONE_THREAD as usize == 0 {
            // The child has no handlers. The parent's next system call ends this.
            pages::pin(thread, iter::once(ALL));
        }
        *back = detour as i64;
    } else {
        let instruction = *back as usize;
        let was_in_call = thread.watch.is_in_system_call.swap(true, SeqCst);
        // SAFETY: these are the program's arguments for those calls.
        let answer = unsafe {
            match number {
                SYS_rt_sigaction => signals::sigaction(a as c_int as usize, b, c),
                SYS_rt_sigprocmask => signals::sigprocmask(a as c_int, b, c, context),
                SYS_sigaltstack => signals::sigaltstack(thread, a, b),
                // The C library then uses `clone`, whose arguments are in registers.
                SYS_clone3 => -ENOSYS as isize,
                _ if shares_memory => -EAGAIN as isize,
                _ => make(thread, number, arguments),
            }
        };
        context.uc_mcontext.gregs[REG_RAX as usize] = answer as i64;
        thread.watch.is_in_system_call.store(was_in_call, SeqCst);
        if is_diverting() {
            pages::unpin(thread);
            if !was_in_call && thread.runs_program() {
                record(thread, number, b..b.saturating_add_signed(answer), instruction);
                pages::settle(thread);
            }
        }
    }
    true
}

/// What the kernel reads or writes for the program is the program's access.
fn record(thread: &Thread, number: c_long, bytes: Range<usize>, instruction: usize) {
    let (name, is_store) = match number {
        SYS_read | SYS_pread64 => ("read", true),
        SYS_write | SYS_pwrite64 => ("write", false),
        _ => return,
    };
    thread.inside(|| {
        if !bytes.is_empty()
            && rank::with(|rank| rank.cares_for(&bytes)) == Some(true)
            && !frames::is_within_mpi(instruction)
        {
            let site = sites::of_instruction(name, instruction);
            rank::with(|rank| rank.touch(thread, site, bytes, is_store));
        }
    });
}

fn from(start: usize, len: usize) -> Range<usize> {
    start..start.saturating_add(len)
}

/// # Safety
/// That must be the program's array of `iovec`.
unsafe fn vector(start: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    // SAFETY: the caller's promise.
    let item = move |index| unsafe { read::<[usize; 2]>(start + index * size_of::<iovec>()) };
    (0..count.min(UIO_MAXIOV as usize)).map_while(item).map(|[start, len]| from(start, len))
}

/// # Safety
/// The arguments must be the program's.
unsafe fn make(thread: &Thread, number: c_long, mut arguments: Arguments) -> isize {
    let [a, b, c, d, e, f] = arguments;
    // The mask that a wait has for its duration, and the pair by which `pselect` passes one.
    let (mut mask, mut pair) = (0, [0; 2]);
    // SAFETY: the caller's promise.
    unsafe {
        let mut without_ours = |address| {
            read::<usize>(address).map_or(0, |given| {
                mask = given & !signals::OURS;
                raw::address(&raw const mask)
            })
        };
        match number {
            SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_sendto | SYS_getdents64 => {
                pages::pin(thread, iter::once(from(b, c)));
            }
            SYS_recvfrom => pages::pin(thread, [from(b, c), from(e, 128), from(f, 4)].into_iter()),
            SYS_readv
            | SYS_writev
            | SYS_preadv
            | SYS_pwritev
            | SYS_preadv2
            | SYS_pwritev2
            | SYS_process_vm_readv
            | SYS_process_vm_writev => pages::pin(thread, vector(b, c)),
            SYS_sendmsg | SYS_recvmsg if b != 0 => {
                let [name, name_len, items, count, control, control_len] =
                    read(b).unwrap_or_default();
                let rest = [
                    from(b, size_of::<msghdr>()),
                    from(name, name_len as u32 as usize),
                    from(control, control_len),
                ];
                pages::pin(thread, rest.into_iter().chain(vector(items, count)));
            }
            SYS_getrandom => pages::pin(thread, iter::once(from(a, b))),
            SYS_wait4 | SYS_waitid | SYS_accept | SYS_accept4 | SYS_rt_sigtimedwait => {
                pages::pin(
                    thread,
                    [b, c, d, e].map(|place| from(place, size_of::<rusage>())).into_iter(),
                );
            }
            SYS_recvmmsg | SYS_sendmmsg | SYS_io_submit | SYS_io_uring_enter | SYS_vmsplice
            | SYS_clone | SYS_fork => {
                pages::pin(thread, iter::once(ALL));
            }
            SYS_munmap | SYS_mprotect | SYS_pkey_mprotect | SYS_mremap => pages::forget(from(a, b)),
            SYS_mmap if d & MAP_FIXED as usize != 0 => pages::forget(from(a, b)),
            SYS_brk if a != 0 => pages::forget(a..a.max(raw::system_call(SYS_brk, [0]) as usize)),
            SYS_rt_sigsuspend => arguments[0] = without_ours(a),
            SYS_ppoll => arguments[3] = without_ours(d),
            SYS_epoll_pwait | SYS_epoll_pwait2 => arguments[4] = without_ours(e),
            SYS_pselect6 => {
                if let Some([address, len]) = read::<[usize; 2]>(f) {
                    pair.copy_from_slice(&[without_ours(address), len]);
                    arguments[5] = raw::address(&raw const pair);
                }
            }
            _ => {}
        }
        let mut answer = attempt(thread, number, arguments);
        if answer == FAULT {
            pages::pin(thread, iter::once(ALL));
            answer = attempt(thread, number, arguments);
        }
        match number {
            // A child is no rank. Its pages are open, and stay so.
            SYS_clone | SYS_fork if answer == 0 => set_diverting(false),
            SYS_process_vm_readv | SYS_process_vm_writev => {
                let total =
                    |start, count| vector(start, count).map(|range| range.len()).sum::<usize>();
                return finish_copy(
                    thread,
                    number,
                    arguments,
                    answer,
                    total(b, c).min(total(d, e)),
                );
            }
            _ => {}
        }
        answer
    }
}

/// Our own signals must not interrupt the program's waits.
fn attempt(thread: &Thread, number: c_long, arguments: Arguments) -> isize {
    loop {
        thread.watch.was_interrupted.store(false, SeqCst);
        let answer = raw::system_call(number, arguments);
        if answer != -EINTR as isize || !thread.watch.was_interrupted.load(SeqCst) {
            return answer;
        }
    }
}

/// MPI copies large messages by cross-memory attach, which stops at a page that the other rank has closed.
fn finish_copy(
    thread: &Thread,
    number: c_long,
    arguments: Arguments,
    mut answer: isize,
    len: usize,
) -> isize {
    const MOST_AT_ONCE: usize = 0x7fff_f000;
    const MOST_TRIES: u64 = 1000;
    let is_neighbour = NEIGHBOURS.get().is_some_and(|all| all.contains(&(arguments[0] as i32)));
    for tries in 1..MOST_TRIES {
        if !is_neighbour
            || answer != FAULT && !(0..len.min(MOST_AT_ONCE) as isize).contains(&answer)
        {
            break;
        }
        requests::ask_to_open(arguments[0], 2 * tries);
        raw::sleep(20_000 * tries as usize);
        answer = attempt(thread, number, arguments);
    }
    answer
}
