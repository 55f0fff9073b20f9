//! Keeps three signals for the watcher, while the program believes that it has them.
//!
//! They are never blocked, and their handlers stay ours. What is not the watcher's goes to the program's handler.

use std::{
    ffi::c_int,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use libc::{SIGSEGV, SIGSYS, SIGTRAP, siginfo_t, ucontext_t};

use crate::{pages::raw, thread::Thread};

const fn bit(signal: c_int) -> usize {
    1 << (signal - 1)
}

pub const OURS: usize = bit(SIGSEGV) | bit(SIGTRAP) | bit(SIGSYS);
const SIGNALS: usize = 64;
const MASK_LEN: usize = 8;
const SA_RESTORER: usize = 0x0400_0000;

/// The kernel's `struct sigaction`: the handler, the flags, the restorer and the mask.
type Action = [usize; 4];

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut ucontext_t);

/// What the program has set, by signal.
static ACTIONS: [[AtomicUsize; 4]; SIGNALS + 1] = [const { [const { AtomicUsize::new(0) }; _] }; _];

fn programs_action(signal: usize) -> Action {
    ACTIONS[signal].each_ref().map(|word| word.load(SeqCst))
}

fn is_ours(signal: usize) -> bool {
    (1..=SIGNALS).contains(&signal) && OURS & bit(signal as c_int) != 0
}

fn set_action(signal: usize, action: &Action) -> isize {
    raw::system_call(libc::SYS_rt_sigaction, [signal, raw::address(action), 0, MASK_LEN])
}

/// The program's handlers get the signal stack too, since a thread's own may be closed.
fn set_for_program(signal: usize, action: Action) -> isize {
    let [handler, flags, restorer, mask] = action;
    let code = match is_ours(signal) {
        true => 0,
        false => set_action(
            signal,
            &[handler, flags | libc::SA_ONSTACK as usize, restorer, mask & !OURS],
        ),
    };
    if code == 0 {
        ACTIONS[signal].iter().zip(action).for_each(|(word, value)| word.store(value, SeqCst));
    }
    code
}

fn kernels_action(signal: usize) -> Result<Action, isize> {
    let mut action = Action::default();
    match raw::system_call(
        libc::SYS_rt_sigaction,
        [signal, 0, raw::address(&raw mut action), MASK_LEN],
    ) {
        0 => Ok(action),
        code => Err(code),
    }
}

pub fn install(handle: Handler) {
    for signal in 1..=SIGNALS {
        if let Some(action) =
            kernels_action(signal).ok().filter(|action| action[0] != libc::SIG_DFL)
        {
            set_for_program(signal, action);
        }
    }
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER | libc::SA_RESTART)
        as usize
        | SA_RESTORER;
    // A system call that its handler makes for the program must have the program's mask.
    for (signal, mask) in [(SIGSEGV, !OURS), (SIGTRAP, !OURS), (SIGSYS, 0)] {
        set_action(
            signal as usize,
            &[(handle as *const ()).addr(), flags, raw::signal_return(), mask],
        );
    }
}

fn change_mask(how: c_int, mask: usize) {
    raw::system_call(libc::SYS_rt_sigprocmask, [how as usize, raw::address(&mask), 0, MASK_LEN]);
}

pub fn unblock() {
    change_mask(libc::SIG_UNBLOCK, OURS);
}

/// The mask that the thread gets back when the handler returns.
fn mask_in(context: &mut ucontext_t) -> &mut usize {
    // SAFETY: a set starts with the kernel's word.
    unsafe { &mut *(&raw mut context.uc_sigmask).cast() }
}

/// # Safety
/// The arguments must be a handler's.
pub unsafe fn forward(signal: c_int, info: *mut siginfo_t, context: *mut ucontext_t) {
    let [handler, flags, _, mask] = programs_action(signal as usize);
    // SAFETY: the caller's promise, and the program has given that function as a handler.
    unsafe {
        let is_sent = (*info).si_code <= 0;
        if handler == libc::SIG_IGN && is_sent {
            return;
        }
        if handler == libc::SIG_DFL || handler == libc::SIG_IGN {
            set_action(signal as usize, &Action::default());
            // A fault comes again by itself, and then the core has its true place.
            if is_sent || signal != SIGSEGV {
                let [process, thread] = [libc::SYS_getpid, libc::SYS_gettid]
                    .map(|call| raw::system_call(call, []) as usize);
                raw::system_call(libc::SYS_tgkill, [process, thread, signal as usize]);
            }
            return;
        }
        if flags & libc::SA_RESETHAND as u32 as usize != 0 {
            ACTIONS[signal as usize][0].store(libc::SIG_DFL, SeqCst);
        }
        change_mask(libc::SIG_SETMASK, (*mask_in(&mut *context) | mask) & !OURS);
        std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
    }
}

/// # Safety
/// The program must have passed that address to the kernel, as null or as a place for a `T`.
pub unsafe fn read<T>(address: usize) -> Option<T> {
    // SAFETY: the caller's promise.
    (address != 0).then(|| unsafe { ptr::with_exposed_provenance::<T>(address).read_unaligned() })
}

/// # Safety
/// As for [`read`].
unsafe fn write<T>(address: usize, value: T) {
    if address != 0 {
        // SAFETY: the caller's promise.
        unsafe { ptr::with_exposed_provenance_mut::<T>(address).write_unaligned(value) }
    }
}

/// Stands in for `rt_sigaction`.
///
/// # Safety
/// The arguments must be the program's.
pub unsafe fn sigaction(signal: usize, new: usize, old: usize) -> isize {
    let found = match kernels_action(signal) {
        Ok([handler, ..]) if is_ours(signal) || handler == programs_action(signal)[0] => {
            programs_action(signal)
        }
        Ok(action) => action,
        Err(code) => return code,
    };
    // SAFETY: the caller's promise.
    unsafe {
        let code = read(new).map_or(0, |action| set_for_program(signal, action));
        write(old, found);
        code
    }
}

/// Stands in for `rt_sigprocmask`.
///
/// # Safety
/// The arguments must be the program's.
pub unsafe fn sigprocmask(how: c_int, new: usize, old: usize, context: &mut ucontext_t) -> isize {
    let (mask, before) = (&raw mut *mask_in(context), *mask_in(context));
    // SAFETY: the caller's promise.
    unsafe {
        *mask = !OURS
            & match (how, read::<usize>(new)) {
                (_, None) => before,
                (libc::SIG_BLOCK, Some(set)) => before | set,
                (libc::SIG_UNBLOCK, Some(set)) => before & !set,
                (libc::SIG_SETMASK, Some(set)) => set,
                _ => return -libc::EINVAL as isize,
            };
        write(old, before);
    }
    0
}

/// Stands in for `sigaltstack`. Ours is larger than most, and stays.
///
/// # Safety
/// The arguments must be the program's.
pub unsafe fn sigaltstack(thread: &Thread, new: usize, old: usize) -> isize {
    let kept = &thread.watch.programs_stack;
    let before = kept.each_ref().map(|word| word.load(SeqCst));
    // SAFETY: the caller's promise.
    unsafe {
        kept.iter()
            .zip(read(new).unwrap_or(before))
            .for_each(|(word, value)| word.store(value, SeqCst));
        write(old, before);
    }
    0
}
