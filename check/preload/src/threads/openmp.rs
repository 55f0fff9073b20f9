//! GNU OpenMP, by the functions that GCC's code calls in libgomp.
//!
//! A section is an actor of its own, since any thread might have run it. A task acts as the thread that runs it.

#![allow(non_snake_case, reason = "these are libgomp's names")]

use std::{
    cell::Cell,
    ptr,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use rsrdma_abi::{Symbols, loader};
use rsrdma_check::Slot;
use rustc_hash::FxHashMap;

use super::{acquire, barrier, functions, order, release};
use crate::{
    boundary, lock,
    next::{Next, next},
    rank::Key,
};

/// Where a thread is.
#[derive(Clone, Copy, Default)]
struct Member {
    /// Teams are numbered within this range, below any address.
    team: usize,
    /// The copy of libgomp that has the team, unless that is the first. Python's packages each bring their own.
    runtime: Option<Symbols>,
    /// Its own actor, while it is in a section.
    outside: Option<Slot>,
}

const TEAMS: usize = 1024;

thread_local! {
    static MEMBER: Cell<Member> = const { Cell::new(Member { team: 0, runtime: None, outside: None }) };
}

fn address(next: &Next) -> usize {
    let other = MEMBER
        .get()
        .runtime
        .and_then(|runtime| boundary::unobserved(|| runtime.address(next.name())));
    // SAFETY: an address is a word.
    other.map_or_else(|| unsafe { next.get() }, |function| function.as_ptr().expose_provenance())
}

/// The runtime that the library with this function was linked with, if it is not the first.
fn runtime_of(function: usize) -> Option<Symbols> {
    static KNOWN: LazyLock<Mutex<FxHashMap<usize, Option<Symbols>>>> =
        LazyLock::new(Mutex::default);
    if let Some(&known) = lock(&KNOWN).get(&function) {
        return known;
    }
    // SAFETY: an address is a word.
    let first: usize = unsafe { next!("GOMP_barrier").get() };
    let library = loader::file_at(function)
        .filter(|file| !file.is_empty())
        .and_then(|file| Symbols::of_loaded(&file));
    let other = library.filter(|library| {
        library.address("GOMP_barrier").is_some_and(|own| own.addr().get() != first)
    });
    lock(&KNOWN).insert(function, other);
    other
}

/// What each thread of a new team is given in place of the program's data.
#[repr(C)]
struct Region {
    /// `GOMP_parallel_reductions` reads the first word of the data.
    first_word: usize,
    function: usize,
    data: usize,
    member: Member,
}

/// # Safety
/// `function` must be one that GCC has outlined, with its data.
unsafe fn call(function: usize, data: usize) {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute::<usize, unsafe extern "C-unwind" fn(usize)>(function)(data) }
}

unsafe extern "C-unwind" fn run_member(region: *const Region) {
    // SAFETY: the team's first thread keeps the region until all have returned.
    let &Region { function, data, member, .. } = unsafe { &*region };
    let outer = MEMBER.replace(member);
    acquire(Key::Fork(member.team));
    // SAFETY: the program has passed both.
    unsafe { call(function, data) };
    release(Key::Join(member.team));
    // Its tasks may still run here, and need its runtime.
    MEMBER.set(Member { runtime: member.runtime, ..outer });
}

/// Has `start` run a team, on the function and the data that it is given.
fn parallel(
    function: usize,
    data: usize,
    first_word: usize,
    start: impl FnOnce(usize, usize) -> usize,
) -> usize {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    let (outer, team) = (MEMBER.get(), STARTED.fetch_add(1, Relaxed) % TEAMS);
    let runtime = boundary::unobserved(|| runtime_of(function));
    let region =
        Region { first_word, function, data, member: Member { team, runtime, outside: None } };
    MEMBER.set(Member { runtime, ..outer });
    release(Key::Fork(team));
    let answer =
        start((run_member as *const ()).addr(), ptr::from_ref(&region).expose_provenance());
    MEMBER.set(outer);
    acquire(Key::Join(team));
    acquire(Key::FinishedTasks);
    answer
}

fn team_barrier(wait: impl FnOnce() -> usize) -> usize {
    let answer = barrier(Key::Barrier(MEMBER.get().team), wait);
    acquire(Key::FinishedTasks);
    answer
}

/// Ends the thread's section, and begins the one with this number, unless that is zero.
fn change_section(number: usize) -> usize {
    let mut member = MEMBER.get();
    // SAFETY: that is its declaration.
    let size = unsafe {
        std::mem::transmute::<usize, extern "C" fn() -> i32>(address(next!("omp_get_num_threads")))(
        )
    };
    let begins = number as u32 != 0 && size > 1;
    order(|rank, thread| {
        // The thread learns of its own sections only after the last.
        let ended = Key::Object(ptr::from_ref(thread).addr());
        if let Some(outside) = member.outside.take() {
            rank.end_thread(thread, ended);
            thread.set_slot(outside);
        }
        if begins {
            let clock = rank.release(thread);
            member.outside = thread.slot();
            rank.become_actor(thread, &clock);
        } else {
            rank.acquire_from(thread, ended);
        }
    });
    MEMBER.set(member);
    number
}

/// The program's tasks, by the index of the function that stands for each. libgomp looks into their data.
static TASKS: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; _];
static HAS_DEPENDENCES: AtomicBool = AtomicBool::new(false);

