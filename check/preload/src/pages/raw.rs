//! The only instructions whose system calls go straight to the kernel, and a change of stacks.

use std::{
    arch::{asm, global_asm},
    ffi::c_long,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

/// The C library has one place for each of `clone`, `fork` and `vfork`.
const DETOURS: usize = 16;
const DETOUR_LEN: usize = 8;

/// Where each detour goes on after its system call.
static RETURNS: [AtomicUsize; DETOURS] = [const { AtomicUsize::new(0) }; _];

global_asm!(
    ".pushsection .text.rsrdma_check_raw, \"ax\", @progbits",
    ".globl rsrdma_check_call, rsrdma_check_return, rsrdma_check_detours, rsrdma_check_end",
    ".hidden rsrdma_check_call, rsrdma_check_return, rsrdma_check_detours, rsrdma_check_end",
    "rsrdma_check_call:",
    ".cfi_startproc",
    "mov r10, rcx",
    "mov rax, [rsp + 8]",
    "syscall",
    "ret",
    ".cfi_endproc",
    "nop",
    // Unwinders know a signal's frame by exactly these bytes: `mov rax, SYS_rt_sigreturn` and `syscall`.
    "rsrdma_check_return:",
    ".byte 0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05",
    "rsrdma_check_detours:",
    ".irp index, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
    "syscall",
    "jmp qword ptr [rip + {returns} + 8 * \\index]",
    ".endr",
    "rsrdma_check_end:",
    ".popsection",
    returns = sym RETURNS,
);

unsafe extern "C-unwind" {
    fn rsrdma_check_call(
        a: usize,
        b: usize,
        c: usize,
        d: usize,
        e: usize,
        f: usize,
        number: c_long,
    ) -> isize;
    fn rsrdma_check_return();
    fn rsrdma_check_detours();
    fn rsrdma_check_end();
}

/// The addresses of those instructions.
pub fn code() -> Range<usize> {
    (rsrdma_check_call as *const ()).addr()..(rsrdma_check_end as *const ()).addr()
}

/// The code that ends a signal's handler.
pub fn signal_return() -> usize {
    (rsrdma_check_return as *const ()).addr()
}

/// Code that makes a system call and jumps to `back`. It changes no register and needs no stack.
pub fn detour(back: usize) -> Option<usize> {
    let is_for_it = |place: &AtomicUsize| {
        place.compare_exchange(0, back, SeqCst, SeqCst).map_or_else(|taken| taken == back, |_| true)
    };
    let index = RETURNS.iter().position(is_for_it)?;
    Some((rsrdma_check_detours as *const ()).addr() + index * DETOUR_LEN)
}

/// Returns an error as its negated number, and leaves `errno` alone. Only this module's neighbours call it, with
/// arguments that are the program's or that the call's manual allows.
pub fn system_call<const N: usize>(number: c_long, given: [usize; N]) -> isize {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: as said above.
    unsafe { rsrdma_check_call(a, b, c, d, e, f, number) }
}

/// A place as the argument of a system call.
pub fn address<T>(place: *const T) -> usize {
    place.expose_provenance()
}

pub fn sleep(nanoseconds: usize) {
    system_call(libc::SYS_nanosleep, [address(&[0, nanoseconds])]);
}

/// The address of the calling thread's control block.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the block's first word is its own address.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Calls `body` on a stack, unless that is in use already.
///
/// # Safety
/// The stack must be the calling thread's signal stack.
pub unsafe fn on_stack(stack: Range<usize>, body: extern "C" fn()) {
    if stack.contains(&address(&stack)) {
        return body();
    }
    // SAFETY: the callee keeps `r12`, and the kernel nests any signal below our frames.
    unsafe {
        asm!("mov r12, rsp", "mov rsp, {top}", "call {body}", "mov rsp, r12",
            top = in(reg) stack.end, body = in(reg) body, out("r12") _, clobber_abi("C"));
    }
}
