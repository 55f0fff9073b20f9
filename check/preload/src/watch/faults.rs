//! The handlers of `SIGSEGV` and `SIGTRAP`, and the two requests that arrive as the first.
//!
//! If a request displaces a true fault, the instruction just faults again. No other signal is as safe to share.

use std::{
    ptr,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use libc::{siginfo_t, ucontext_t};

use super::instruction;
use crate::{
    frames,
    pages::{self, raw, requests::Request},
    rank, sites,
    thread::Thread,
};

const TRAP_FLAG: i64 = 0x100;
/// The bit of a fault's error code that says that an instruction was fetched.
const FETCH: i64 = 0x10;
const SEGV_ACCERR: i32 = 2;

/// How long a paused thread leaves a page to the library that has borrowed it.
const LOAN_NANOSECONDS: usize = 20_000;

fn program_thread() -> Option<&'static Thread> {
    Thread::of_program().filter(|thread| !thread.watch.is_in_system_call.load(SeqCst))
}

fn serve(request: &Request) {
    Thread::current().inspect(|thread| thread.watch.was_interrupted.store(true, SeqCst));
    if request.milliseconds > 0 {
        pages::open_all_for(Duration::from_millis(request.milliseconds));
    } else if let Some(thread) = program_thread().filter(|_| !pages::holds_lock()) {
        pause(thread);
    }
}

/// A request that interrupts a pause only lengthens it. Nested pauses would overflow the signal stack.
fn pause(thread: &Thread) {
    let pauses = &thread.watch.pauses;
    let mut is_due = pauses.fetch_add(1, SeqCst) == 0;
    while is_due {
        raw::sleep(LOAN_NANOSECONDS);
        let served = pauses.load(SeqCst);
        pages::settle(thread);
        is_due = pauses.compare_exchange(served, 0, SeqCst, SeqCst).is_err();
    }
}

/// Returns whether the signal was ours.
pub fn handle_fault(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    // SAFETY: the two have one size, and both are plain numbers. A fault has an address.
    let (request, address) =
        unsafe { (&*ptr::from_ref(info).cast::<Request>(), info.si_addr().addr()) };
    if info.si_code == libc::SI_QUEUE && request.is_marked() {
        serve(request);
        return true;
    }
    let is_stepping = Thread::current().is_some_and(|thread| thread.watch.is_stepping.load(SeqCst));
    let is_fetch = context.uc_mcontext.gregs[libc::REG_ERR as usize] & FETCH != 0;
    let is_ours = info.si_code == SEGV_ACCERR
        && (!is_fetch || pages::stacks_execute())
        && match program_thread() {
            Some(thread) if is_stepping || !pages::holds_lock() => step(thread, address, context),
            _ => pages::lend(address),
        };
    if is_ours {
        return true;
    }
    end_step(context);
    // Another thread may have opened and forgotten the page since the fault.
    static RETRIED_AT: AtomicU64 = AtomicU64::new(0);
    let retried_at = Thread::current().map_or(&RETRIED_AT, |thread| &thread.watch.retried_at);
    let removals = pages::removals();
    info.si_code == SEGV_ACCERR && retried_at.swap(removals, SeqCst) != removals
}

/// Records the program's instruction, and has it run alone with the page open.
fn step(thread: &'static Thread, address: usize, context: &mut ucontext_t) -> bool {
    // The second page of one instruction.
    if !thread.watch.is_stepping.load(SeqCst) {
        if !pages::is_watched(address) {
            return false;
        }
        thread.inside(|| record(thread, context));
    }
    // SAFETY: the trap flag brings the thread to `end_step`, as does the caller after a failure.
    let is_ours = unsafe { pages::open_for_step(address) };
    thread.watch.is_stepping.store(true, SeqCst);
    context.uc_mcontext.gregs[libc::REG_EFL as usize] |= TRAP_FLAG;
    is_ours
}

fn record(thread: &Thread, context: &ucontext_t) {
    let registers = &context.uc_mcontext.gregs;
    let instruction = registers[libc::REG_RIP as usize] as usize;
    for touch in instruction::touches(registers) {
        if rank::with(|rank| rank.cares_for(&touch.bytes)) == Some(true)
            && !frames::is_within_mpi(instruction)
        {
            let site =
                sites::of_instruction(if touch.is_store { "store" } else { "load" }, instruction);
            rank::with(|rank| rank.touch(thread, site, touch.bytes.clone(), touch.is_store));
        }
        // It would trap after each of its bytes.
        if touch.is_repeated {
            pages::give_up(touch.bytes);
        }
    }
}

fn end_step(context: &mut ucontext_t) {
    context.uc_mcontext.gregs[libc::REG_EFL as usize] &= !TRAP_FLAG;
    if Thread::current().is_some_and(|thread| thread.watch.is_stepping.swap(false, SeqCst)) {
        // SAFETY: `step` has taken the lock.
        unsafe { pages::end_step() };
    }
}

/// Returns whether the signal was ours. `pushf` and `popf` can carry the trap flag beyond its step.
pub fn handle_trap(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    let is_step = info.si_code == libc::TRAP_TRACE;
    if is_step {
        end_step(context);
    }
    is_step
}