unsafe extern "C-unwind" fn run_task<const HIGH: usize, const LOW: usize>(data: usize) {
    #[inline(never)]
    unsafe fn run(index: usize, data: usize) {
        acquire(Key::CreatedTasks);
        if HAS_DEPENDENCES.load(Relaxed) {
            acquire(Key::FinishedTasks);
        }
        // SAFETY: the program has passed both.
        unsafe { call(TASKS[index].load(Relaxed), data) };
        release(Key::FinishedTasks);
    }
    // SAFETY: libgomp's promise.
    unsafe { run(16 * HIGH + LOW, data) }
}

/// Precedes the creation of tasks, and gives the function to run in place of theirs.
fn task(function: usize, flags: usize) -> usize {
    const DEPEND: usize = 8;
    macro_rules! table {
        ($($high:literal)*) => { [$(table!(@row $high: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*] };
        (@row $high:literal: $($low:literal)*) => { [$(run_task::<$high, $low> as unsafe extern "C-unwind" fn(usize)),*] };
    }
    const RUNNERS: [[unsafe extern "C-unwind" fn(usize); 16]; 16] =
        table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    HAS_DEPENDENCES.fetch_or(flags & DEPEND != 0, Relaxed);
    release(Key::CreatedTasks);
    let is_for_it = |place: &AtomicUsize| match place.load(Relaxed) {
        0 => place
            .compare_exchange(0, function, Relaxed, Relaxed)
            .map_or_else(|taken| taken == function, |_| true),
        taken => taken == function,
    };
    TASKS.iter().position(is_for_it).map_or_else(
        || {
            order(|rank, _| {
                rank.note_gap(
                    "the order of some OpenMP tasks, so a race may have been reported that is none",
                )
            });
            function
        },
        |index| RUNNERS.as_flattened()[index] as usize,
    )
}

fn then_acquire(answer: usize, key: Key) -> usize {
    acquire(key);
    answer
}

fn after_release(key: Key, call: impl FnOnce() -> usize) -> usize {
    release(key);
    call()
}

/// The one lock of unnamed critical sections, and that of wide atomics.
const CRITICAL: Key = Key::Object(0);
const ATOMIC: Key = Key::Object(1);

fn ordered() -> Key {
    Key::Ordered(MEMBER.get().team)
}

functions! { address;
    [GOMP_parallel](function, data, a, b) |next| parallel(function, data, 0, |function, data| next(function, data, a, b));
    [GOMP_parallel_reductions](function, data, a, b) |next| {
        // SAFETY: its data starts with the address of the reductions.
        let first_word = unsafe { ptr::with_exposed_provenance::<usize>(data).read() };
        parallel(function, data, first_word, |function, data| next(function, data, a, b))
    };
    [GOMP_parallel_sections](function, data, a, b, c) |next|
        parallel(function, data, 0, |function, data| next(function, data, a, b, c));
    [GOMP_parallel_loop_static GOMP_parallel_loop_dynamic GOMP_parallel_loop_guided GOMP_parallel_loop_nonmonotonic_dynamic
        GOMP_parallel_loop_nonmonotonic_guided](function, data, a, b, c, d, e, f) |next|
        parallel(function, data, 0, |function, data| next(function, data, a, b, c, d, e, f));
    [GOMP_parallel_loop_runtime GOMP_parallel_loop_nonmonotonic_runtime GOMP_parallel_loop_maybe_nonmonotonic_runtime]
        (function, data, a, b, c, d, e) |next| parallel(function, data, 0, |function, data| next(function, data, a, b, c, d, e));

    [GOMP_barrier GOMP_barrier_cancel GOMP_loop_end GOMP_loop_end_cancel]() |next| team_barrier(next);
    [GOMP_sections_end GOMP_sections_end_cancel]() |next| {
        change_section(0);
        team_barrier(next)
    };
    [GOMP_sections_start](count) |next| change_section(next(count));
    [GOMP_sections2_start](count, a, b) |next| change_section(next(count, a, b));
    [GOMP_sections_next]() |next| change_section(next());

    [GOMP_critical_start]() |next| then_acquire(next(), CRITICAL);
    [GOMP_critical_end]() |next| after_release(CRITICAL, next);
    [GOMP_atomic_start]() |next| then_acquire(next(), ATOMIC);
    [GOMP_atomic_end]() |next| after_release(ATOMIC, next);
    [GOMP_ordered_start GOMP_single_copy_start]() |next| then_acquire(next(), ordered());
    [GOMP_ordered_end]() |next| after_release(ordered(), next);
    [GOMP_single_copy_end](data) |next| after_release(ordered(), || next(data));
    [GOMP_critical_name_start omp_set_lock omp_set_lock_ omp_set_nest_lock omp_set_nest_lock_ omp_test_lock omp_test_lock_
        omp_test_nest_lock omp_test_nest_lock_](object) |next| then_acquire(next(object), Key::Object(object));
    [GOMP_critical_name_end omp_unset_lock omp_unset_lock_ omp_unset_nest_lock omp_unset_nest_lock_](object) |next|
        after_release(Key::Object(object), || next(object));

    [GOMP_task](function, a, b, c, d, e, flags, f, g, h) |next| next(task(function, flags), a, b, c, d, e, flags, f, g, h);
    [GOMP_taskloop GOMP_taskloop_ull](function, a, b, c, d, e, f, g, h, i, j) |next|
        then_acquire(next(task(function, 0), a, b, c, d, e, f, g, h, i, j), Key::FinishedTasks);
    [GOMP_taskwait GOMP_taskgroup_end]() |next| then_acquire(next(), Key::FinishedTasks);
    [GOMP_taskwait_depend](dependences) |next| then_acquire(next(dependences), Key::FinishedTasks);
}
