//! POSIX threads, on which C++ and Python build.

use std::{ffi::c_int, hint::black_box, mem::MaybeUninit, ptr, sync::atomic::Ordering::Relaxed};

use rsrdma_abi::loader;
use rsrdma_check::{Clock, Slot};

use super::{HAS_ACTORS, HAS_UNKNOWN_WORKERS, acquire, barrier, functions, release};
use crate::{
    entry,
    frames::{self, Owner},
    next::Next,
    pages::PAGE,
    rank::{self, Key},
    thread::Thread,
};

fn address(next: &Next) -> usize {
    // SAFETY: an address is a word.
    unsafe { next.get() }
}

enum Role {
    Library,
    /// It starts from its parent's clock, if the checker runs.
    Actor(Option<Clock>),
    /// It acts as its parent.
    Worker(Slot),
}

struct Start {
    routine: usize,
    argument: usize,
    role: Role,
}

fn role(parent: &Thread, is_program: bool, routine: usize) -> Role {
    if !is_program || frames::owner(routine) == Owner::Mpi {
        return Role::Library;
    }
    let file = loader::file_at(routine).unwrap_or_default();
    if file.is_empty()
        || frames::is_named(file.as_bytes(), &["libgomp", "libstdc++", "libc++", "libpython"])
    {
        HAS_ACTORS.store(true, Relaxed);
        return Role::Actor(rank::with(|rank| rank.release(parent)));
    }
    HAS_UNKNOWN_WORKERS.store(true, Relaxed);
    Role::Worker(rank::with(|rank| rank.share_actor(parent)).unwrap_or(0))
}

unsafe extern "C-unwind" fn begin(start: usize) -> usize {
    // The page of the thread's own data is never watched, so the program's frames keep clear of it.
    black_box(&MaybeUninit::<[u8; 3 * PAGE]>::uninit());
    let start = ptr::with_exposed_provenance_mut::<Start>(start);
    // SAFETY: `pthread_create` has leaked it for this thread, with the program's function.
    unsafe {
        let thread = entry::register(matches!((*start).role, Role::Library));
        let (routine, argument) = thread.inside(|| {
            let Start { routine, argument, role } = *Box::from_raw(start);
            match role {
                Role::Actor(Some(clock)) => {
                    _ = rank::with(|rank| rank.become_actor(thread, &clock))
                }
                Role::Worker(slot) => thread.set_slot(slot),
                Role::Actor(None) | Role::Library => {}
            }
            (routine, argument)
        });
        black_box(std::mem::transmute::<usize, unsafe extern "C-unwind" fn(usize) -> usize>(
            routine,
        )(argument))
    }
}

/// Follows a call that has taken an object, if it returns zero.
fn taken(code: usize, key: Key) -> usize {
    if code as c_int == 0 {
        acquire(key);
    }
    code
}

/// `wait` gives the mutex up, and has it again whatever it returns.
fn unlocked(mutex: usize, wait: impl FnOnce() -> usize) -> usize {
    release(Key::Object(mutex));
    let code = wait();
    acquire(Key::Object(mutex));
    code
}

functions! { address;
    [pthread_create](id, attributes, routine, argument) |next| {
        let is_program = Thread::current().is_none_or(Thread::runs_program);
        let start = entry::inside(|parent| Box::into_raw(Box::new(Start { routine, argument, role: role(parent, is_program, routine) })));
        let code = next(id, attributes, (begin as *const ()).addr(), start.expose_provenance());
        if code as c_int != 0 {
            // SAFETY: no thread has got it.
            entry::inside(|_| drop(unsafe { Box::from_raw(start) }));
        }
        code
    };
    [pthread_join pthread_tryjoin_np](id, result) |next| taken(next(id, result), Key::Exit(id));
    [pthread_timedjoin_np](id, result, time) |next| taken(next(id, result, time), Key::Exit(id));

    [pthread_mutex_lock pthread_mutex_trylock pthread_spin_lock pthread_spin_trylock pthread_rwlock_rdlock
        pthread_rwlock_wrlock pthread_rwlock_tryrdlock pthread_rwlock_trywrlock sem_wait sem_trywait](object) |next|
        taken(next(object), Key::Object(object));
    [pthread_mutex_timedlock pthread_rwlock_timedrdlock pthread_rwlock_timedwrlock sem_timedwait](object, time) |next|
        taken(next(object, time), Key::Object(object));
    [pthread_mutex_clocklock pthread_rwlock_clockrdlock pthread_rwlock_clockwrlock sem_clockwait](object, clock, time) |next|
        taken(next(object, clock, time), Key::Object(object));
    [pthread_mutex_unlock pthread_spin_unlock pthread_rwlock_unlock sem_post](object) |next| {
        release(Key::Object(object));
        next(object)
    };

    [pthread_cond_wait](condition, mutex) |next| unlocked(mutex, || next(condition, mutex));
    [pthread_cond_timedwait](condition, mutex, time) |next| unlocked(mutex, || next(condition, mutex, time));
    [pthread_cond_clockwait](condition, mutex, clock, time) |next| unlocked(mutex, || next(condition, mutex, clock, time));
    [pthread_barrier_wait](object) |next| barrier(Key::Barrier(object), || next(object));
}
