//! The process's threads, and whether each is running the program's own code.
//!
//! A record is found through a key of pthreads. Rust's thread-local data lies behind a table in `malloc`'s memory,
//! which a fault handler may be unable to read.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    ops::Range,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
    },
};

use rsrdma_check::Slot;

use crate::{threads, watch};

const NO_SLOT: usize = usize::MAX;

/// Records are reused, and never freed.
#[derive(Default)]
pub struct Thread {
    earlier: AtomicPtr<Thread>,
    is_alive: AtomicBool,
    /// Whether MPI or the engine has started it.
    is_library: AtomicBool,
    /// Whether it is in MPI or in the checker.
    is_inside: AtomicBool,
    slot: AtomicUsize,
    stack: [AtomicUsize; 2],
    pub watch: watch::ThreadState,
}

static LATEST: AtomicPtr<Thread> = AtomicPtr::new(ptr::null_mut());
static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

fn records() -> impl Iterator<Item = &'static Thread> {
    // SAFETY: the list has only leaked records.
    let follow = |link: &AtomicPtr<Thread>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&LATEST), move |thread| follow(&thread.earlier))
}

impl Thread {
    /// Those that run now.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        records().filter(|thread| thread.is_alive.load(SeqCst))
    }

    /// The calling thread, unless it has not been met or is ending.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: the key's values are leaked records.
        unsafe { libc::pthread_getspecific(*KEY.get()?).cast::<Self>().as_ref() }
    }

    /// The calling thread, if it is running the program's own code.
    #[inline]
    pub fn of_program() -> Option<&'static Self> {
        Self::current().filter(|thread| thread.runs_program())
    }

    /// Gives the calling thread a record.
    pub fn register(is_library: bool) -> &'static Self {
        let unused = records().find(|thread| !thread.is_alive.swap(true, SeqCst));
        let thread = unused.unwrap_or_else(|| {
            let new: &Self = Box::leak(Box::new(Self { is_alive: true.into(), ..Self::default() }));
            _ = LATEST.fetch_update(SeqCst, SeqCst, |latest| {
                new.earlier.store(latest, SeqCst);
                Some(ptr::from_ref(new).cast_mut())
            });
            new
        });
        thread.is_library.store(is_library, SeqCst);
        thread.slot.store(NO_SLOT, SeqCst);
        thread.is_inside.store(true, SeqCst);
        // SAFETY: the record outlives the thread, and `forget` takes one.
        unsafe {
            let key = KEY.get_or_init(|| {
                let mut key = 0;
                libc::pthread_key_create(&mut key, Some(forget));
                key
            });
            libc::pthread_setspecific(*key, ptr::from_ref(thread).cast());
        }
        watch::adopt(thread);
        let stack = own_stack();
        thread.stack[0].store(stack.start, SeqCst);
        thread.stack[1].store(stack.end, SeqCst);
        thread.leave();
        thread
    }

    pub fn runs_program(&self) -> bool {
        !self.is_library.load(SeqCst) && !self.is_inside.load(SeqCst)
    }

    pub fn stack(&self) -> Range<usize> {
        self.stack[0].load(SeqCst)..self.stack[1].load(SeqCst)
    }

    /// The actor that it is now, once it has one.
    pub fn slot(&self) -> Option<Slot> {
        Some(self.slot.load(SeqCst)).filter(|&slot| slot != NO_SLOT)
    }

    pub fn set_slot(&self, slot: Slot) {
        self.slot.store(slot, SeqCst);
    }

    fn leave(&self) {
        self.is_inside.store(false, SeqCst);
        if self.runs_program() {
            watch::settle(self);
        }
    }

    /// Runs code whose loads, stores and calls are not the program's.
    #[inline]
    pub fn inside<T>(&self, body: impl FnOnce() -> T) -> T {
        let was_inside = self.is_inside.swap(true, SeqCst);
        let answer = body();
        if !was_inside {
            self.leave();
        }
        answer
    }

    /// From [`inside`](Self::inside), runs code that calls the program back.
    pub fn outside<T>(&self, body: impl FnOnce() -> T) -> T {
        self.leave();
        let answer = body();
        self.is_inside.store(true, SeqCst);
        answer
    }
}

/// [`Thread::inside`], for the calling thread.
pub fn inside<T>(body: impl FnOnce(&'static Thread) -> T) -> T {
    let thread = Thread::current().unwrap_or_else(|| Thread::register(false));
    thread.inside(|| body(thread))
}

/// The same without giving it a record.
pub fn unobserved<T>(body: impl FnOnce() -> T) -> T {
    match Thread::current() {
        Some(thread) => thread.inside(body),
        None => body(),
    }
}

unsafe extern "C" fn forget(record: *mut c_void) {
    // SAFETY: the key's values are leaked records.
    let thread = unsafe { &*record.cast::<Thread>() };
    thread.is_inside.store(true, SeqCst);
    threads::note_end(thread);
    watch::abandon(thread);
    thread.is_alive.store(false, SeqCst);
}

fn own_stack() -> Range<usize> {
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are read only if they have been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start.addr()..start.addr() + len
}
