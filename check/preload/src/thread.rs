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
        atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
};

use rsrdma_check::Slot;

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
    pub watch: WatchState,
}

/// The watcher's part of a [`Thread`].
#[derive(Default)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "there is no watcher"))]
pub struct WatchState {
    pub id: AtomicI32,
    /// Its lowest address. A closed stack could not take a signal's frame.
    pub signal_stack: AtomicUsize,
    /// The `stack_t` that the program believes it has set.
    pub programs_stack: [AtomicUsize; 3],
    /// Its control block and its thread-local data, which the kernel and the handlers need.
    pub own_data: [AtomicUsize; 2],
    pub is_stepping: AtomicBool,
    pub is_in_system_call: AtomicBool,
    /// The requests to pause that it has had since its pause began.
    pub pauses: AtomicUsize,
    /// Whether a signal of ours has arrived.
    pub was_interrupted: AtomicBool,
    /// The addresses that its system call uses.
    pub pins: [[AtomicUsize; 2]; 4],
    /// The number of changes to the pages when it last faulted on none of them.
    pub retried_at: AtomicU64,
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

    /// Gives the calling thread a record, in which it is inside. `forget` gets that when the thread ends.
    pub fn claim(
        is_library: bool,
        is_reusable: fn(&Self) -> bool,
        forget: unsafe extern "C" fn(*mut c_void),
    ) -> &'static Self {
        let unused = records().find(|thread| {
            let is_taken = thread.is_alive.swap(true, SeqCst);
            !is_taken
                && (is_reusable(thread) || {
                    thread.release();
                    false
                })
        });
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
        let stack = own_stack();
        thread.stack[0].store(stack.start, SeqCst);
        thread.stack[1].store(stack.end, SeqCst);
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

    /// Returns whether it was inside.
    #[inline]
    pub fn set_inside(&self, is_inside: bool) -> bool {
        self.is_inside.swap(is_inside, SeqCst)
    }

    /// Lets another thread have the record.
    pub fn release(&self) {
        self.is_alive.store(false, SeqCst);
    }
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
